// The twin of the vector kernels: one value at a time, in portable C++.
#include <algorithm>

#include "resize/plan.h"

namespace dla::resize {
namespace {

constexpr int kMiddle = 128;

int rounded(int value, int bits) { return (value + (1 << (bits - 1))) >> bits; }
int saturated(int word) { return std::clamp(word, -32768, 32767); }

template <class Value>
int weighted_sum(const Taps& taps, Index pixel, Value value) {
  int sum = 0;
  for (const TapPair* pair = taps.begin(pixel); pair < taps.end(pixel); ++pair) {
    sum += pair->weights[0] * value(pair->at[0]) + pair->weights[1] * value(pair->at[1]);
  }
  return sum;
}

int word_at(const Stream& stream, const Plane& plane, bool antialias, Index x, Index y, Index channel) {
  const auto level = [&](Index row, Index column) { return plane.row(row)[stream.offset(column, channel)] - kMiddle; };
  if (antialias) {
    const auto down = [&](Index column) {
      const int sum = weighted_sum(stream.y, y, [&](Index row) { return level(row, column); });
      return rounded(sum, kAntialiasBits - kWordBits);
    };
    return rounded(weighted_sum(stream.x, x, down), kAntialiasBits);
  }
  const auto across = [&](Index row) {
    return weighted_sum(stream.x, x, [&](Index column) { return level(row, column); });
  };
  const auto& [rows, weights] = *stream.y.begin(y);
  if (rows[0] == rows[1]) return across(rows[0]);
  return saturated(rounded(across(rows[0]) * weights[0], kDownBits) + rounded(across(rows[1]) * weights[1], kDownBits));
}

void write_pixel(const Plan& plan, const Planes& planes, Index x, Index y, Byte* to) {
  const auto word = [&](Index source, Index channel) {
    return word_at(plan.streams[source], planes[source], plan.spec.antialias, x, y, channel);
  };
  if (plan.spec.mixes.empty()) {
    for (Index c = 0; c < plan.channels(); ++c) to[c] = std::min(rounded(word(0, c), kWordBits) + kMiddle, 255);
    return;
  }
  int words[3] = {};
  for (std::size_t source = 0; source < plan.streams.size(); ++source) words[source] = word(source, 0);
  for (const Mix& mix : plan.spec.mixes) {
    int sum = mix.bias;
    for (int source = 0; source < 3; ++source) sum = saturated(sum + rounded(words[source] * mix.gains[source], 15));
    *to++ = std::clamp(sum >> kMixShift, 0, 255);
  }
}

}  // namespace

void resize_scalar(const Plan& plan, const Band& band) {
  for (Index row = 0; row < band.rows; ++row) {
    for (Index x = 0; x < plan.spec.x.count; ++x) {
      write_pixel(plan, band.planes, x, band.y + row, band.to + row * band.stride + x * plan.pixel_bytes());
    }
  }
}

}  // namespace dla::resize
