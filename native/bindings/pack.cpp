// Checks arrays against a packer, so that none can lead it outside its memory.
#include "pack/pack.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "bindings/arrays.h"
#include "bindings/gil.h"

namespace py = pybind11;

namespace {

namespace pack = dla::pack;
using pack::Packer;

pack::Format format_named(const std::string& name) {
  if (name == "dla_linear") return pack::Format::kLinear;
  if (name == "chw16") return pack::Format::kChw16;
  if (name == "chw32") return pack::Format::kChw32;
  if (name == "dla_hwc4") return pack::Format::kHwc4;
  throw std::invalid_argument("Unknown format " + name + ".");
}

pack::Layout layout_of(const py::object& layout) {
  const auto bytes = [&](const char* name) { return layout.attr(name).cast<std::int64_t>(); };
  return {format_named(layout.attr("format").cast<std::string>()),
          layout.attr("precision").cast<std::string>() == "int8",
          layout.attr("shape").cast<std::array<std::int64_t, 4>>(),
          bytes("row_stride"),
          bytes("plane_stride"),
          bytes("batch_stride"),
          bytes("size")};
}

// The fields of dla_toolkit.loadable.preprocess.Normalization.
using Channels = std::tuple<std::vector<int>, std::vector<float>, std::vector<float>>;

template <typename T>
std::array<T, 4> four_of(std::vector<T> values) {
  values.resize(4);
  return {values[0], values[1], values[2], values[3]};
}

pack::Normalization normalization_of(const std::optional<Channels>& channels) {
  if (!channels) return {};
  const auto& [source_channel, gain, bias] = *channels;
  return {four_of(source_channel), four_of(gain), four_of(bias)};
}

pack::Element packable_element(const py::dtype& dtype) {
  if (const auto element = dla::bindings::element_of(dtype)) return *element;
  throw std::invalid_argument(py::str("Expected an array of float16, float32 or float64; got {}.").format(dtype));
}

bool has_shape(const py::array& array, pack::Element element, const Packer& packer) {
  if (array.ndim() != 4) return false;
  auto shape = packer.layout().shape;
  if (element == pack::Element::kUint8) {
    if (packer.frame_channels() == 0 || array.shape(1) < packer.frame_channels()) return false;
    shape[1] = array.shape(1);
  }
  return std::equal(shape.begin(), shape.end(), array.shape());
}

// The view of an array to pack: floats in the layout's N, C, H, W, or uint8 frames as N, frame channels, H, W.
pack::View source_view(const py::array& array, const Packer& packer) {
  const pack::Element element = packable_element(array.dtype());
  if (!has_shape(array, element, packer)) {
    const auto [n, c, h, w] = packer.layout().shape;
    throw std::invalid_argument(py::str("Expected an array of shape {}; got {} of shape {}.")
                                    .format(py::make_tuple(n, c, h, w), array.dtype(), array.attr("shape")));
  }
  const py::ssize_t* strides = array.strides();
  return {const_cast<void*>(array.data()), element, {strides[0], strides[1], strides[2], strides[3]}};
}

pack::View target_view(const py::array& array, const Packer& packer) {
  if (const char* refusal = dla::runtime::refusal_as_result(array.writeable(), array.ndim(), array.shape(),
                                                            array.strides(), array.itemsize())) {
    throw std::invalid_argument(std::string("The array for the result ") + refusal);
  }
  if (array.dtype().kind() != 'f') {
    throw std::invalid_argument(py::str("Results are float16, float32 or float64, not {}.").format(array.dtype()));
  }
  return source_view(array, packer);
}

// Where a packed buffer starts, once it is known to be whole and to lie apart from the array.
std::uint8_t* bytes_of(const py::array& buffer, const Packer& packer, const pack::View& array) {
  const std::int64_t size = packer.layout().size;
  if (!(buffer.flags() & py::array::c_style) || buffer.nbytes() != size) {
    throw std::invalid_argument(
        py::str("This shape and format take {} contiguous bytes; the buffer has {} bytes, with strides {}.")
            .format(size, buffer.nbytes(), buffer.attr("strides")));
  }
  auto* bytes = static_cast<std::uint8_t*>(const_cast<void*>(buffer.data()));
  if (packer.extent(array).overlaps({bytes, bytes + size})) {
    throw std::invalid_argument("The array and the packed buffer share memory. Pass another array as out.");
  }
  return bytes;
}

std::pair<pack::View, std::uint8_t*> to_pack(const Packer& packer, const py::array& array, const py::array& buffer) {
  if (!buffer.writeable() || buffer.dtype().char_() != 'B') {
    throw std::invalid_argument("The buffer to pack into must be a writable array of uint8.");
  }
  const pack::View view = source_view(array, packer);
  return {view, bytes_of(buffer, packer, view)};
}

std::pair<pack::View, std::uint8_t*> to_unpack(const Packer& packer, const py::array& buffer, const py::array& array) {
  if (buffer.itemsize() > 2) {
    throw std::invalid_argument(py::str("Expected packed bytes; got an array of {}.").format(buffer.dtype()));
  }
  const pack::View view = target_view(array, packer);
  return {view, bytes_of(buffer, packer, view)};
}

void pack_array(const Packer& packer, const py::array& array, const py::array& buffer) {
  const auto [view, bytes] = to_pack(packer, array, buffer);
  const dla::bindings::WithoutGil unlocked;
  packer.pack(view, bytes);
}

void unpack_array(const Packer& packer, const py::array& buffer, const py::array& array) {
  const auto [view, bytes] = to_unpack(packer, buffer, array);
  const dla::bindings::WithoutGil unlocked;
  packer.unpack(bytes, view);
}

}  // namespace

void bind_pack(py::module_& module) {
  py::class_<Packer>(module, "Packer")
      .def(py::init([](const py::object& layout, double scale, const std::optional<Channels>& normalization) {
        return Packer(layout_of(layout), scale, normalization_of(normalization));
      }))
      .def_property_readonly("size", [](const Packer& packer) { return packer.layout().size; })
      .def("pack", &pack_array)
      .def("unpack", &unpack_array)
      .def("pack_and_tally",
           [](const Packer& packer, const py::array& array, const py::array& buffer, float low, float high) {
             const auto [view, bytes] = to_pack(packer, array, buffer);
             return dla::bindings::as_counts(packer.pack_and_tally(view, bytes, {low, high}));
           })
      .def("unpack_and_tally", [](const Packer& packer, const py::array& buffer, const py::array& array) {
        const auto [view, bytes] = to_unpack(packer, buffer, array);
        return dla::bindings::as_counts(packer.unpack_and_tally(bytes, view));
      });
  module.def("overlapping_extents", [](const std::vector<py::array>& inputs, const std::vector<py::array>& outputs) {
    return dla::bindings::overlapping_extents(py::cast(inputs), py::cast(outputs));
  });
  module.def("refusal_as_result", [](bool writable, const std::vector<std::int64_t>& shape,
                                     const std::vector<std::int64_t>& strides, std::int64_t item_bytes) {
    return dla::runtime::refusal_as_result(writable, std::min(shape.size(), strides.size()), shape.data(),
                                           strides.data(), item_bytes);
  });
  module.def("instruction_sets", &pack::instruction_sets);
  module.def("use_instruction_set", &pack::use_instruction_set);
}
