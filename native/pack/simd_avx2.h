// simd.h on x86, with AVX2 and F16C.
#pragma once

#include <immintrin.h>

#include "pack/job.h"

namespace dla::pack {

constexpr char kInstructionSet[] = "avx2";

constexpr bool kPrefetchForStores = true;

using Half = __m128i;
using Vec = __m256i;
using Floats = __m256;

inline Half load_half(const Byte* from) { return _mm_loadu_si128(reinterpret_cast<const Half*>(from)); }
inline void store(Byte* to, Half half) { _mm_storeu_si128(reinterpret_cast<Half*>(to), half); }
inline Vec join(Half low, Half high) { return _mm256_set_m128i(high, low); }
inline Vec low_halves(Vec a, Vec b) { return _mm256_inserti128_si256(a, _mm256_castsi256_si128(b), 1); }
inline Vec high_halves(Vec a, Vec b) { return _mm256_permute2x128_si256(a, b, 0x31); }
inline Half low_half(Vec vec) { return _mm256_castsi256_si128(vec); }
inline Half high_half(Vec vec) { return _mm256_extracti128_si256(vec, 1); }

inline Vec zeros() { return _mm256_setzero_si256(); }
inline Vec load(const Byte* from) { return _mm256_loadu_si256(reinterpret_cast<const Vec*>(from)); }
inline Vec load(const Byte* low, const Byte* high) { return join(load_half(low), load_half(high)); }
inline void store(Byte* to, Vec vec) { _mm256_storeu_si256(reinterpret_cast<Vec*>(to), vec); }
inline Vec masked(Vec vec, Vec mask) { return vec & mask; }

// 4 or 8 bytes, and then zeros.
template <int Bytes>
Vec load_first(const Byte* from) {
  return _mm256_zextsi128_si256(Bytes == 8 ? _mm_loadu_si64(from) : _mm_cvtsi32_si128(read<int>(from)));
}

template <int Bytes>
void zip(Vec a, Vec b, Vec& first, Vec& second) {
  if constexpr (Bytes == 1) first = _mm256_unpacklo_epi8(a, b), second = _mm256_unpackhi_epi8(a, b);
  if constexpr (Bytes == 2) first = _mm256_unpacklo_epi16(a, b), second = _mm256_unpackhi_epi16(a, b);
  if constexpr (Bytes == 4) first = _mm256_unpacklo_epi32(a, b), second = _mm256_unpackhi_epi32(a, b);
  if constexpr (Bytes == 8) first = _mm256_unpacklo_epi64(a, b), second = _mm256_unpackhi_epi64(a, b);
}

// Takes 4 bytes from each half in turn.
inline Vec zip_halves(Vec vec) { return _mm256_permutevar8x32_epi32(vec, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)); }

// Picks 16 bytes, by position, out of the low halves of N vectors, and likewise out of their high halves.
// Position 255 gives zero.
template <int N>
class Picker {
 public:
  void choose(const Byte* low, const Byte* high) {
    for (int i = 0; i < N; ++i) {
      // Positions in other vectors get their top bit set, which selects zero.
      const Vec own = _mm256_sub_epi8(load(low, high), _mm256_set1_epi8(16 * i));
      controls_[i] = _mm256_adds_epu8(own, _mm256_set1_epi8(0x70));
    }
  }

  Vec operator()(const Vec (&vectors)[N]) const {
    Vec picked = zeros();
    for (int i = 0; i < N; ++i) picked |= _mm256_shuffle_epi8(vectors[i], controls_[i]);
    return picked;
  }

 private:
  Vec controls_[N];
};

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats add(Floats a, Floats b) { return a + b; }
inline Floats multiply(Floats a, Floats b) { return a * b; }

inline Floats as_floats(Vec bits) { return _mm256_castsi256_ps(bits); }
// Of 32-bit lanes that hold 0 to 255.
inline Floats from_levels(Vec levels) { return _mm256_cvtepi32_ps(levels); }
inline Floats load_int8(const Byte* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline Floats load_float16(const Byte* from) { return _mm256_cvtph_ps(load_half(from)); }

inline Floats narrow(Vec low, Vec high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_castsi256_pd(high)), _mm256_cvtpd_ps(_mm256_castsi256_pd(low)));
}

inline Floats load_float64(const Byte* from) { return narrow(load(from), load(from + 32)); }

// Rounds to odd: the last bit kept is set if any below it was, so that rounding on to FP16 is as if done in one step.
inline Floats load_float64_odd(const Byte* from) {
  const Vec dropped = _mm256_set1_epi64x((1 << 29) - 1);
  const auto cut = [&](Vec bits) { return (bits | ((bits & dropped) + dropped)) & ~dropped; };
  return narrow(cut(load(from)), cut(load(from + 32)));
}

inline Half to_float16(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
inline void store_float32(Byte* to, Floats values) { store(to, _mm256_castps_si256(values)); }

inline void store_float64(Byte* to, Floats values) {
  store(to, _mm256_castpd_si256(_mm256_cvtps_pd(_mm256_castps256_ps128(values))));
  store(to + 32, _mm256_castpd_si256(_mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))));
}

inline Vec to_int16(Floats x, Floats y) { return _mm256_packs_epi32(_mm256_cvtps_epi32(x), _mm256_cvtps_epi32(y)); }

// Rounds to nearest even and saturates, with NaN as 0.
[[gnu::always_inline]] inline Vec to_int8(Floats a, Floats b, Floats c, Floats d) {
  Vec first = to_int16(a, b), second = to_int16(c, d);
  // NaN and all that int32 cannot hold convert to the lowest integer. Looking for that is cheaper than preventing it.
  const Vec lowest = _mm256_cmpeq_epi16(_mm256_min_epi16(first, second), _mm256_set1_epi16(-32768));
  if (__builtin_expect(_mm256_movemask_epi8(lowest), 0)) {
    const auto tame = [](Floats x) {
      return _mm256_and_ps(_mm256_min_ps(x, splat(127)), _mm256_cmp_ps(x, x, _CMP_ORD_Q));
    };
    first = to_int16(tame(a), tame(b)), second = to_int16(tame(c), tame(d));
  }
  return zip_halves(_mm256_packs_epi16(first, second));
}

// The same, if no value is NaN or saturates. Returns whether that is so.
[[gnu::always_inline]] inline bool to_int8_unclipped(Floats a, Floats b, Floats c, Floats d, Vec& codes) {
  const Vec first = to_int16(a, b), second = to_int16(c, d), offset = _mm256_set1_epi16(128);
  codes = zip_halves(_mm256_packs_epi16(first, second));
  return _mm256_testz_si256(_mm256_add_epi16(first, offset) | _mm256_add_epi16(second, offset),
                            _mm256_set1_epi16(-256));
}

// Sets all 32 bits of each lane that lies from `low` to `high`, which NaN does not.
inline Vec within(Floats values, Floats low, Floats high) {
  return _mm256_castps_si256(
      _mm256_and_ps(_mm256_cmp_ps(values, low, _CMP_GE_OQ), _mm256_cmp_ps(values, high, _CMP_LE_OQ)));
}

inline int count_set_lanes(Vec lanes) { return __builtin_popcount(_mm256_movemask_ps(as_floats(lanes))); }

inline Vec max_signed_words(Vec a, Vec b) { return _mm256_max_epi16(a, b); }
inline Vec max_unsigned_words(Vec a, Vec b) { return _mm256_max_epu16(a, b); }

// On signed 16-bit lanes: words * factor + term, wrapping.
inline Vec multiply_add_words(Vec words, Vec factor, Vec term) {
  return _mm256_add_epi16(_mm256_mullo_epi16(words, factor), term);
}

inline Vec multiply_words(Vec words, Vec factor) { return _mm256_mullo_epi16(words, factor); }

// words * gain / 2^15, rounded half up, + bias, saturating.
inline Vec scale_words(Vec words, Vec gain, Vec bias) {
  return _mm256_adds_epi16(_mm256_mulhrs_epi16(words, gain), bias);
}

inline Vec scale_words(Vec words, Vec gain) { return _mm256_mulhrs_epi16(words, gain); }
inline Vec splat_words(std::int16_t word) { return _mm256_set1_epi16(word); }
inline Vec flip_signs(Vec bytes) { return bytes ^ _mm256_set1_epi8(-128); }
inline Vec flip_word_signs(Vec words) { return words ^ splat_words(-32768); }

// Where in a half blend_pairs() wants each of the two bytes that make a word.
constexpr Index pair_position(Index word, int tap) { return 2 * word + tap; }

// For each pair of unsigned bytes, their weighted sum less 2^15. The two weights add up to 256.
inline Vec blend_pairs(Vec pairs, Vec weights) { return _mm256_maddubs_epi16(weights, flip_signs(pairs)); }

// Of neighbouring unsigned bytes, as words.
inline Vec sum_pairs(Vec bytes) { return _mm256_maddubs_epi16(bytes, _mm256_set1_epi8(1)); }
inline Vec sum_pairs(Vec bytes, Vec words) { return _mm256_add_epi16(sum_pairs(bytes), words); }

// A 32-bit sum for each word of a vector.
class Sums {
 public:
  explicit Sums(std::int32_t start) : first_(_mm256_set1_epi32(start)), second_(first_) {}

  void add(Vec a, Vec b, const std::int16_t (&weights)[2]) {
    const Vec both = _mm256_set1_epi32(read<std::int32_t>(weights));
    first_ = _mm256_add_epi32(first_, _mm256_madd_epi16(_mm256_unpacklo_epi16(a, b), both));
    second_ = _mm256_add_epi32(second_, _mm256_madd_epi16(_mm256_unpackhi_epi16(a, b), both));
  }

  template <int Shift>
  Vec words() const {
    return _mm256_packs_epi32(_mm256_srai_epi32(first_, Shift), _mm256_srai_epi32(second_, Shift));
  }

 private:
  Vec first_, second_;
};

// Each half is that half of `a` and then of `b`, shifted right and saturated.
template <int Shift>
Vec shift_to_int8(Vec a, Vec b) {
  if (Shift == 0) return _mm256_packs_epi16(a, b);
  return _mm256_packs_epi16(_mm256_srai_epi16(a, Shift), _mm256_srai_epi16(b, Shift));
}

// The same, to 0 to 255.
template <int Shift>
Vec shift_to_uint8(Vec a, Vec b) {
  return _mm256_packus_epi16(_mm256_srai_epi16(a, Shift), _mm256_srai_epi16(b, Shift));
}

// As those two, but rounded half up.
template <int Shift>
Vec round_to_int8(Vec a, Vec b) {
  const Vec factor = splat_words(1 << (15 - Shift));
  return _mm256_packs_epi16(scale_words(a, factor), scale_words(b, factor));
}

template <int Shift>
Vec round_to_uint8(Vec a, Vec b) {
  const Vec factor = splat_words(1 << (15 - Shift));
  return _mm256_packus_epi16(scale_words(a, factor), scale_words(b, factor));
}

}  // namespace dla::pack
