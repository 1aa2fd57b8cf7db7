// The two-tap filter. A table says, for each vector of results, which 16-byte windows of a row hold its samples and
// how to shuffle them into pairs. So one loop serves every ratio, pixel format and stride.
#pragma once

#include <algorithm>

#include "resize/filter.h"

namespace dla::resize {

// The samples of half a vector of results, and the fewest windows that hold them all.
struct HalfRecipe {
  HalfRecipe(const Stream& stream, Index first_value, bool even) {
    std::int32_t offsets[kHalfBytes];
    for (Index lane = 0; lane < kWordsPerHalf; ++lane) {
      const Index value = first_value + lane, pixel = stream.channels == 1 ? value : value / 4;
      const TapPair& pair = *stream.x.begin(std::min(pixel, stream.width - 1));
      for (int tap = 0; tap < 2; ++tap) {
        const Index place = even ? 2 * lane + tap : pair_position(lane, tap);
        offsets[place] = stream.offset(pair.at[tap], std::min(value % 4, stream.channels - 1));
        weights[place] = pair.weights[tap];
      }
    }
    constexpr std::int32_t kPlaced = std::numeric_limits<std::int32_t>::max();
    for (std::int32_t least = *std::min_element(offsets, offsets + kHalfBytes); least != kPlaced; ++count) {
      const std::int32_t start = starts[count] = std::min<Index>(least, stream.row_end - kHalfBytes);
      least = kPlaced;
      for (int i = 0; i < kHalfBytes; ++i) {
        if (offsets[i] < start + kHalfBytes) {
          positions[i] = count * kHalfBytes + std::exchange(offsets[i], kPlaced) - start;
        }
        least = std::min(least, offsets[i]);
      }
    }
  }

  int count = 0;
  std::int32_t starts[kHalfBytes];
  Byte positions[kHalfBytes], weights[kHalfBytes];
};

// It is `Even` if the two weights of every pair are equal, as at whole ratios. Plain sums then give the same bits.
template <int Windows, bool Levels, bool Even>
class TwoTaps : public Filter {
  // One vector of results.
  struct Step {
    void choose(const HalfRecipe& low, const HalfRecipe& high) {
      picker.choose(low.positions, high.positions);
      weights = load(low.weights, high.weights);
      for (int i = 0; i < Windows; ++i) {
        starts[i][0] = low.starts[std::min(i, low.count - 1)], starts[i][1] = high.starts[std::min(i, high.count - 1)];
      }
    }

    [[gnu::always_inline]] Vec pairs(const Byte* row) const {
      Vec windows[Windows];
#pragma GCC unroll 16
      for (int i = 0; i < Windows; ++i) windows[i] = load(row + starts[i][0], row + starts[i][1]);
      return picker(windows);
    }

    Picker<Windows> picker;
    Vec weights;
    std::int32_t starts[Windows][2];
  };

 public:
  TwoTaps(const Stream& stream, const std::vector<HalfRecipe>& halves) : stream_(stream), steps_(halves.size() / 2) {
    // Narrowing two vectors to levels interleaves their halves, so they are dealt out to suit.
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const std::size_t low = Levels ? 2 * i - i % 2 : 2 * i;
      steps_[i].choose(halves[low], halves[low + (Levels ? 2 : 1)]);
    }
  }

  void resize(const Plane& plane, const Band& band) const override {
    for (Index row = 0; row < band.rows; ++row) {
      const Index y = band.y + row;
      Byte* const to = band.to + row * band.stride;
      const TapPair &taps = *stream_.y.begin(y), &next = *stream_.y.begin(std::min(y + 1, stream_.height - 1));
      if (row > 0 && std::memcmp(&taps, &taps - 1, sizeof taps) == 0) {  // As where two rows share their chroma.
        std::memcpy(to, to - band.stride, steps_.size() * (Levels ? kHalfBytes : kVecBytes));
        continue;
      }
      (taps.at[0] == taps.at[1] ? resize_row<1> : resize_row<2>)(steps_.data(), steps_.data() + steps_.size(), plane,
                                                                 taps, next, to);
    }
  }

 private:
  // The rows that are read lie far apart, so the processor cannot foresee the next ones.
  template <int Rows>
  [[gnu::noinline]] static void resize_row(const Step* step, const Step* end, const Plane plane, const TapPair& taps,
                                           const TapPair& next, Byte* to) {
    const Byte *const upper = plane.row(taps.at[0]), *const lower = plane.row(taps.at[1]);
    const Byte *const next_upper = plane.row(next.at[0]), *const next_lower = plane.row(next.at[1]);
    const Vec upper_weight = splat_words(taps.weights[0]), lower_weight = splat_words(taps.weights[1]);
    const auto filtered = [&](const Step& each) __attribute__((always_inline)) {
      prefetch<1>(next_upper + each.starts[0][0]);
      const Vec above = Even ? sum_pairs(each.pairs(upper)) : blend_pairs(each.pairs(upper), each.weights);
      if (Rows == 1) return above;
      prefetch<1>(next_lower + each.starts[0][0]);
      if (Even) return sum_pairs(each.pairs(lower), above);
      return scale_words(above, upper_weight, scale_words(blend_pairs(each.pairs(lower), each.weights), lower_weight));
    };
    const auto words = [&](Vec value) {
      return Even ? multiply_add_words(value, splat_words(1 << (kWordBits - Rows)), splat_words(-32768)) : value;
    };
    for (; step < end; step += 2, to += (Levels ? 1 : 2) * kVecBytes) {
      const Vec first = filtered(step[0]), second = filtered(step[1]);
      if (Levels) {
        store(to, Even ? round_to_uint8<Rows>(first, second) : to_levels(first, second));
      } else {
        store(to, words(first)), store(to + kVecBytes, words(second));
      }
    }
  }

  const Stream& stream_;
  std::vector<Step> steps_;
};

template <bool Levels, bool Even>
Filter* new_two_taps(const Stream& stream) {
  if (stream.row_end - stream.row_begin < kHalfBytes || stream.row_end - stream.row_begin >= 1 << 30) return nullptr;
  const Index values = round_up(stream.width * stream.lanes(), kVecBytes);
  std::vector<HalfRecipe> halves;
  halves.reserve(values / kWordsPerHalf);
  int windows = 0;
  for (Index value = 0; value < values; value += kWordsPerHalf) {
    windows = std::max(windows, halves.emplace_back(stream, value, Even).count);
  }
  if (windows == 1) return new TwoTaps<1, Levels, Even>(stream, halves);
  if (windows == 2) return new TwoTaps<2, Levels, Even>(stream, halves);
  if (windows == 3) return new TwoTaps<3, Levels, Even>(stream, halves);
  if (windows == 4) return new TwoTaps<4, Levels, Even>(stream, halves);
  if (windows <= 8) return new TwoTaps<8, Levels, Even>(stream, halves);
  return new TwoTaps<16, Levels, Even>(stream, halves);
}

}  // namespace dla::resize
