// The two-tap filter. A table says, for each vector of results, which 16-byte windows of a row hold its samples and
// how to shuffle them into pairs. So one loop serves every ratio, pixel format and stride.
#pragma once

#include <algorithm>

#include "resize/filter.h"

namespace dla::resize {

// The samples of half a vector of results, and the fewest windows that hold them all.
struct HalfRecipe {
  HalfRecipe(const Stream& stream, Index first_value) {
    std::int32_t offsets[kHalfBytes];
    for (Index lane = 0; lane < kWordsPerHalf; ++lane) {
      const Index value = first_value + lane, pixel = stream.channels == 1 ? value : value / 4;
      const TapPair& pair = *stream.x.begin(std::min(pixel, stream.width - 1));
      for (int tap = 0; tap < 2; ++tap) {
        offsets[pair_position(lane, tap)] = stream.offset(pair.at[tap], std::min(value % 4, stream.channels - 1));
        weights[pair_position(lane, tap)] = pair.weights[tap];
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

template <int Windows, bool Levels>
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

    [[gnu::always_inline]] Vec across(const Byte* row) const {
      Vec windows[Windows];
#pragma GCC unroll 16
      for (int i = 0; i < Windows; ++i) windows[i] = load(row + starts[i][0], row + starts[i][1]);
      return blend_pairs(picker(windows), weights);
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
      const auto& [at, weights] = *stream_.y.begin(band.y + row);
      (at[0] == at[1] ? resize_row<1> : resize_row<2>)(steps_.data(), steps_.data() + steps_.size(), plane.row(at[0]),
                                                       plane.row(at[1]), weights, band.to + row * band.stride);
    }
  }

 private:
  template <int Rows>
  [[gnu::noinline]] static void resize_row(const Step* step, const Step* end, const Byte* upper, const Byte* lower,
                                           const std::int16_t* weights, Byte* to) {
    const Vec upper_weight = splat_words(weights[0]), lower_weight = splat_words(weights[1]);
    const auto words = [&](const Step& each) __attribute__((always_inline)) {
      if (Rows == 1) return each.across(upper);
      return scale_words(each.across(upper), upper_weight, scale_words(each.across(lower), lower_weight));
    };
    for (; step < end; step += 2, to += (Levels ? 1 : 2) * kVecBytes) {
      const Vec first = words(step[0]), second = words(step[1]);
      if (Levels) {
        store(to, to_levels(first, second));
      } else {
        store(to, first), store(to + kVecBytes, second);
      }
    }
  }

  const Stream& stream_;
  std::vector<Step> steps_;
};

template <bool Levels>
Filter* new_two_taps(const Stream& stream) {
  if (stream.row_end - stream.row_begin < kHalfBytes || stream.row_end - stream.row_begin >= 1 << 30) return nullptr;
  const Index values = round_up(stream.width * stream.lanes(), kVecBytes);
  std::vector<HalfRecipe> halves;
  halves.reserve(values / kWordsPerHalf);
  int windows = 0;
  for (Index value = 0; value < values; value += kWordsPerHalf) {
    windows = std::max(windows, halves.emplace_back(stream, value).count);
  }
  if (windows == 1) return new TwoTaps<1, Levels>(stream, halves);
  if (windows == 2) return new TwoTaps<2, Levels>(stream, halves);
  if (windows == 3) return new TwoTaps<3, Levels>(stream, halves);
  if (windows == 4) return new TwoTaps<4, Levels>(stream, halves);
  if (windows <= 8) return new TwoTaps<8, Levels>(stream, halves);
  return new TwoTaps<16, Levels>(stream, halves);
}

}  // namespace dla::resize
