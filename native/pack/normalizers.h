// Turns a frame's bytes into stored values. A shuffle takes each lane's byte from wherever it lies among a few pixels,
// and each lane has its own gain and bias, so one kernel makes both a planar row of a channel and a row of HWC4 pixels.
#pragma once

#include <iterator>

#include "pack/simd.h"

namespace dla::pack {

// The index-th window from `pixels` on. Each half has `advance` bytes of them, which meet in the middle.
inline Vec window(const Byte* pixels, Index advance, int index) {
  return load(pixels + (2 * index + 1) * advance - kHalfBytes);
}

// What a row of the result is made from.
struct Recipe {
  static constexpr int kPadding = -1;

  Index step;                    // From one pixel of the frame to the next: 1 to 4 bytes.
  std::array<Index, 4> offsets;  // Of each of the model's channels, within a pixel.
  Index values_per_pixel;        // 1 or 4.
  std::array<int, 4> channels;   // Of any four values in a row.

  Index bytes_for(Index values) const { return (values_per_pixel == 1 ? values : values / 4) * step; }

  // Widens to lanes of `lane_bytes` the values from `first` on, out of windows that hold `per_half` in each half.
  template <int Windows>
  Picker<Windows> picker(Index lane_bytes, Index per_half, Index first = 0) const {
    Byte positions[2][kHalfBytes];
    std::memset(positions, 255, sizeof positions);
    for (Index lane = 0; lane < kHalfBytes / lane_bytes; ++lane) {
      if (channels[lane % 4] == kPadding) continue;
      const Index value = first + lane;
      const Index position = value / per_half * kHalfBytes + bytes_for(value % per_half) + offsets[channels[lane % 4]];
      positions[0][lane * lane_bytes] = kHalfBytes - bytes_for(per_half) + position;
      positions[1][lane * lane_bytes] = position;
    }
    Picker<Windows> made;
    made.choose(positions[0], positions[1]);
    return made;
  }

  template <class Lane, class OfChannel>
  Vec per_lane(OfChannel of_channel) const {
    Lane lanes[kVecBytes / sizeof(Lane)];
    for (std::size_t i = 0; i < std::size(lanes); ++i) {
      lanes[i] = channels[i % 4] == kPadding ? 0 : of_channel(channels[i % 4]);
    }
    return load(reinterpret_cast<const Byte*>(lanes));
  }
};

// A normalizer stores 32 bytes at a call. It reads less than this far before and beyond the pixels that they take.
constexpr Index kNormalizerReach = 32;

template <bool Int8>
class FloatNormalizer {
 public:
  static constexpr Index kStored = Int8 ? 1 : 2;

  FloatNormalizer() = default;
  FloatNormalizer(const Job& job, const Recipe& recipe)
      : advance_(recipe.bytes_for(4)),
        picker_(recipe.picker<1>(4, 4)),
        gain_(as_floats(recipe.per_lane<float>([&](int c) { return job.normalization.gain[c]; }))),
        bias_(as_floats(recipe.per_lane<float>([&](int c) { return job.normalization.bias[c]; }))),
        factor_(splat(job.factor)) {}

  [[gnu::always_inline]] void operator()(const Byte* from, Byte* to) const {
    const auto real = [&](int i) {
      const Floats levels = from_levels(picker_({window(from, advance_, i)}));
      const Floats values = add(multiply(levels, gain_), bias_);
      return Int8 ? multiply(values, factor_) : values;
    };
    if constexpr (Int8) {
      store(to, to_int8(real(0), real(1), real(2), real(3)));
    } else {
      const Half low = to_float16(real(0)), high = to_float16(real(1));
      store(to, low), store(to + kHalfBytes, high);
    }
  }

 private:
  Index advance_;
  Picker<1> picker_;
  Floats gain_, bias_, factor_;
};

// How much of a FixedPoint a normalizer has to work out.
enum class Form { kGain, kProportional, kWhole };

// The same codes as FloatNormalizer<true>, with twice the lanes and no conversions.
// Half a window holds 16 values, or 4 if they are one channel of a colour frame.
template <int PerHalf, Form Needed>
class FixedPointNormalizer {
  static constexpr int kWindows = PerHalf == 16 ? 1 : 2;  // For each vector of 16-bit lanes.

 public:
  static constexpr Index kStored = 1;

  FixedPointNormalizer() = default;
  FixedPointNormalizer(const Job& job, const Recipe& recipe) : advance_(recipe.bytes_for(PerHalf)) {
    for (int i = 0; i < 2 / kWindows; ++i) pickers_[i] = recipe.picker<kWindows>(2, PerHalf, 8 * i);
    const auto per_lane = [&](std::int16_t FixedPoint::* term) {
      return recipe.per_lane<std::int16_t>([&](int c) { return job.fixed_point->channels[c].*term; });
    };
    stretch_ = per_lane(&FixedPoint::stretch), start_ = per_lane(&FixedPoint::start);
    gain_ = per_lane(&FixedPoint::gain), bias_ = per_lane(&FixedPoint::bias);
  }

  [[gnu::always_inline]] void operator()(const Byte* from, Byte* to) const {
    const auto words = [&](int i) {
      if (Needed == Form::kGain) return scale_words(levels(from, i), gain_);
      if (Needed == Form::kProportional) return scale_words(multiply_words(levels(from, i), stretch_), gain_);
      return scale_words(multiply_add_words(levels(from, i), stretch_, start_), gain_, bias_);
    };
    const Vec codes = shift_to_int8<Needed == Form::kWhole ? kFixedPointShift : 0>(words(0), words(1));
    store(to, kWindows == 1 ? codes : zip_halves(codes));
  }

 private:
  [[gnu::always_inline]] Vec levels(const Byte* from, int i) const {
    if constexpr (kWindows == 1) {
      return pickers_[i]({window(from, advance_, 0)});
    } else {
      return pickers_[0]({window(from, advance_, 2 * i), window(from, advance_, 2 * i + 1)});
    }
  }

  Index advance_;
  Picker<kWindows> pickers_[2 / kWindows];
  Vec stretch_, start_, gain_, bias_;
};

}  // namespace dla::pack
