// simd.h on aarch64. Every instruction here is in Armv8.0.
#pragma once

#include <arm_neon.h>

#include "pack/job.h"

namespace dla::pack {

constexpr char kInstructionSet[] = "neon";

// Arm cores write whole cache lines without reading them, and a prefetch would bring the read back.
constexpr bool kPrefetchForStores = false;

using Half = uint8x16_t;

struct Vec {
  Half low, high;
};

struct Floats {
  float32x4_t low, high;
};

inline void store(Byte* to, Half half) { write(to, half); }
inline Vec join(Half low, Half high) { return {low, high}; }
inline Vec low_halves(Vec a, Vec b) { return {a.low, b.low}; }
inline Vec high_halves(Vec a, Vec b) { return {a.high, b.high}; }
inline Half low_half(Vec vec) { return vec.low; }
inline Half high_half(Vec vec) { return vec.high; }

inline Vec zeros() { return {vdupq_n_u8(0), vdupq_n_u8(0)}; }
inline Vec load(const Byte* low, const Byte* high) { return {vld1q_u8(low), vld1q_u8(high)}; }
inline Vec load(const Byte* from) { return load(from, from + 16); }
inline void store(Byte* to, Vec vec) { vst1q_u8(to, vec.low), vst1q_u8(to + 16, vec.high); }
inline Vec masked(Vec vec, Vec mask) { return {vec.low & mask.low, vec.high & mask.high}; }

// 4 or 8 bytes, and then zeros.
template <int Bytes>
Vec load_first(const Byte* from) {
  const std::uint64_t first = Bytes == 8 ? read<std::uint64_t>(from) : read<std::uint32_t>(from);
  return {vcombine_u8(vcreate_u8(first), vdup_n_u8(0)), vdupq_n_u8(0)};
}

template <int Bytes>
void zip(Half a, Half b, Half& first, Half& second) {
  if constexpr (Bytes == 1) {
    first = vzip1q_u8(a, b), second = vzip2q_u8(a, b);
  } else if constexpr (Bytes == 2) {
    first = Half(vzip1q_u16(uint16x8_t(a), uint16x8_t(b))), second = Half(vzip2q_u16(uint16x8_t(a), uint16x8_t(b)));
  } else if constexpr (Bytes == 4) {
    first = Half(vzip1q_u32(uint32x4_t(a), uint32x4_t(b))), second = Half(vzip2q_u32(uint32x4_t(a), uint32x4_t(b)));
  } else {
    first = Half(vzip1q_u64(uint64x2_t(a), uint64x2_t(b))), second = Half(vzip2q_u64(uint64x2_t(a), uint64x2_t(b)));
  }
}

template <int Bytes>
void zip(Vec a, Vec b, Vec& first, Vec& second) {
  zip<Bytes>(a.low, b.low, first.low, second.low);
  zip<Bytes>(a.high, b.high, first.high, second.high);
}

// Takes 4 bytes from each half in turn.
inline Vec zip_halves(Vec vec) {
  zip<4>(vec.low, vec.high, vec.low, vec.high);
  return vec;
}

// Picks 16 bytes, by position, out of the low halves of N vectors, and likewise out of their high halves.
// Position 255 gives zero.
template <int N>
class Picker {
 public:
  void choose(const Byte* low, const Byte* high) {
    for (int i = 0; i < N; ++i)
      positions_[i] = {vld1q_u8(low) - vdupq_n_u8(16 * i), vld1q_u8(high) - vdupq_n_u8(16 * i)};
  }

  // One register at a time: GCC 11 builds a table of several on the stack.
  Vec operator()(const Vec (&vectors)[N]) const {
    Vec picked{vqtbl1q_u8(vectors[0].low, positions_[0].low), vqtbl1q_u8(vectors[0].high, positions_[0].high)};
    for (int i = 1; i < N; ++i) {
      picked = {vqtbx1q_u8(picked.low, vectors[i].low, positions_[i].low),
                vqtbx1q_u8(picked.high, vectors[i].high, positions_[i].high)};
    }
    return picked;
  }

 private:
  Vec positions_[N];
};

inline Floats splat(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
inline Floats add(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
inline Floats multiply(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }

inline Floats as_floats(Vec bits) { return {float32x4_t(bits.low), float32x4_t(bits.high)}; }

// Of 32-bit lanes that hold 0 to 255.
inline Floats from_levels(Vec levels) {
  return {vcvtq_f32_u32(uint32x4_t(levels.low)), vcvtq_f32_u32(uint32x4_t(levels.high))};
}

inline Floats load_int8(const Byte* from) {
  const int16x8_t words = vmovl_s8(int8x8_t(vld1_u8(from)));
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(words))), vcvtq_f32_s32(vmovl_high_s16(words))};
}

inline Floats load_float16(const Byte* from) {
  const auto halves = read<float16x8_t>(from);
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline Floats load_float64(const Byte* from) {
  const auto pair = [&](int i) { return read<float64x2_t>(from + 16 * i); };
  return {vcvt_high_f32_f64(vcvt_f32_f64(pair(0)), pair(1)), vcvt_high_f32_f64(vcvt_f32_f64(pair(2)), pair(3))};
}

// Rounds to odd: the last bit kept is set if any below it was, so that rounding on to FP16 is as if done in one step.
inline Floats load_float64_odd(const Byte* from) {
  const auto pair = [&](int i) { return read<float64x2_t>(from + 16 * i); };
  return {vcvtx_high_f32_f64(vcvtx_f32_f64(pair(0)), pair(1)), vcvtx_high_f32_f64(vcvtx_f32_f64(pair(2)), pair(3))};
}

inline Half to_float16(Floats values) { return Half(vcvt_high_f16_f32(vcvt_f16_f32(values.low), values.high)); }
inline void store_float32(Byte* to, Floats values) { write(to, values.low), write(to + 16, values.high); }

inline void store_float64(Byte* to, Floats values) {
  write(to, vcvt_f64_f32(vget_low_f32(values.low))), write(to + 16, vcvt_high_f64_f32(values.low));
  write(to + 32, vcvt_f64_f32(vget_low_f32(values.high))), write(to + 48, vcvt_high_f64_f32(values.high));
}

inline int16x8_t to_int16(Floats x) {
  return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x.low)), vcvtnq_s32_f32(x.high));
}

// Rounds to nearest even and saturates, with NaN as 0.
[[gnu::always_inline]] inline Vec to_int8(Floats a, Floats b, Floats c, Floats d) {
  return {Half(vqmovn_high_s16(vqmovn_s16(to_int16(a)), to_int16(b))),
          Half(vqmovn_high_s16(vqmovn_s16(to_int16(c)), to_int16(d)))};
}

// The same, if no value is NaN or saturates. Returns whether that is so.
[[gnu::always_inline]] inline bool to_int8_unclipped(Floats a, Floats b, Floats c, Floats d, Vec& codes) {
  codes = to_int8(a, b, c, d);
  // The conversion hides NaN, but a maximum of floats passes it on.
  const auto highest = [](Floats x, Floats y) { return vmaxq_f32(vmaxq_f32(x.low, x.high), vmaxq_f32(y.low, y.high)); };
  const uint32x4_t low_enough = vcleq_f32(vmaxq_f32(highest(a, b), highest(c, d)), vdupq_n_f32(kHighestUnclipped));
  const int16x8_t lowest = vminq_s16(vminq_s16(to_int16(a), to_int16(b)), vminq_s16(to_int16(c), to_int16(d)));
  return vminvq_u32(low_enough & uint32x4_t(vcgeq_s16(lowest, vdupq_n_s16(-128)))) == ~0u;
}

// Sets all 32 bits of each lane that lies from `low` to `high`, which NaN does not.
inline Vec within(Floats values, Floats low, Floats high) {
  return {Half(vcgeq_f32(values.low, low.low) & vcleq_f32(values.low, high.low)),
          Half(vcgeq_f32(values.high, low.high) & vcleq_f32(values.high, high.high))};
}

inline int count_set_lanes(Vec lanes) { return -vaddvq_s32(int32x4_t(lanes.low) + int32x4_t(lanes.high)); }

inline Vec max_signed_words(Vec a, Vec b) {
  const auto half = [](Half x, Half y) { return Half(vmaxq_s16(int16x8_t(x), int16x8_t(y))); };
  return {half(a.low, b.low), half(a.high, b.high)};
}

inline Vec max_unsigned_words(Vec a, Vec b) {
  const auto half = [](Half x, Half y) { return Half(vmaxq_u16(uint16x8_t(x), uint16x8_t(y))); };
  return {half(a.low, b.low), half(a.high, b.high)};
}

// On signed 16-bit lanes: words * factor + term, wrapping.
inline Vec multiply_add_words(Vec words, Vec factor, Vec term) {
  const auto half = [](Half w, Half f, Half t) { return Half(vmlaq_u16(uint16x8_t(t), uint16x8_t(w), uint16x8_t(f))); };
  return {half(words.low, factor.low, term.low), half(words.high, factor.high, term.high)};
}

inline Vec multiply_words(Vec words, Vec factor) {
  return {Half(uint16x8_t(words.low) * uint16x8_t(factor.low)), Half(uint16x8_t(words.high) * uint16x8_t(factor.high))};
}

// words * gain / 2^15, rounded half up, + bias, saturating.
inline Vec scale_words(Vec words, Vec gain, Vec bias) {
  const auto half = [](Half w, Half g, Half b) {
    return Half(vqaddq_s16(vqrdmulhq_s16(int16x8_t(w), int16x8_t(g)), int16x8_t(b)));
  };
  return {half(words.low, gain.low, bias.low), half(words.high, gain.high, bias.high)};
}

inline Vec scale_words(Vec words, Vec gain) {
  const auto half = [](Half w, Half g) { return Half(vqrdmulhq_s16(int16x8_t(w), int16x8_t(g))); };
  return {half(words.low, gain.low), half(words.high, gain.high)};
}

inline Vec splat_words(std::int16_t word) { return {Half(vdupq_n_s16(word)), Half(vdupq_n_s16(word))}; }
inline Vec flip_signs(Vec bytes) { return {bytes.low ^ vdupq_n_u8(128), bytes.high ^ vdupq_n_u8(128)}; }

inline Vec flip_word_signs(Vec words) {
  const Half signs = Half(vdupq_n_u16(1 << 15));
  return {words.low ^ signs, words.high ^ signs};
}

// Where in a half blend_pairs() wants each of the two bytes that make a word.
constexpr Index pair_position(Index word, int tap) { return word + 8 * tap; }

// For each pair of unsigned bytes, their weighted sum less 2^15. The two weights add up to 256.
inline Vec blend_pairs(Vec pairs, Vec weights) {
  const auto half = [](Half p, Half w) {
    return Half(vmlal_high_u8(vmull_u8(vget_low_u8(p), vget_low_u8(w)), p, w) ^ vdupq_n_u16(1 << 15));
  };
  return {half(pairs.low, weights.low), half(pairs.high, weights.high)};
}

// Of neighbouring unsigned bytes, as words.
inline Vec sum_pairs(Vec bytes) { return {Half(vpaddlq_u8(bytes.low)), Half(vpaddlq_u8(bytes.high))}; }

inline Vec sum_pairs(Vec bytes, Vec words) {
  return {Half(vpadalq_u8(uint16x8_t(words.low), bytes.low)), Half(vpadalq_u8(uint16x8_t(words.high), bytes.high))};
}

// A 32-bit sum for each word of a vector.
class Sums {
 public:
  explicit Sums(std::int32_t start) : low_{vdupq_n_s32(start), vdupq_n_s32(start)}, high_(low_) {}

  void add(Vec a, Vec b, const std::int16_t (&weights)[2]) {
    const auto both = int16x4_t(vdup_n_s32(read<std::int32_t>(weights)));
    low_.add<0>(a.low, both), high_.add<0>(a.high, both), low_.add<1>(b.low, both), high_.add<1>(b.high, both);
  }

  template <int Shift>
  Vec words() const {
    return {low_.words<Shift>(), high_.words<Shift>()};
  }

 private:
  struct OfHalf {
    template <int Lane>
    void add(Half words, int16x4_t weights) {
      first = vmlal_lane_s16(first, vget_low_s16(int16x8_t(words)), weights, Lane);
      second = vmlal_high_lane_s16(second, int16x8_t(words), weights, Lane);
    }

    template <int Shift>
    Half words() const {
      return Half(vqshrn_high_n_s32(vqshrn_n_s32(first, Shift), second, Shift));
    }

    int32x4_t first, second;
  };

  OfHalf low_, high_;
};

// Each half is that half of `a` and then of `b`, shifted right and saturated.
template <int Shift>
Vec shift_to_int8(Vec a, Vec b) {
  const auto half = [](Half x, Half y) {
    if constexpr (Shift == 0) {
      return Half(vqmovn_high_s16(vqmovn_s16(int16x8_t(x)), int16x8_t(y)));
    } else {
      return Half(vqshrn_high_n_s16(vqshrn_n_s16(int16x8_t(x), Shift), int16x8_t(y), Shift));
    }
  };
  return {half(a.low, b.low), half(a.high, b.high)};
}

// The same, to 0 to 255.
template <int Shift>
Vec shift_to_uint8(Vec a, Vec b) {
  const auto half = [](Half x, Half y) {
    return vqshrun_high_n_s16(vqshrun_n_s16(int16x8_t(x), Shift), int16x8_t(y), Shift);
  };
  return {half(a.low, b.low), half(a.high, b.high)};
}

// As those two, but rounded half up.
template <int Shift>
Vec round_to_int8(Vec a, Vec b) {
  const auto half = [](Half x, Half y) {
    return Half(vqrshrn_high_n_s16(vqrshrn_n_s16(int16x8_t(x), Shift), int16x8_t(y), Shift));
  };
  return {half(a.low, b.low), half(a.high, b.high)};
}

template <int Shift>
Vec round_to_uint8(Vec a, Vec b) {
  const auto half = [](Half x, Half y) {
    return vqrshrun_high_n_s16(vqrshrun_n_s16(int16x8_t(x), Shift), int16x8_t(y), Shift);
  };
  return {half(a.low, b.low), half(a.high, b.high)};
}

}  // namespace dla::pack
