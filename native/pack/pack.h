// Converts between arrays and DLA buffers: type, scale and layout in one pass.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace dla::pack {

enum class Format { kLinear, kChw16, kChw32, kHwc4 };
enum class Element { kFloat16, kFloat32, kFloat64, kUint8 };

// Where a tensor's values lie in its buffer, as dla_toolkit.loadable.layout.Layout states it. Strides are bytes.
struct Layout {
  Format format;
  bool int8;
  std::array<std::int64_t, 4> shape;  // N, C, H, W
  std::int64_t row_stride;
  std::int64_t plane_stride;  // One channel (linear), one channel group (CHW16, CHW32) or one image (HWC4).
  std::int64_t batch_stride;
  std::int64_t size;
};

// Turns a uint8 frame into real values: channel c is float(frame[source_channel[c]]) * gain[c] + bias[c].
struct Normalization {
  std::array<int, 4> source_channel{0, 1, 2, 3};
  std::array<float, 4> gain{1, 1, 1, 1};
  std::array<float, 4> bias{};
};

// An array seen in the layout's shape. Strides are bytes, in N, C, H, W order, and may be zero or negative.
struct View {
  void* data;
  Element element;
  std::array<std::int64_t, 4> strides;
};

// The bytes from an array's lowest value to the end of its highest.
struct Extent {
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }

  const std::uint8_t* begin;
  const std::uint8_t* end;
};

// Some rows of one image, as uint8 levels. Channel c of the tensor is made from their `source_channel[c]`.
struct LevelRows {
  View levels;
  std::array<int, 4> source_channel;
  std::int64_t first, count;
  std::optional<Extent> readable;  // If that is more than the rows themselves.
};

// One channel of a Normalization with its INT8 scale, in 16-bit integers. A frame's level has the code
// (round((level * stretch + start) * gain / 2^15) + bias) >> kFixedPointShift, saturated.
struct FixedPoint {
  std::int16_t stretch, start, gain, bias;
};
constexpr int kFixedPointShift = 4;

// Where black is code 0, a shorter form usually serves: round(level * stretch * gain / 2^15), saturated.
struct FixedPoints {
  std::array<FixedPoint, 4> channels;
  bool is_proportional;
};

struct Job;
struct ValueStats;

// The values beyond which others are far out of range. They hold zero and, for INT8, every code's value.
struct Limits {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

// How many of a tensor's values are unusual. `far` and `clipped` count only those that are finite.
struct Tally {
  std::int64_t nan = 0;
  std::int64_t minus_infinity = 0;
  std::int64_t infinite = 0;  // +inf, and finite values that overflow as they are packed to FP16.
  std::int64_t far = 0;
  std::int64_t clipped = 0;  // By INT8's range.
};

// The tally of `count` contiguous floats that are not being packed.
Tally tally(const void* data, Element element, std::int64_t count, const Limits& limits) noexcept;

// The converter for one tensor. It is immutable, so threads may share it. Converting allocates nothing and never
// throws.
class Packer {
 public:
  // Throws std::invalid_argument unless each stride holds all that lies beneath it, and layout.size holds the batch.
  Packer(const Layout& layout, double scale, const Normalization& normalization = {});

  const Layout& layout() const { return layout_; }
  // How many channels a uint8 frame must have, or 0 if the tensor has too many to be made from one.
  int frame_channels() const;
  Extent extent(const View& array) const;

  // Writes all layout().size bytes, padding as zero. The normalization applies to kUint8 alone.
  void pack(const View& array, std::uint8_t* buffer) const noexcept;
  // Fills an array of a float type, ignoring the buffer's padding.
  void unpack(const std::uint8_t* buffer, const View& array) const noexcept;

  // The same, with a tally of the array's values. Frames are counted only if some level would lie beyond the limits.
  Tally pack_and_tally(const View& array, std::uint8_t* buffer, const Limits& limits) const noexcept;
  Tally unpack_and_tally(const std::uint8_t* buffer, const View& array) const noexcept;

  // For frames that come in pieces: rows go into the image that starts at `image`, and are added to a new_stats() as
  // pack_and_tally would count them. zero_gaps() then completes the buffer.
  ValueStats new_stats(const Limits& limits) const noexcept;
  void pack_rows(const LevelRows& rows, std::uint8_t* image, ValueStats& stats) const noexcept;
  void zero_gaps(std::uint8_t* buffer) const noexcept;

 private:
  Job job(const View& array, const std::uint8_t* buffer, float factor, ValueStats* stats) const;

  Layout layout_;
  float scale_;
  float inverse_scale_;
  Normalization normalization_;
  std::optional<FixedPoints> fixed_point_;  // Only if it gives every level the right code.
};

// The instruction sets that this processor can run, from "scalar" to the fastest, which is the default.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
bool uses_vectors();

}  // namespace dla::pack
