// Looks for 16-bit arithmetic that gives exactly the INT8 codes that float arithmetic gives a frame's 256 levels.
#include <algorithm>
#include <cmath>
#include <limits>

#include "pack/job.h"

namespace dla::pack {
namespace {

using Codes = std::array<std::int8_t, 256>;
using Word = std::numeric_limits<std::int16_t>;

// But for its offset, FixedPoint computes floor(level * stretch * gain / kOne).
constexpr Index kProductOne = 1 << 15, kOne = kProductOne << kFixedPointShift;
// Leaves level * stretch some room in 16 bits, by which `start` tunes the offset.
constexpr Index kLargestStretch = 250;

std::optional<FixedPoint> with_slope(const Codes& codes, Index stretch, Index gain) {
  Index lowest = Word::min() * kProductOne, highest = Word::max() * kProductOne;
  for (Index level = 0; level < 256; ++level) {
    const Index floor = codes[level] * kOne - level * stretch * gain;
    if (codes[level] > -128) lowest = std::max(lowest, floor);
    if (codes[level] < 127) highest = std::min(highest, floor + kOne - 1);
  }
  for (Index start = Word::min(); lowest <= highest && start + 255 * stretch <= Word::max(); ++start) {
    const Index fine = start * gain + kProductOne / 2, bias = std::min<Index>((highest - fine) >> 15, Word::max());
    if (bias >= Word::min() && fine + bias * kProductOne >= lowest) {
      return FixedPoint{std::int16_t(stretch), std::int16_t(start), std::int16_t(gain), std::int16_t(bias)};
    }
  }
  return std::nullopt;
}

std::optional<FixedPoint> fit_any(const Codes& codes, double slope) {
  for (Index stretch = kLargestStretch; stretch > kLargestStretch / 2; --stretch) {
    const double scaled_gain = slope * kOne / stretch;
    if (!(std::fabs(scaled_gain) <= Word::max())) break;
    if (const auto found = with_slope(codes, stretch, std::lrint(scaled_gain))) return found;
  }
  return std::nullopt;
}

std::optional<FixedPoint> fit_proportional(const Codes& codes, double slope) {
  for (Index stretch = 1; stretch * 255 <= Word::max(); ++stretch) {
    if (!(std::fabs(slope * kProductOne / stretch) <= Word::max())) continue;
    const Index gain = std::lrint(slope * kProductOne / stretch);
    const auto code = [&](Index level) {
      return std::clamp<Index>((level * stretch * gain + kProductOne / 2) >> 15, -128, 127);
    };
    Index level = 0;
    while (level < 256 && code(level) == codes[level]) ++level;
    if (level == 256) return FixedPoint{std::int16_t(stretch), 0, std::int16_t(gain), 0};
  }
  return std::nullopt;
}

}  // namespace

std::optional<FixedPoints> fit_fixed_points(const Normalization& normalization, Index channels, float factor) {
  for (const bool is_proportional : {true, false}) {
    FixedPoints all{{}, is_proportional};
    for (Index c = 0; c < channels; ++c) {
      const float gain = normalization.gain[c], bias = normalization.bias[c];
      Codes codes;
      for (int level = 0; level < 256; ++level) codes[level] = to_code((level * gain + bias) * factor);
      const auto found = (is_proportional ? fit_proportional : fit_any)(codes, double{gain} * factor);
      if (!found) break;
      all.channels[c] = *found;
      if (c + 1 == channels) return all;
    }
  }
  return std::nullopt;
}

}  // namespace dla::pack
