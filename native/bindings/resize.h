// Frames as Python holds them, ready to be resized.
#pragma once

#include <pybind11/numpy.h>

#include "resize/resize.h"

namespace dla::bindings {

struct __attribute__((visibility("hidden"))) ResizedFrames {
  resize::Batch batch;
  std::vector<pybind11::array> planes;  // Keeps their memory.
};

}  // namespace dla::bindings
