// Checks planes and arrays against a resizer, so that none can lead it outside their memory.
#include "bindings/resize.h"

#include <pybind11/stl.h>

#include <stdexcept>

#include "bindings/arrays.h"
#include "bindings/gil.h"

namespace dla::bindings {
namespace {

using resize::Index;
using resize::Resizer;

// The fields of their namesakes in dla_toolkit.data.resizing.
using Axis = std::array<Index, 7>;
using Source = std::tuple<std::size_t, std::vector<Index>, int, int>;
using Mix = std::array<std::int16_t, 4>;
// A plane's height, width, channels, pixel stride and channel stride.
using PlaneForm = std::array<Index, 5>;

// A resizer, with the plane that each of its sources is in.
struct PlannedResizer {
  std::shared_ptr<const Resizer> resizer;
  std::vector<std::size_t> planes;
};

resize::Axis axis_of(const Axis& a) { return {a[0], a[1], a[2], a[3], a[4], a[5], a[6]}; }

PlannedResizer make_resizer(const Axis& x, const Axis& y, bool antialias, const std::vector<Source>& sources,
                            const std::vector<Mix>& mixes, const std::array<std::uint8_t, 4>& padding,
                            const std::vector<PlaneForm>& forms) {
  resize::Spec spec{axis_of(x), axis_of(y), antialias, {}, {}, padding};
  std::vector<std::size_t> planes;
  for (const auto& [plane, channels, x_shift, y_shift] : sources) {
    const PlaneForm& form = forms.at(plane);
    spec.sources.push_back({channels, x_shift, y_shift, {form[0], form[1], form[2]}, form[3], form[4]});
    planes.push_back(plane);
  }
  for (const Mix& mix : mixes) spec.mixes.push_back({{mix[0], mix[1], mix[2]}, mix[3]});
  return {std::make_shared<const Resizer>(std::move(spec)), std::move(planes)};
}

bool has_form(const py::array& plane, Index batch, const resize::Source& source) {
  return plane.dtype().char_() == 'B' && plane.ndim() == 4 && plane.shape(0) == batch &&
         std::equal(source.shape.begin(), source.shape.end(), plane.shape() + 1) &&
         plane.strides(2) == source.pixel_stride && plane.strides(3) == source.channel_stride;
}

ResizedFrames resized_frames(const std::vector<std::pair<const PlannedResizer*, std::vector<py::array>>>& parts) {
  ResizedFrames made;
  for (const auto& [planned, planes] : parts) {
    if (!planned || planes.empty()) throw std::invalid_argument("A frame needs a resizer and planes.");
    for (Index n = 0, batch = planes[0].shape(0); n < batch; ++n) {
      resize::Frame& frame = made.batch.frames.emplace_back(resize::Frame{planned->resizer, {}});
      for (std::size_t i = 0; i < planned->planes.size(); ++i) {
        const py::array& plane = planes.at(planned->planes[i]);
        if (!has_form(plane, batch, frame.resizer->spec().sources[i])) {
          throw std::invalid_argument("The frame's planes are not those that its resizer was made for.");
        }
        frame.planes[i] = {static_cast<const std::uint8_t*>(plane.data()) + n * plane.strides(0), plane.strides(1)};
      }
    }
    made.planes.insert(made.planes.end(), planes.begin(), planes.end());
  }
  return made;
}

void pack_frames(const ResizedFrames& frames, const pack::Packer& packer, py::array& buffer) {
  if (!(buffer.flags() & py::array::c_style) || buffer.nbytes() != packer.layout().size) {
    throw std::invalid_argument("The buffer to pack into must be contiguous, and of the packer's size.");
  }
  frames.batch.check(packer.layout().shape);
  auto* bytes = static_cast<std::uint8_t*>(buffer.mutable_data());
  const WithoutGil unlocked;
  frames.batch.pack(packer, bytes, {});
}

void look_up(const ResizedFrames& frames, const py::array& tables, py::array& out) {
  const Index item = out.itemsize();
  if (out.ndim() != 4 || !(tables.flags() & py::array::c_style) || tables.nbytes() != out.shape(1) * 256 * item ||
      8 % item != 0 || out.dtype().kind() == 'O') {
    throw std::invalid_argument("Expected an array of N, C, H, W, and a table of 256 numbers for each channel.");
  }
  resize::Target target{static_cast<std::uint8_t*>(out.mutable_data()), item, {}, {}};
  std::copy_n(out.shape(), 4, target.shape.begin()), std::copy_n(out.strides(), 4, target.strides.begin());
  frames.batch.check(target.shape);
  const auto* entries = static_cast<const std::uint8_t*>(tables.data());
  const WithoutGil unlocked;
  frames.batch.look_up(entries, target);
}

}  // namespace
}  // namespace dla::bindings

void bind_resize(pybind11::module_& module) {
  using namespace dla::bindings;
  py::class_<PlannedResizer>(module, "Resizer").def(py::init(&make_resizer));
  py::class_<ResizedFrames>(module, "ResizedFrames")
      .def(py::init(&resized_frames))
      .def("__len__", [](const ResizedFrames& frames) { return frames.batch.frames.size(); })
      .def("pack", &pack_frames)
      .def("look_up", &look_up);
}
