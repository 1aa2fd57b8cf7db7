// What the two vector filters have in common.
#pragma once

#include "pack/simd.h"
#include "resize/plan.h"

namespace dla::resize {

using namespace pack;

constexpr Index kWordsPerHalf = kHalfBytes / 2;

// Resizes one stream. Its rows are lanes() values for each pixel, written as whole pairs of vectors of words, or as
// whole vectors of levels.
class Filter {
 public:
  virtual ~Filter() = default;
  virtual Index scratch_bytes() const { return 0; }
  virtual void resize(const Plane& plane, const Band& band) const = 0;
};

// Each half is that half of `a` and then of `b`.
inline Vec to_levels(Vec a, Vec b) { return flip_signs(round_to_int8<kWordBits>(a, b)); }

}  // namespace dla::resize
