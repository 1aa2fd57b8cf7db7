// What a Resizer hands to the kernels of an instruction set.
#pragma once

#include "resize/resize.h"

namespace dla::resize {

// Weights sum to 2^bits. Two taps filter across and then down, and antialiasing down and then across.
constexpr int kAcrossBits = 8, kDownBits = 15, kAntialiasBits = 14;
constexpr int kWordBits = 8;  // Of a word, below its level.

constexpr Index kOnePixel = Index{1} << 32;  // In an Axis's units.

// Two samples and their weights. Where only one is needed, both are that one.
struct TapPair {
  std::int32_t at[2];
  std::int16_t weights[2];
};

// For each resized pixel of an axis, the samples that it is made from.
class Taps {
 public:
  static Taps two(const Axis& axis, int shift, int bits);
  static Taps antialiased(const Axis& axis, int shift);

  const TapPair* begin(Index pixel) const { return pairs_.data() + starts_[pixel]; }
  const TapPair* end(Index pixel) const { return begin(pixel + 1); }
  bool is_even() const;  // Whether the two weights of every pair are equal.
  bool is_lone() const;  // Whether every pair is one sample twice.

 private:
  std::vector<TapPair> pairs_;
  std::vector<Index> starts_{0};
};

// A source with its taps. Offsets are bytes from the start of a row.
struct Stream {
  Index lanes() const { return channels == 1 ? 1 : 4; }
  Index offset(Index sample, Index channel) const { return sample * pixel_stride + channel_offsets[channel]; }

  Taps x, y;
  Index width, height;  // Once resized.
  Index channels, pixel_stride;
  std::array<Index, 4> channel_offsets;
  Index row_begin, row_end;  // All that may be read.
};

struct Plan {
  Index channels() const { return spec.mixes.empty() ? streams[0].channels : Index(spec.mixes.size()); }
  Index pixel_bytes() const { return channels() == 1 ? 1 : 4; }

  Spec spec;
  std::vector<Stream> streams;
};

constexpr Index kBandRows = 16;
constexpr Index kOvershoot = 128;  // A kernel may fill up a row to a multiple of this many bytes, and a band's rows.

// Up to kBandRows resized rows from the `y`th on, to be written in order as levels, `stride` apart.
struct Band {
  const Planes& planes;
  Index y, rows;
  Byte* to;
  Index stride;
  Byte* scratch;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual Index scratch_bytes() const { return 0; }
  virtual void resize(const Band& band) const = 0;
};

void resize_scalar(const Plan& plan, const Band& band);
// The caller owns it. Null for planes whose rows are shorter than a vector, or are spread too far.
const Kernel* new_vector_kernel(const Plan& plan);

}  // namespace dla::resize
