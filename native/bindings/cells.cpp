// Checks buffers against a CellReader, so that none can lead it outside its memory.
#include "pack/cells.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "bindings/gil.h"

namespace py = pybind11;

namespace {

namespace pack = dla::pack;

using Buffer = py::array_t<std::uint8_t, py::array::c_style>;
using Run = std::tuple<std::size_t, const pack::Packer*, std::int64_t, std::vector<float>, std::vector<float>>;
using Level = std::tuple<std::vector<Run>, std::size_t, std::vector<int>>;

pack::CellReader make_reader(const std::vector<Level>& given) {
  std::vector<pack::Level> levels;
  for (const auto& [runs, gate, thresholds] : given) {
    levels.push_back({{}, gate, thresholds});
    for (const auto& [buffer, packer, start, gains, offsets] : runs) {
      if (!packer) throw std::invalid_argument("A run of channels needs its tensor's packer.");
      levels.back().runs.push_back({buffer, packer->layout(), start, gains, offsets});
    }
  }
  return pack::CellReader(std::move(levels));
}

py::tuple read_cells(const pack::CellReader& reader, const std::vector<Buffer>& buffers, std::int64_t image) {
  std::vector<const std::uint8_t*> starts;
  for (const std::int64_t size : reader.sizes()) {
    if (starts.size() == buffers.size() || buffers[starts.size()].size() < size) {
      throw std::invalid_argument("A buffer of the head is missing, or too small for its layout.");
    }
    starts.push_back(buffers[starts.size()].data());
  }
  if (image < 0 || image >= reader.batch()) throw std::invalid_argument("The batch has no such image.");
  std::vector<std::int64_t> cells;
  {
    const dla::bindings::WithoutGil unlocked;
    cells = reader.scan(starts.data(), image);
  }
  const auto count = static_cast<std::int64_t>(cells.size());
  py::array_t<float> values({count, reader.values_per_cell()});
  const int not_finite = reader.gather(starts.data(), image, cells, values.mutable_data());
  return py::make_tuple(py::array_t<std::int64_t>(count, cells.data()), values, not_finite);
}

}  // namespace

void bind_cells(py::module_& module) {
  py::class_<pack::CellReader>(module, "CellReader").def(py::init(&make_reader)).def("read", &read_cells);
}
