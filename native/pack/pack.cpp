#include "pack/pack.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "pack/job.h"

namespace dla::pack {
namespace {

std::vector<const Kernels*> runnable_kernels() {
#if defined(__aarch64__)
  return {&kScalarKernels, &kVectorKernels};
#elif defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) return {&kScalarKernels, &kVectorKernels};
#endif
  return {&kScalarKernels};
}

std::atomic<const Kernels*> kernels_in_use{runnable_kernels().back()};

// Whether `count` things of `size` bytes fit in `room` bytes, with no product that could overflow.
bool holds(Index room, Index count, Index size) { return count > 0 && size > 0 && room / size >= count; }

void check(const Layout& layout) {
  const auto [batch, channels, height, width] = layout.shape;
  if (layout.format == (layout.int8 ? Format::kChw16 : Format::kChw32) || channels < 1 ||
      (layout.format == Format::kHwc4 && channels > 4)) {
    throw std::invalid_argument("The tensor's format cannot hold its precision or its channels.");
  }
  if (!holds(layout.row_stride, width, pixel_channels(layout) * stored_bytes(layout)) ||
      !holds(layout.plane_stride, height, layout.row_stride) ||
      !holds(layout.batch_stride, plane_count(layout), layout.plane_stride) ||
      !holds(layout.size, batch, layout.batch_stride)) {
    throw std::invalid_argument("The tensor's strides and size do not hold its shape. Build the loadable again.");
  }
}

// The vector kernels move whole blocks, as the DLA does.
const Kernels& kernels_for(const Layout& layout) {
  return layout.row_stride % kBlockBytes == 0 ? *kernels_in_use.load() : kScalarKernels;
}

// `count` things, `stride` apart, at the start of each thing of the level above.
struct Level {
  Index count;
  Index stride;
};

void zero_levels(Byte* start, Index room, const Level* level, const Level* end) {
  const Index used = level->count * level->stride;
  for (Index i = 0; level + 1 < end && i < level->count; ++i) {
    zero_levels(start + i * level->stride, level->stride, level + 1, end);
  }
  if (used < room) std::memset(start + used, 0, room - used);
}

bool keeps_within(const Normalization& normalization, Index channels, const Limits& limits) {
  for (Index c = 0; c < channels; ++c) {
    for (const float value : {normalization.bias[c], 255 * normalization.gain[c] + normalization.bias[c]}) {
      if (value < limits.low || value > limits.high) return false;
    }
  }
  return true;
}

int channels_read(const Normalization& normalization, const Layout& layout) {
  const auto first = normalization.source_channel.begin();
  return layout.shape[1] > 4 ? 0 : *std::max_element(first, first + layout.shape[1]) + 1;
}

Extent extent_of(const View& array, const Layout& layout, Index channels) {
  auto shape = layout.shape;
  shape[1] = channels;
  const auto* data = static_cast<const Byte*>(array.data);
  Extent extent{data, data + bytes_of(array.element)};
  for (int axis = 0; axis < 4; ++axis) {
    (array.strides[axis] < 0 ? extent.begin : extent.end) += (shape[axis] - 1) * array.strides[axis];
  }
  return extent;
}

// Counts the values of a float array in its longest contiguous runs, since their order does not matter.
void tally_in_runs(const Job& job) {
  const auto& strides = job.array.strides;
  const Element element = job.array.element;
  const Byte* first = static_cast<const Byte*>(job.array.data);
  std::array<Index, 4> shape = job.layout.shape;
  Index run = 1;
  for (int round = 0; round < 4; ++round) {
    for (int axis = 0; axis < 4; ++axis) {
      if (std::abs(strides[axis]) != run * bytes_of(element)) continue;
      first += (shape[axis] - 1) * std::min<Index>(strides[axis], 0);
      run *= std::exchange(shape[axis], 1);
    }
  }
  const auto count = kernels_in_use.load()->count;
  for (Index n = 0; n < shape[0]; ++n) {
    for (Index c = 0; c < shape[1]; ++c) {
      for (Index h = 0; h < shape[2]; ++h) {
        const Byte* const row = first + n * strides[0] + c * strides[1] + h * strides[2];
        for (Index w = 0; w < shape[3]; ++w) count(row + w * strides[3], element, run, *job.stats);
      }
    }
  }
}

Tally completed_tally(const Job& job) {
  ValueStats& stats = *job.stats;
  if (!stats.is_complete) {
    tally_array(job);
  } else if (!job.layout.int8 && !stats.has_extremes_in_bounds()) {
    tally_in_runs(job);
  }
  return stats.tally;
}

}  // namespace

Packer::Packer(const Layout& layout, double scale, const Normalization& normalization)
    : layout_(layout),
      scale_(static_cast<float>(scale)),
      inverse_scale_(static_cast<float>(1 / scale)),
      normalization_(normalization) {
  check(layout);
  if (layout.int8 && !(scale_ > 0 && std::isfinite(scale_) && std::isfinite(inverse_scale_))) {
    throw std::invalid_argument("An INT8 scale must be positive, and float32 must hold both it and its inverse.");
  }
  for (const int channel : normalization.source_channel) {
    if (channel < 0 || channel > 3) throw std::invalid_argument("A frame's channels are numbered 0 to 3.");
  }
  if (layout.int8 && frame_channels() > 0)
    fixed_point_ = fit_fixed_points(normalization, layout.shape[1], inverse_scale_);
}

int Packer::frame_channels() const { return channels_read(normalization_, layout_); }

Extent Packer::extent(const View& array) const {
  return extent_of(array, layout_, array.element == Element::kUint8 ? frame_channels() : layout_.shape[1]);
}

Job Packer::job(const View& array, const std::uint8_t* buffer, float factor, ValueStats* stats) const {
  const int channels = array.element == Element::kUint8 ? frame_channels() : 0;
  return {layout_,      array,    extent(array), const_cast<Byte*>(buffer), factor, normalization_,
          fixed_point_, channels, stats};
}

void Packer::pack(const View& array, std::uint8_t* buffer) const noexcept {
  kernels_for(layout_).pack(job(array, buffer, inverse_scale_, nullptr));
  zero_gaps(buffer);
}

void Packer::unpack(const std::uint8_t* buffer, const View& array) const noexcept {
  kernels_for(layout_).unpack(job(array, buffer, scale_, nullptr));
}

Tally Packer::pack_and_tally(const View& array, std::uint8_t* buffer, const Limits& limits) const noexcept {
  if (array.element == Element::kUint8 && keeps_within(normalization_, layout_.shape[1], limits)) {
    pack(array, buffer);
    return {};
  }
  ValueStats found = new_stats(limits);
  const Job packing = job(array, buffer, inverse_scale_, &found);
  kernels_for(layout_).pack(packing);
  zero_gaps(buffer);
  return completed_tally(packing);
}

ValueStats Packer::new_stats(const Limits& limits) const noexcept {
  ValueStats made{limits};
  if (layout_.int8) made.inverse_scale = inverse_scale_;
  if (!layout_.int8) made.overflow = kHalfOverflow;
  return made;
}

void Packer::pack_rows(const LevelRows& rows, Byte* image, ValueStats& stats) const noexcept {
  Layout band = layout_;
  band.shape[0] = 1, band.shape[2] = rows.count;
  const Normalization normalization{rows.source_channel, normalization_.gain, normalization_.bias};
  const int channels = channels_read(normalization, band);
  const Job packing{band,
                    rows.levels,
                    rows.readable.value_or(extent_of(rows.levels, band, channels)),
                    image + rows.first * band.row_stride,
                    inverse_scale_,
                    normalization,
                    fixed_point_,
                    channels,
                    &stats};
  kernels_for(band).pack(packing);
  if (!keeps_within(normalization, band.shape[1], stats.limits)) tally_array(packing);
}

// A loadable may ask for more room than its format needs, after any row, plane or image.
void Packer::zero_gaps(Byte* buffer) const noexcept {
  const Level levels[] = {{layout_.shape[0], layout_.batch_stride},
                          {plane_count(layout_), layout_.plane_stride},
                          {layout_.shape[2], layout_.row_stride},
                          {layout_.shape[3], kBlockBytes}};
  int depth = is_blocked(layout_) ? 4 : 3;
  while (depth > 1 && levels[depth - 1].count * levels[depth - 1].stride == levels[depth - 2].stride) --depth;
  zero_levels(buffer, layout_.size, levels, levels + depth);
}

Tally Packer::unpack_and_tally(const std::uint8_t* buffer, const View& array) const noexcept {
  const float overflow = array.element == Element::kFloat16 ? kHalfOverflow : std::numeric_limits<float>::max();
  if (layout_.int8 && 128 * scale_ < overflow) {
    unpack(buffer, array);
    return {};
  }
  ValueStats stats{};
  const Job unpacking = job(array, buffer, scale_, &stats);
  kernels_for(layout_).unpack(unpacking);
  return completed_tally(unpacking);
}

Tally tally(const void* data, Element element, std::int64_t count, const Limits& limits) noexcept {
  ValueStats stats{limits};
  kernels_in_use.load()->count(static_cast<const Byte*>(data), element, count, stats);
  return stats.tally;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
  return names;
}

bool uses_vectors() { return kernels_in_use != &kScalarKernels; }

void use_instruction_set(const std::string& name) {
  const auto all = runnable_kernels();
  const auto found = std::find_if(all.begin(), all.end(), [&](const Kernels* each) { return name == each->name; });
  if (found == all.end()) throw std::invalid_argument("This processor cannot run " + name + ".");
  kernels_in_use = *found;
}

}  // namespace dla::pack
