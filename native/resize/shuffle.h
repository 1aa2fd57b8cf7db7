// At whole ratios each of a row's blocks of 32 results finds its samples in the same places, so one shuffle serves all.
#pragma once

#include <algorithm>
#include <optional>

#include "resize/filter.h"

namespace dla::resize {

// Whether each pixel's taps lie the same distance beyond those of the last but one: two may share their chroma.
// The row must also hold a block, run forwards, and end on a whole pair of pixels.
inline bool has_whole_ratio(const Stream& stream) {
  if (!stream.x.is_even() || !stream.y.is_even() || stream.width % 2 || stream.width < kVecBytes) return false;
  if (stream.pixel_stride <= 0) return false;
  const TapPair* const taps = stream.x.begin(0);
  for (Index i = 2; i < stream.width; ++i) {
    for (int tap = 0; tap < 2; ++tap) {
      if (taps[i].at[tap] - taps[i - 2].at[tap] != taps[2].at[0] - taps[0].at[0]) return false;
    }
  }
  return true;
}

inline bool takes_lone_samples(const Stream& stream) { return stream.x.is_lone() && stream.y.is_lone(); }

// Bytes from the samples of one pixel to those of the next but one.
inline Index advance_of(const Stream& stream) {
  return (stream.x.begin(2)->at[0] - stream.x.begin(0)->at[0]) * stream.pixel_stride;
}

// Which sample a byte of a Shuffle takes. `value` counts the block's results.
struct Sample {
  static constexpr Index kZero = -1;  // As a value: no sample.

  Index value;
  int tap;
};

// Takes one vector of samples from a block. Each half comes from `Windows` windows that follow each other.
template <int Windows>
class Shuffle {
 public:
  // `sample_of(half, byte)` gives each byte's Sample. False if they lie too far apart, or the windows would leave the
  // row.
  template <class Samples>
  bool choose(const Stream& stream, Samples sample_of) {
    constexpr Index kReach = Windows * kHalfBytes;
    const Index last_block = (stream.width - kVecBytes / stream.lanes()) / 2 * advance_of(stream);
    Byte positions[2][kHalfBytes];
    for (int half = 0; half < 2; ++half) {
      std::optional<Index> offsets[kHalfBytes];
      Index& start = starts_[half] = stream.row_end - kReach - last_block;
      for (int i = 0; i < kHalfBytes; ++i) {
        const auto [value, tap] = sample_of(half, i);
        if (value == Sample::kZero || value % stream.lanes() >= stream.channels) continue;
        offsets[i] = stream.offset(stream.x.begin(value / stream.lanes())->at[tap], value % stream.lanes());
        start = std::min(start, *offsets[i]);
      }
      if (start < stream.row_begin) return false;
      for (int i = 0; i < kHalfBytes; ++i) {
        if (offsets[i] >= start + kReach) return false;
        positions[half][i] = offsets[i] ? *offsets[i] - start : 255;
      }
    }
    picker_.choose(positions[0], positions[1]);
    return true;
  }

  // The block's 32 results, each from one sample.
  bool choose_levels(const Stream& stream) {
    return choose(stream, [](int half, int i) { return Sample{kHalfBytes * half + i, 0}; });
  }

  // Of each half of the block, eight results from the `first` on, `step` apart, each as the high byte of a word.
  bool choose_words(const Stream& stream, int first, int step) {
    return choose(stream, [&](int half, int i) {
      return Sample{i % 2 ? kHalfBytes * half + first + i / 2 * step : Sample::kZero, 0};
    });
  }

  // Both taps of eight results from the `first` on, of each half of the block.
  bool choose_pairs(const Stream& stream, int first) {
    return choose(stream, [&](int half, int i) { return Sample{kHalfBytes * half + first + i / 2, i % 2}; });
  }

  [[gnu::always_inline]] Vec operator()(const Byte* block) const {
    Vec windows[Windows];
    for (int i = 0; i < Windows; ++i) {
      windows[i] = load(block + starts_[0] + i * kHalfBytes, block + starts_[1] + i * kHalfBytes);
    }
    return picker_(windows);
  }

  [[gnu::always_inline]] Vec sums(const Byte* upper, const Byte* lower) const {
    return sum_pairs((*this)(lower), sum_pairs((*this)(upper)));
  }

  [[gnu::always_inline]] Vec words(const Byte* block) const { return flip_word_signs((*this)(block)); }

  Index start() const { return starts_[0]; }

 private:
  Picker<Windows> picker_;
  Index starts_[2];
};

// Calls `resize(x)` with the first pixel of each block, which is even. The last block may overlap the one before it.
template <class Resize>
[[gnu::always_inline]] inline void for_each_block(Index width, Index pixels, Resize resize) {
  for (Index x = 0; x < width; x += pixels) resize(std::min(x, width - pixels));
}

}  // namespace dla::resize
