// How the vector kernels gather ValueStats: counts of unusual values, and the extremes of FP16 ones.
#pragma once

#include <algorithm>

#include "pack/simd.h"

namespace dla::pack {

template <Element From>
[[gnu::always_inline]] inline Floats load_floats(const Byte* from) {
  if constexpr (From == Element::kFloat16) return load_float16(from);
  if constexpr (From == Element::kFloat32) return as_floats(load(from));
  return load_float64(from);
}

// Counts `Count` contiguous values, a multiple of 8. Only if one is far or not finite are they taken one at a time.
template <Element From, Index Count, bool Int8>
[[gnu::always_inline]] inline void count_unusual(const Byte* from, ValueStats& stats) {
  const float largest = !Int8 && stats.overflow == kHalfOverflow ? kLargestHalf : std::numeric_limits<float>::max();
  const Floats low = splat(std::max(stats.limits.low, -largest)), high = splat(std::min(stats.limits.high, largest));
  Vec usual = keep_first(kVecBytes);
  Index unclipped = 0;
#pragma GCC unroll 8
  for (Index i = 0; i < Count; i += 8) {
    const Floats values = load_floats<From>(from + i * bytes_of(From));
    usual = masked(usual, within(values, low, high));
    if constexpr (Int8) {
      const Floats codes = multiply(values, splat(stats.inverse_scale));
      unclipped += count_set_lanes(within(codes, splat(kLowestUnclipped), splat(kHighestUnclipped)));
    }
  }
  if (__builtin_expect(count_set_lanes(usual) < 8, 0)) return stats.add(from, From, bytes_of(From), Count);
  if constexpr (Int8) stats.tally.clipped += Count - unclipped;
}

// The extremes of FP16 values, kept in registers for as long as it lives. Unless `Kept`, it is nothing.
template <bool Kept>
class Extremes {
 public:
  explicit Extremes(ValueStats* stats) : stats_(stats) {}
  Extremes(const Extremes&) = delete;

  [[gnu::always_inline]] ~Extremes() {
    if constexpr (Kept) {
      auto *positive = reinterpret_cast<Byte*>(&stats_->positive),
           *negative = reinterpret_cast<Byte*>(&stats_->negative);
      store(positive, max_signed_words(load(positive), positive_));
      store(negative, max_unsigned_words(load(negative), negative_));
    }
  }

  [[gnu::always_inline]] Vec add(Vec halves) { return keep(halves, halves), halves; }

  // Two at once halve the chain of steps that must wait for each other.
  [[gnu::always_inline]] void add(Vec a, Vec b) { keep(max_signed_words(a, b), max_unsigned_words(a, b)); }

 private:
  [[gnu::always_inline]] void keep(Vec positive, Vec negative) {
    if constexpr (Kept) {
      positive_ = max_signed_words(positive_, positive), negative_ = max_unsigned_words(negative_, negative);
    }
  }

  ValueStats* stats_;
  Vec positive_ = zeros(), negative_ = zeros();
};

}  // namespace dla::pack
