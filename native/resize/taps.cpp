// The two filters' weights. dla_toolkit/runtime/cuda/kernels/resizing.cu works out the same ones.
#include <algorithm>
#include <cmath>

#include "resize/plan.h"

namespace dla::resize {
namespace {

TapPair pair_of(Index first, Index second, Index first_weight, Index second_weight) {
  return {{std::int32_t(first), std::int32_t(second)}, {std::int16_t(first_weight), std::int16_t(second_weight)}};
}

}  // namespace

// A lone sample has two halves of the weight, since all of it would take one more bit.
Taps Taps::two(const Axis& axis, int shift, int bits) {
  const Index whole = Index{1} << bits, unit = kOnePixel >> bits;
  const auto sample = [&](Index pixel) { return std::clamp(pixel, axis.first, axis.end - 1) >> shift; };
  Taps taps;
  taps.pairs_.resize(axis.count), taps.starts_.resize(axis.count + 1);
  for (Index i = 0; i < axis.count; ++i) {
    const Index position = (axis.centre + i * axis.step - kOnePixel / 2 + unit / 2) >> (32 - bits);
    const Index weight = position & (whole - 1), first = sample(position >> bits);
    const Index second = weight ? sample((position >> bits) + 1) : first;
    const Index share = first == second ? whole / 2 : weight;
    taps.pairs_[i] = pair_of(first, second, whole - share, share);
    taps.starts_[i + 1] = i + 1;
  }
  return taps;
}

// A triangle that reaches to the neighbours' centres. Its running sum is what is rounded, so no error builds up.
Taps Taps::antialiased(const Axis& axis, int shift) {
  constexpr Index kHalfPixel = 1 << 15;
  const Index reach = std::max(axis.step, kOnePixel) >> 16;
  Taps taps;
  for (Index i = 0; i < axis.count; ++i) {
    const Index centre = (axis.centre + i * axis.step) >> 16;
    const Index first = std::max(axis.first, (centre - reach + kHalfPixel) >> 16);
    const Index end = std::min(axis.end, (centre + reach + kHalfPixel) >> 16);
    const auto height = [&](Index pixel) { return reach - std::abs((pixel << 16) + kHalfPixel - centre); };
    Index total = 0, sum = 0, given = 0, count = 0;
    for (Index pixel = first; pixel < end; ++pixel) total += height(pixel);
    const float factor = float(1 << kAntialiasBits) / float(total);
    for (Index pixel = first; pixel < end; ++pixel) {
      sum += height(pixel);
      const Index sample = pixel >> shift, weight = Index(float(sum) * factor + 0.5f) - given;
      if (weight == 0 || (pixel + 1 < end && (pixel + 1) >> shift == sample)) continue;
      given += weight;
      if (count++ % 2 == 0) {
        taps.pairs_.push_back(pair_of(sample, sample, weight, 0));
      } else {
        taps.pairs_.back().at[1] = sample, taps.pairs_.back().weights[1] = weight;
      }
    }
    taps.starts_.push_back(taps.pairs_.size());
  }
  return taps;
}

bool Taps::is_even() const {
  return std::all_of(pairs_.begin(), pairs_.end(),
                     [](const TapPair& pair) { return pair.weights[0] == pair.weights[1]; });
}

bool Taps::is_lone() const {
  return std::all_of(pairs_.begin(), pairs_.end(), [](const TapPair& pair) { return pair.at[0] == pair.at[1]; });
}

}  // namespace dla::resize
