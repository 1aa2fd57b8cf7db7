// What a Packer hands to the kernels of an instruction set.
#pragma once

#include <cstring>

#include "pack/pack.h"

namespace dla::pack {

using Byte = std::uint8_t;
using Index = std::int64_t;

// A parameter that no store changes. Otherwise the compiler reloads it after each, since bytes may alias anything.
template <class T>
using Fixed = const T& __restrict;

constexpr Index kBlockBytes = 32;  // One pixel of CHW16 or CHW32.
constexpr Index kCacheLineBytes = 64;
constexpr float kLargestHalf = 65504;
constexpr float kHalfOverflow = 65520;  // The least that rounds to infinity in FP16.
constexpr float kLowestUnclipped = -128.5f, kHighestUnclipped = 127.49999f;  // The floats that round to INT8's ends.

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

constexpr Index bytes_of(Element element) {
  return element == Element::kFloat64 ? 8 : element == Element::kFloat32 ? 4 : element == Element::kFloat16 ? 2 : 1;
}

constexpr Index stored_bytes(const Layout& layout) { return layout.int8 ? 1 : 2; }

constexpr bool is_blocked(const Layout& layout) {
  return layout.format == Format::kChw16 || layout.format == Format::kChw32;
}

// How many channels, padding included, lie side by side in each pixel of a plane.
constexpr Index pixel_channels(const Layout& layout) {
  if (layout.format == Format::kLinear) return 1;
  if (layout.format == Format::kHwc4) return layout.shape[1] == 1 ? 1 : 4;
  return kBlockBytes / stored_bytes(layout);
}

constexpr Index plane_count(const Layout& layout) { return (layout.shape[1] - 1) / pixel_channels(layout) + 1; }

// `multiple` is a power of two.
constexpr Index round_up(Index value, Index multiple) { return (value + multiple - 1) & -multiple; }
constexpr Index whole_blocks(Index bytes) { return round_up(bytes, kBlockBytes); }

std::int8_t to_code(float value);
std::optional<FixedPoints> fit_fixed_points(const Normalization& normalization, Index channels, float factor);

// What the kernels find out about values while they convert them.
//
// Counting every kind of value would cost as much as converting it, and nearly all tensors have nothing to count. So
// for FP16 the vector kernels keep only the extremes, and the tensor is counted afterwards if those are out of bounds.
// For INT8, where some clipping is normal, they count just the vectors in which a value clips.
struct ValueStats {
  // Counts `count` values that lie `step` bytes apart, one at a time.
  void add(const Byte* from, Element element, Index step, Index count);
  void add(double value);
  bool has_extremes_in_bounds() const;

  Limits limits;
  double overflow = std::numeric_limits<double>::infinity();  // The least magnitude that counts as infinite.
  float inverse_scale = 0;                                    // Of INT8 packing.
  Tally tally{};
  bool is_complete = false;  // Whether the kernel kept the extremes or the tally at all.
  // For each lane, the greatest FP16 bits as signed and as unsigned: the positive and the negative extreme.
  std::array<std::int16_t, 16> positive{};
  std::array<std::uint16_t, 16> negative{};
};

struct Job {
  const Layout& layout;
  View array;
  Extent extent;
  Byte* buffer;
  float factor;  // Of INT8: one over the scale to pack, the scale to unpack.
  // For frames alone.
  const Normalization& normalization;
  const std::optional<FixedPoints>& fixed_point;
  int frame_channels;
  ValueStats* stats;  // Null if values are not checked.
};

// Adds all the array's values to the stats, one at a time.
void tally_array(const Job& job);

// One instruction set's kernels. Packing writes the values, and the padding that the format itself calls for. Other
// gaps are the caller's.
struct Kernels {
  const char* name;
  void (*pack)(const Job&);
  void (*unpack)(const Job&);
  void (*count)(const Byte* from, Element element, Index count, ValueStats& stats);
};

extern const Kernels kScalarKernels;
extern const Kernels kVectorKernels;

}  // namespace dla::pack
