// Converts between an array's values and those that the DLA stores, a vector at a time.
#pragma once

#include "pack/value_stats.h"

namespace dla::pack {

// Makes a Vec of kCount stored values, of kStored bytes each, from as many of kSize bytes.
//
// A vector may take in values that are not the tensor's. So for a job with ValueStats, which is `Checked`, a reader
// passes what it stores through extremes(), and if has_clipped() it says which values were its own.
template <Element From, bool Int8, bool Checked>
class Encoder {
 public:
  static constexpr Index kSize = bytes_of(From), kStored = Int8 ? 1 : 2, kCount = kVecBytes / kStored;
  static constexpr bool kKeepsExtremes = Checked && !Int8;

  explicit Encoder(const Job& job) : factor_(splat(job.factor)), stats_(job.stats), extremes_(job.stats) {}

  // Half of the values from each address.
  [[gnu::always_inline]] Vec operator()(const Byte* low, const Byte* high) {
    if constexpr (Int8) {
      const Floats a = scaled(low), b = scaled(low + 8 * kSize), c = scaled(high), d = scaled(high + 8 * kSize);
      if (Vec codes; Checked && __builtin_expect(to_int8_unclipped(a, b, c, d, codes), 1)) return codes;
      has_clipped_ = Checked;
      return to_int8(a, b, c, d);
    }
    if constexpr (From == Element::kFloat16) return load(low, high);
    return join(to_float16(floats(low)), to_float16(floats(high)));
  }

  [[gnu::always_inline]] Vec operator()(const Byte* from) {
    return From == Element::kFloat16 && !Int8 ? load(from) : (*this)(from, from + kCount / 2 * kSize);
  }

  // For kCount contiguous values that are all the tensor's, or zero.
  [[gnu::always_inline]] Vec whole(const Byte* from) {
    const Vec stored = (*this)(from);
    if (has_clipped()) count<kCount>(from);
    return extremes().add(stored);
  }

  Extremes<kKeepsExtremes>& extremes() { return extremes_; }
  // Whether a value has clipped, or was NaN, since this was last asked.
  [[gnu::always_inline]] bool has_clipped() {
    return Checked && Int8 && __builtin_expect(std::exchange(has_clipped_, false), 0);
  }
  template <Index Count>
  [[gnu::always_inline]] void count(const Byte* from) {
    count_unusual<From, Count, true>(from, *stats_);
  }
  void count(const Byte* from, Index step, Index values) { stats_->add(from, From, step, values); }

 private:
  static Floats floats(const Byte* from) {
    return From == Element::kFloat64 && !Int8 ? load_float64_odd(from) : load_floats<From>(from);
  }

  Floats scaled(const Byte* from) const { return multiply(floats(from), factor_); }

  Floats factor_;
  ValueStats* stats_;
  Extremes<kKeepsExtremes> extremes_;
  bool has_clipped_ = false;
};

// Makes an array's values from stored ones. If `Checked`, it keeps their extremes for the job's ValueStats.
template <Element To, bool Int8, bool Checked>
class Decoder {
 public:
  static constexpr Index kSize = bytes_of(To), kStored = Int8 ? 1 : 2;

  explicit Decoder(const Job& job) : factor_(splat(job.factor)), extremes_(job.stats) {}

  // Count is 8, 16 or 32. Of 8, those after the first `own` may be padding.
  template <Index Count>
  [[gnu::always_inline]] void decode(const Byte* from, Byte* to, Index own = 8) {
    if constexpr (Checked && Count == 8) extremes_.add(masked(load(from, from), keep_first(own * kStored)));
    if constexpr (Checked && Count == 16) extremes_.add(load(from));
    if constexpr (Checked && Count == 32) extremes_.add(load(from), load(from + kVecBytes));
    if constexpr (To == Element::kFloat16 && !Int8) {
      if constexpr (Count == 8) std::memcpy(to, from, kHalfBytes);
      for (Index i = 0; i + 16 <= Count; i += 16) store(to + 2 * i, load(from + 2 * i));
    } else {
      for (Index i = 0; i < Count; i += 8) {
        const Floats values = Int8 ? multiply(load_int8(from + i), factor_) : load_float16(from + 2 * i);
        if constexpr (To == Element::kFloat16) store(to + i * kSize, to_float16(values));
        if constexpr (To == Element::kFloat32) store_float32(to + i * kSize, values);
        if constexpr (To == Element::kFloat64) store_float64(to + i * kSize, values);
      }
    }
  }

 private:
  Floats factor_;
  Extremes<Checked> extremes_;
};

}  // namespace dla::pack
