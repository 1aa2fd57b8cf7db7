// The scan is written in the compiler's own vectors of 16 bytes, which every processor that we build for has.
#include "pack/cells.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "pack/job.h"

namespace dla::pack {
namespace {

using Codes = std::int8_t __attribute__((vector_size(16)));
using Halves = std::int16_t __attribute__((vector_size(16)));

constexpr Index kVector = 16, kGroup = 8;
constexpr std::int16_t kMagnitude = 0x7fff, kExponent = 0x7c00;

Index count(const ChannelRun& run) { return static_cast<Index>(run.gains.size()); }
Index first_plane(const ChannelRun& run) { return run.start / pixel_channels(run.layout); }
Index ppixel_channels(const ChannelRun& run) {
  return (run.start + count(run) - 1) / pixel_channels(run.layout) + 1 - first_plane(run);
}

// FP16 bits as integers in the order of their values.
Halves rank(Halves bits) { return bits ^ ((bits >> 15) & kMagnitude); }

Codes over(Codes codes, Codes limit) { return codes > limit; }
Halves over(Halves bits, Halves limit) { return (rank(bits) > limit) | ((bits & kExponent) == kExponent); }

template <typename Vector>
bool any(Vector hits) {
  std::uint64_t words[2];
  std::memcpy(words, &hits, sizeof words);
  return words[0] | words[1];
}

// Whether any of kGroup vectors, a block apart, may be over the limit.
Codes any_over(const std::uint8_t* from, Codes limit) {
  Codes hits{};
  for (Index i = 0; i < kGroup; ++i) hits |= over(read<Codes>(from + i * kBlockBytes), limit);
  return hits;
}

// Among bits of one sign, the least and the greatest integer hold the extreme values.
Halves any_over(const std::uint8_t* from, Halves limit) {
  Halves least = read<Halves>(from), most = least;
  for (Index i = 1; i < kGroup; ++i) {
    const auto bits = read<Halves>(from + i * kBlockBytes);
    least = bits < least ? bits : least;
    most = bits > most ? bits : most;
  }
  return (over(least, limit) | over(most, limit) | ((least ^ most) < 0)) & (limit != kMagnitude);
}

// Finds the cells of a row that pass. Nearly every group of cells has none, and is done with at once.
template <typename Vector>
void scan_blocked_row(const std::uint8_t* row, const ChannelRun& gate, const std::uint8_t* limits, Index first,
                      std::vector<Index>& found) {
  const Index width = gate.layout.shape[3], step = gate.layout.plane_stride, end = ppixel_channels(gate) * kBlockBytes;
  const auto passes = [&](Index x, auto test) {
    Vector hits{};
    const std::uint8_t* block = row + x * kBlockBytes;
    for (Index at = 0; at < end; at += kBlockBytes, block += step) {
      hits |= test(block, read<Vector>(limits + at)) | test(block + kVector, read<Vector>(limits + at + kVector));
    }
    return any(hits);
  };
  const auto group = [](const std::uint8_t* from, Vector limit) { return any_over(from, limit); };
  const auto cell = [](const std::uint8_t* from, Vector limit) { return over(read<Vector>(from), limit); };
  for (Index start = 0; start < width; start += kGroup) {
    if (start + kGroup <= width && !passes(start, group)) continue;
    for (Index x = start; x < std::min(start + kGroup, width); ++x) {
      if (passes(x, cell)) found.push_back(first + x);
    }
  }
}

template <typename Vector>
void scan_linear_row(const std::uint8_t* row, const ChannelRun& gate, const std::uint8_t* limits, Index first,
                     std::vector<Index>& found) {
  constexpr Index kSize = sizeof(Vector{}[0]), kCount = kVector / kSize;
  const Index width = gate.layout.shape[3], step = gate.layout.plane_stride, end = ppixel_channels(gate) * kBlockBytes;
  for (Index x = 0; x < width; x += kCount) {
    Vector hits{};
    const std::uint8_t* values = row + x * kSize;
    for (Index at = 0; at < end; at += kBlockBytes, values += step) {
      hits |= over(read<Vector>(values), read<Vector>(limits + at));
    }
    if (!any(hits)) continue;
    for (Index i = 0; i < std::min(kCount, width - x); ++i) {
      if (hits[i]) found.push_back(first + x + i);
    }
  }
}

template <typename T>
std::vector<std::uint8_t> limits_of(const Level& level) {
  const ChannelRun& gate = level.runs[level.gate];
  constexpr Index kCount = kBlockBytes / sizeof(T);
  constexpr int kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
  std::vector<T> limits(ppixel_channels(gate) * kCount, kMost);
  const Index side_by_side = pixel_channels(gate.layout), skipped = gate.start % side_by_side,
              copies = kCount / side_by_side;
  for (Index i = 0; i < count(gate); ++i) {
    if (level.thresholds[i] < kLeast) return {};  // Every cell passes.
    std::fill_n(limits.begin() + (skipped + i) * copies, copies, std::min(level.thresholds[i], kMost));
  }
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(limits.data());
  return {bytes, bytes + limits.size() * sizeof(T)};
}

// Widens a finite value. The product moves the exponent's bias, and makes subnormal values normal.
float from_half(std::uint16_t bits) {
  const std::uint32_t moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
  return read<float>(&moved) * 0x1p112f;
}

// Converts stored values to real ones, and says whether they are all finite.
template <bool Int8>
bool convert(const std::uint8_t* __restrict from, Index step, Index values, const float* __restrict gains,
             const float* __restrict offsets, float* __restrict to) {
  unsigned overflow = 0;
  for (Index i = 0; i < values; ++i) {
    if constexpr (Int8) {
      to[i] = static_cast<float>(static_cast<std::int8_t>(from[i * step])) * gains[i] + offsets[i];
    } else {
      const auto bits = read<std::uint16_t>(from + i * step);
      overflow |= (bits & kExponent) + 0x400u;
      to[i] = from_half(bits) * gains[i] + offsets[i];
    }
  }
  return !(overflow & 0x8000u);
}

template <bool Int8>
bool gather_run(const ChannelRun& run, const std::uint8_t* row, Index x, float* to) {
  constexpr Index kSize = Int8 ? 1 : 2, kLanes = kBlockBytes / kSize;
  const Index step = run.layout.plane_stride;
  const float *gains = run.gains.data(), *offsets = run.offsets.data();
  if (run.layout.format == Format::kLinear) {
    return convert<Int8>(row + run.start * step + x * kSize, step, count(run), gains, offsets, to);
  }
  bool finite = true;
  for (Index done = 0, some; done < count(run); done += some) {
    const Index channel = run.start + done, lane = channel % kLanes;
    const std::uint8_t* from = row + channel / kLanes * step + x * kBlockBytes + lane * kSize;
    some = std::min(kLanes - lane, count(run) - done);
    finite &= convert<Int8>(from, kSize, some, gains + done, offsets + done, to + done);
  }
  return finite;
}

void require(bool condition) {
  if (!condition) throw std::invalid_argument("The manifest's head does not fit the loadable. Build it again.");
}

void check(const ChannelRun& run, const Layout& grid, Index batch) {
  const Layout& layout = run.layout;
  const auto [n, c, h, w] = layout.shape;
  Packer(layout, 1.0, {});  // It refuses strides that lead outside the buffer.
  require(layout.format != Format::kHwc4 && n == batch && h == grid.shape[2] && w == grid.shape[3]);
  require(run.start >= 0 && count(run) > 0 && run.start <= c - count(run) && run.offsets.size() == run.gains.size());
  // A scan reads whole vectors, the last of which may reach into the row's padding.
  const Index row = round_up(w * pixel_channels(layout) * stored_bytes(layout), kVector);
  const Index last_row = (n - 1) * layout.batch_stride + (c - 1) / pixel_channels(layout) * layout.plane_stride;
  require(last_row + (h - 1) * layout.row_stride + row <= layout.size);
}

}  // namespace

CellReader::CellReader(std::vector<Level> levels) : levels_(std::move(levels)) {
  require(!levels_.empty());
  for (const Level& level : levels_) {
    require(level.gate < level.runs.size() && level.thresholds.size() == level.runs[level.gate].gains.size());
    const Layout& grid = level.runs[level.gate].layout;
    if (!batch_) batch_ = grid.shape[0];
    Index values = 0;
    for (const ChannelRun& run : level.runs) {
      check(run, grid, batch_);
      sizes_.resize(std::max(sizes_.size(), run.buffer + 1));
      sizes_[run.buffer] = std::max(sizes_[run.buffer], run.layout.size);
      values += count(run);
    }
    if (!values_per_cell_) values_per_cell_ = values;
    require(values == values_per_cell_);
    limits_.push_back(grid.int8 ? limits_of<std::int8_t>(level) : limits_of<std::int16_t>(level));
  }
}

std::vector<Index> CellReader::scan(const std::uint8_t* const* buffers, Index image) const {
  std::vector<Index> found;
  Index first = 0;
  for (std::size_t index = 0; index < levels_.size(); ++index) {
    const ChannelRun& gate = levels_[index].runs[levels_[index].gate];
    const Layout& layout = gate.layout;
    const auto scan_row = layout.format == Format::kLinear
                              ? (layout.int8 ? scan_linear_row<Codes> : scan_linear_row<Halves>)
                              : (layout.int8 ? scan_blocked_row<Codes> : scan_blocked_row<Halves>);
    const std::uint8_t* plane =
        buffers[gate.buffer] + image * layout.batch_stride + first_plane(gate) * layout.plane_stride;
    for (Index y = 0; y < layout.shape[2]; ++y, first += layout.shape[3]) {
      if (limits_[index].empty()) {
        for (Index x = 0; x < layout.shape[3]; ++x) found.push_back(first + x);
      } else {
        scan_row(plane + y * layout.row_stride, gate, limits_[index].data(), first, found);
      }
    }
  }
  return found;
}

int CellReader::gather(const std::uint8_t* const* buffers, Index image, const std::vector<Index>& cells,
                       float* values) const {
  auto cell = cells.begin();
  Index first = 0;
  for (const Level& level : levels_) {
    const auto [n, c, height, width] = level.runs[0].layout.shape;
    for (; cell != cells.end() && *cell < first + height * width; ++cell) {
      const Index y = (*cell - first) / width, x = (*cell - first) % width;
      for (const ChannelRun& run : level.runs) {
        const std::uint8_t* row = buffers[run.buffer] + image * run.layout.batch_stride + y * run.layout.row_stride;
        if (!(run.layout.int8 ? gather_run<true> : gather_run<false>)(run, row, x, values)) {
          return static_cast<int>(run.buffer);
        }
        values += count(run);
      }
    }
    first += height * width;
  }
  return -1;
}

}  // namespace dla::pack
