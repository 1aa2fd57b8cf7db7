// NumPy arrays as native/runtime and the packers see them.
#pragma once

#include <pybind11/numpy.h>

#include <optional>

#include "bindings/resize.h"
#include "runtime/task.h"

namespace dla::bindings {

namespace py = pybind11;

inline std::optional<pack::Element> element_of(const py::dtype& dtype) {
  if (dtype.byteorder() == '>') return std::nullopt;
  switch (dtype.char_()) {
    case 'e':
      return pack::Element::kFloat16;
    case 'f':
      return pack::Element::kFloat32;
    case 'd':
      return pack::Element::kFloat64;
    case 'B':
      return pack::Element::kUint8;
    default:
      return std::nullopt;
  }
}

inline py::dtype float_dtype(pack::Element element) {
  constexpr int kHalf = 23, kFloat = 11, kDouble = 12;  // NumPy's type numbers.
  return py::dtype(element == pack::Element::kFloat16 ? kHalf : element == pack::Element::kFloat32 ? kFloat : kDouble);
}

// The fields of dla_toolkit.runtime.guards.Tally.
using Counts = std::array<std::int64_t, 5>;

inline Counts as_counts(const pack::Tally& tally) {
  return {tally.nan, tally.minus_infinity, tally.infinite, tally.far, tally.clipped};
}

// The memory of a plain ndarray of a packable type, or else nothing. A subclass may mean more than its memory says, as
// a masked array does, so Python judges those.
inline std::optional<runtime::StridedArray> strided(py::handle object) {
  if (Py_TYPE(object.ptr()) != py::detail::npy_api::get().PyArray_Type_) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const std::optional<pack::Element> element = element_of(array.dtype());
  if (!element) return std::nullopt;
  return runtime::StridedArray{const_cast<void*>(array.data()),
                               *element,
                               static_cast<std::size_t>(array.ndim()),
                               array.shape(),
                               array.strides(),
                               array.writeable()};
}

// The views to pack from, or nothing unless every array can be packed as it is.
inline std::optional<runtime::Inputs> input_views(const runtime::BoundTensors& inputs, const py::tuple& arrays) {
  if (arrays.size() != inputs.size()) return std::nullopt;
  runtime::Inputs views;
  views.reserve(inputs.size());
  for (const py::handle object : arrays) {
    const auto array = strided(object);
    if (!array && py::isinstance<ResizedFrames>(object)) {
      const resize::Batch& batch = object.cast<const ResizedFrames&>().batch;
      batch.check(inputs[views.size()].packer.layout().shape);
      views.push_back(&batch);
      continue;
    }
    const auto view = array ? inputs[views.size()].input_view(*array) : std::nullopt;
    if (!view) return std::nullopt;
    views.push_back(*view);
  }
  return views;
}

inline pack::Extent extent_of(const py::array& array) {
  const auto* data = static_cast<const std::uint8_t*>(array.data());
  pack::Extent extent{data, data + array.itemsize()};
  for (py::ssize_t axis = 0; axis < array.ndim(); ++axis) {
    (array.strides()[axis] < 0 ? extent.begin : extent.end) += (array.shape()[axis] - 1) * array.strides()[axis];
  }
  return extent;
}

// The pairs of arrays, not both inputs, whose extents overlap, by their places in `inputs + outputs`. All must be
// ndarrays. Such a pair may still interleave without sharing a byte.
inline std::vector<std::pair<std::size_t, std::size_t>> overlapping_extents(const py::tuple& inputs,
                                                                            const py::tuple& outputs) {
  std::vector<pack::Extent> extents;
  extents.reserve(inputs.size() + outputs.size());
  for (const py::tuple* side : {&inputs, &outputs}) {
    for (const py::handle array : *side) extents.push_back(extent_of(py::reinterpret_borrow<py::array>(array)));
  }
  std::vector<std::pair<std::size_t, std::size_t>> pairs;
  for (std::size_t later = inputs.size(); later < extents.size(); ++later) {
    for (std::size_t earlier = 0; earlier < later; ++earlier) {
      if (extents[earlier].overlaps(extents[later])) pairs.emplace_back(earlier, later);
    }
  }
  return pairs;
}

// The arrays to unpack into: those of `targets` that can be used as they are, and new ones for the rest.
struct Results {
  Results(const runtime::BoundTensors& outputs, const py::tuple& targets) : arrays(outputs.size()) {
    views.reserve(outputs.size());
    for (const runtime::BoundTensor& output : outputs) {
      const std::size_t index = views.size();
      py::object array = index < targets.size() ? py::object(targets[index]) : py::none();
      const auto target = strided(array);
      std::optional<pack::View> view = target ? output.result_view(*target) : std::nullopt;
      if (!view) {
        uses_every_target &= array.is_none();
        array = py::array(float_dtype(output.result), output.values.shape());
        view = output.input_view(strided(array).value());  // A new array needs no more checks than that.
      }
      views.push_back(view.value());
      arrays[index] = array;
    }
  }

  py::tuple arrays;
  runtime::Views views;
  bool uses_every_target = true;
};

}  // namespace dla::bindings
