// The antialiasing filter. Going down, a row's bytes are all treated alike, whatever they mean. The band is then
// transposed, so that going across is the same sum of weighted vectors, with one of the band's rows in each lane.
#pragma once

#include <algorithm>

#include "resize/filter.h"

namespace dla::resize {

template <bool Levels>
class Antialias : public Filter {
  static_assert(kBandRows == 2 * kWordsPerHalf);

 public:
  // The bytes from `begin` to `end` of each row hold all the samples, and at least a vector.
  Antialias(const Stream& stream, Index begin, Index end)
      : stream_(stream), begin_(begin), bytes_(end - begin), stride_(2 * round_up(bytes_, 128) + kCacheLineBytes) {}

  Index scratch_bytes() const override { return 2 * kBandRows * stride_; }

  void resize(const Plane& plane, const Band& band) const override {
    Byte* const columns = band.scratch + kBandRows * stride_;
    for (Index row = 0; row < band.rows; ++row) {
      down({plane.data + begin_, plane.row_stride}, band.y + row, band.scratch + row * stride_);
    }
    transpose(band.scratch, columns);
    for (Index value = 0; value < stream_.width * stream_.lanes(); value += kHalfBytes) {
      Vec first[kWordsPerHalf], second[kWordsPerHalf];
      across(columns, value, first), across(columns, value + kWordsPerHalf, second);
      store_rows(first, second, band, band.to + value * (Levels ? 1 : 2));
    }
  }

 private:
  [[gnu::noinline]] void down(const Plane plane, Index y, Byte* to) const {
    constexpr int kShift = kAntialiasBits - kWordBits;
    const TapPair *const first = stream_.y.begin(y), *const end = stream_.y.end(y);
    const Index last = bytes_ - kVecBytes;
    for (Index next = 0; next < last + kVecBytes; next += kVecBytes) {
      const Index x = std::min(next, last);
      Sums low((1 << (kShift - 1)) - (128 << kAntialiasBits)), high = low;
      for (const TapPair* pair = first; pair < end; ++pair) {
        Vec upper[2], lower[2];
        zip<1>(load(plane.row(pair->at[0]) + x), zeros(), upper[0], upper[1]);
        zip<1>(load(plane.row(pair->at[1]) + x), zeros(), lower[0], lower[1]);
        low.add(upper[0], lower[0], pair->weights), high.add(upper[1], lower[1], pair->weights);
      }
      const Vec a = low.words<kShift>(), b = high.words<kShift>();
      store(to + 2 * x, low_halves(a, b)), store(to + 2 * x + kVecBytes, high_halves(a, b));
    }
  }

  [[gnu::noinline]] void transpose(const Byte* rows, Byte* to) const {
    const Index stride = stride_;
    for (const Byte* const end = rows + 2 * bytes_; rows < end; rows += kHalfBytes) {
      Vec block[kWordsPerHalf];
      for (int i = 0; i < kWordsPerHalf; ++i) block[i] = load(rows + i * stride, rows + (i + kWordsPerHalf) * stride);
      riffle<2, 3>(block);
      for (const Vec& column : block) store(to, column), to += kVecBytes;
    }
  }

  // Eight values of each row. Vector i has row i in its low half, and row i + 8 in its high half.
  [[gnu::always_inline]] void across(const Byte* columns, Index first_value, Vec (&rows)[kWordsPerHalf]) const {
    if (stream_.channels == 1) {
      for (int i = 0; i < kWordsPerHalf; ++i) across<1>(columns, first_value + i, rows + i);
    } else {
      for (int i = 0; i < kWordsPerHalf; i += 4) {
        const Index pixel = (first_value + i) / 4;
        rows[i + 3] = zeros();
        stream_.channels == 3 ? across<3>(columns, pixel, rows + i) : across<4>(columns, pixel, rows + i);
      }
    }
    riffle<2, 3>(rows);
  }

  template <int Channels>
  [[gnu::always_inline]] void across(const Byte* columns, Index pixel, Vec* words) const {
    pixel = std::min(pixel, stream_.width - 1);
    const Sums half(1 << (kAntialiasBits - 1));
    Sums sums[4] = {half, half, half, half};
    for (const TapPair* pair = stream_.x.begin(pixel); pair < stream_.x.end(pixel); ++pair) {
      for (int c = 0; c < Channels; ++c) {
        const auto column = [&](int tap) {
          return load(columns + (stream_.offset(pair->at[tap], c) - begin_) * kVecBytes);
        };
        sums[c].add(column(0), column(1), pair->weights);
      }
    }
    for (int c = 0; c < Channels; ++c) words[c] = sums[c].words<kAntialiasBits>();
  }

  [[gnu::always_inline]] static void store_rows(const Vec* first, const Vec* second, const Band& band, Byte* to) {
    for (Index row = 0; row < kWordsPerHalf; ++row, to += band.stride) {
      Byte* const later = to + kWordsPerHalf * band.stride;
      if (Levels) {
        const Vec levels = to_levels(first[row], second[row]);
        store(to, low_half(levels)), store(later, high_half(levels));
      } else {
        store(to, low_halves(first[row], second[row])), store(later, high_halves(first[row], second[row]));
      }
    }
  }

  const Stream& stream_;
  Index begin_, bytes_, stride_;
};

template <bool Levels>
Filter* new_antialias(const Stream& stream) {
  constexpr Index kWidestPixel = 16;  // Beyond that, most of the work would be on bytes that are not samples.
  Index begin = stream.row_end, end = stream.row_begin, samples = 0;
  for (const TapPair* pair = stream.x.begin(0); pair < stream.x.end(stream.width - 1); ++pair) {
    for (Index c = 0; c < stream.channels; ++c) {
      for (const Index at : pair->at) {
        begin = std::min(begin, stream.offset(at, c)), end = std::max(end, stream.offset(at, c) + 1);
        samples = std::max(samples, at + 1);
      }
    }
  }
  end = std::min(std::max(end, begin + kVecBytes), stream.row_end), begin = std::min(begin, end - kVecBytes);
  if (begin < stream.row_begin || end - begin > kVecBytes + samples * kWidestPixel) return nullptr;
  return new Antialias<Levels>(stream, begin, end);
}

}  // namespace dla::resize
