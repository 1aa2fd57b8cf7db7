// The two-tap filter at whole ratios, 1 among them, where each result is one sample or the mean of four. These kernels
// need no tables, and mix YUV in registers.
#pragma once

#include "resize/colours.h"
#include "resize/shuffle.h"

namespace dla::resize {

// The two rows that a resized row is made from, and the way to the next one's.
struct SourceRows {
  SourceRows(const Stream& stream, const Plane& plane, Index y) : advance(advance_of(stream)) {
    const TapPair &taps = *stream.y.begin(y), &next = *stream.y.begin(std::min(y + 1, stream.height - 1));
    upper = plane.row(taps.at[0]), below = plane.row(taps.at[1]) - upper, ahead = plane.row(next.at[0]) - upper;
  }

  const Byte* block(Index x) const { return upper + (x >> 1) * advance; }

  // The rows lie far apart, so the processor cannot foresee the next ones.
  template <Index Bytes, bool Both>
  [[gnu::always_inline]] void prefetch_next(const Byte* from) const {
    prefetch<Bytes>(from + ahead);
    if (Both) prefetch<Bytes>(from + ahead + below);
  }

  const Byte* upper;
  Index advance, below, ahead;
};

// One source to levels.
template <int Windows, bool Lone>
class WholeRatio : public Kernel {
 public:
  explicit WholeRatio(const Plan& plan) : stream_(plan.streams[0]) {}

  bool choose() {
    if (Lone) return shuffles_[0].choose_levels(stream_);
    return shuffles_[0].choose_pairs(stream_, 0) && shuffles_[1].choose_pairs(stream_, kWordsPerHalf);
  }

  void resize(const Band& band) const override {
    const Index pixels = kVecBytes / stream_.lanes(), last = stream_.width - pixels, count = stream_.width / pixels;
    for (Index row = 0; row < band.rows; ++row) {
      const SourceRows rows(stream_, band.planes[0], band.y + row);
      Byte* const to = band.to + row * band.stride;
      resize_blocks(rows, rows.upper, pixels / 2 * rows.advance, count, to);
      if (count * pixels < stream_.width) resize_blocks(rows, rows.block(last), 0, 1, to + last * stream_.lanes());
    }
  }

 private:
  // From one block to the next, at the ratios that this many windows usually serve.
  static constexpr Index kMostAdvance = kCacheLineBytes * (Lone ? std::min(Windows, 2) : 2 * Windows - 1);

  // A block is so little work that for_each_block() would add a good share to it.
  [[gnu::noinline]] void resize_blocks(Fixed<SourceRows> rows, const Byte* upper, Index advance, Index count,
                                       Byte* __restrict to) const {
    const Shuffle<Windows> first = shuffles_[0], second = shuffles_[Lone ? 0 : 1];
    for (; count > 0; --count, upper += advance, to += kVecBytes) {
      const Byte* const lower = upper + rows.below;
      rows.prefetch_next<kMostAdvance, !Lone>(upper + first.start());
      store(to, Lone ? first(upper) : round_to_uint8<2>(first.sums(upper, lower), second.sums(upper, lower)));
    }
  }

  const Stream& stream_;
  Shuffle<Windows> shuffles_[2];
};

// YUV to three colours, where each pixel takes one sample of each chroma.
template <int Windows, bool LoneLuma>
class WholeRatioYuv : public Kernel {
 public:
  explicit WholeRatioYuv(const Plan& plan) : streams_(plan.streams.data()), colours_(plan.spec.mixes.data()) {}

  bool choose() {
    for (int source = 0; source < 3; ++source) {
      for (int i = 0; i < 2; ++i) {
        Shuffle<Windows>& shuffle = shuffles_[source][i];
        const bool fits = is_mean(source) ? shuffle.choose_pairs(streams_[source], i * kWordsPerHalf)
                                          : shuffle.choose_words(streams_[source], i * kWordsPerHalf, 1);
        if (!fits) return false;
      }
    }
    return true;
  }

  void resize(const Band& band) const override {
    for (Index row = 0; row < band.rows; ++row) resize_row(band.planes, band.y + row, band.to + row * band.stride);
  }

 private:
  static constexpr bool is_mean(int source) { return !LoneLuma && source == 0; }

  [[gnu::noinline]] void resize_row(const Planes& planes, Index y, Byte* __restrict to) const {
    const SourceRows rows[3] = {{streams_[0], planes[0], y}, {streams_[1], planes[1], y}, {streams_[2], planes[2], y}};
    const Vec lowest = splat_words(-32768), quarter = splat_words(1 << (kWordBits - 2));
    for_each_block(streams_->width, kVecBytes, [&](Index x) __attribute__((always_inline)) {
      Vec words[3][2];
#pragma GCC unroll 3
      for (int source = 0; source < 3; ++source) {
        const Byte *const upper = rows[source].block(x), *const lower = upper + rows[source].below;
        const Byte* const start = upper + shuffles_[source][0].start();
        is_mean(source) ? rows[source].prefetch_next<kCacheLineBytes * Windows, true>(start)
                        : rows[source].prefetch_next<kCacheLineBytes * Windows, false>(start);
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) {
          const Shuffle<Windows>& shuffle = shuffles_[source][i];
          words[source][i] =
              is_mean(source) ? multiply_add_words(shuffle.sums(upper, lower), quarter, lowest) : shuffle.words(upper);
        }
      }
      store_pixels(colours_(words), to + 4 * x);
    });
  }

  const Stream* streams_;
  Colours colours_;
  Shuffle<Windows> shuffles_[3][2];
};

// YUV to three colours at its own size. The even pixels go in one vector and the odd in another, so that the terms of
// chroma serve both, and serve two rows if those share them too.
template <int Windows, bool PlanarLuma>
class SameSizeYuv : public Kernel {
 public:
  explicit SameSizeYuv(const Plan& plan) : streams_(plan.streams.data()), colours_(plan.spec.mixes.data()) {
    Byte positions[kHalfBytes];
    for (int i = 0; i < kHalfBytes; ++i) positions[i] = i / 2 + i % 2 * kWordsPerHalf;
    alternate_.choose(positions, positions);
  }

  bool choose() {
    return luma_.choose_levels(streams_[0]) && chroma_[0].choose_words(streams_[1], 0, 2) &&
           chroma_[1].choose_words(streams_[2], 0, 2);
  }

  void resize(const Band& band) const override {
    for (Index row = 0; row < band.rows;) {
      const Index y = band.y + row;
      const auto is_shared = [&](int i) { return streams_[i].y.begin(y)->at[0] == streams_[i].y.begin(y + 1)->at[0]; };
      const bool both = row + 1 < band.rows && is_shared(1) && is_shared(2);
      Byte* const to = band.to + row * band.stride;
      both ? resize_rows<2>(band.planes, y, to, band.stride) : resize_rows<1>(band.planes, y, to, band.stride);
      row += both ? 2 : 1;
    }
  }

 private:
  template <int Rows>
  [[gnu::noinline]] void resize_rows(const Planes& planes, Index y, Byte* __restrict to, Index stride) const {
    const SourceRows rows[3] = {{streams_[0], planes[0], y}, {streams_[1], planes[1], y}, {streams_[2], planes[2], y}};
    const Vec high_bytes = splat_words(-256), to_high_bytes = splat_words(256);
    for_each_block(streams_->width, kVecBytes, [&](Index x) __attribute__((always_inline)) {
      const Vec first = chroma_[0].words(rows[1].block(x)), last = chroma_[1].words(rows[2].block(x));
#pragma GCC unroll 2
      for (int row = 0; row < Rows; ++row) {
        const Byte* const from = rows[0].block(x) + row * rows[0].ahead;
        const Vec luma = flip_signs(PlanarLuma ? load(from + luma_.start()) : luma_(from));
        const auto [a, b, c] =
            colours_({{multiply_words(luma, to_high_bytes), masked(luma, high_bytes)}, {first, first}, {last, last}});
        store_pixels({alternate_({a}), alternate_({b}), alternate_({c})}, to + row * stride + 4 * x);
      }
    });
  }

  const Stream* streams_;
  Colours colours_;
  Shuffle<Windows> luma_, chroma_[2];
  Picker<1> alternate_;
};

// The kernel with the fewest windows that serve, or null.
template <template <int, bool> class Of, bool Kind, int Most, int Windows = 1>
Kernel* new_narrowest(const Plan& plan) {
  auto kernel = std::make_unique<Of<Windows, Kind>>(plan);
  if (kernel->choose()) return kernel.release();
  if constexpr (Windows < Most) return new_narrowest<Of, Kind, Most, Windows + 1>(plan);
  return nullptr;
}

// Null for other jobs.
inline Kernel* new_whole_ratio_kernel(const Plan& plan) {
  const auto& streams = plan.streams;
  if (plan.spec.antialias || !std::all_of(streams.begin(), streams.end(), has_whole_ratio)) return nullptr;
  const bool is_lone = takes_lone_samples(streams[0]);
  if (plan.spec.mixes.empty()) {
    return is_lone ? new_narrowest<WholeRatio, true, 3>(plan) : new_narrowest<WholeRatio, false, 2>(plan);
  }
  if (plan.spec.mixes.size() != 3 || !takes_lone_samples(streams[1]) || !takes_lone_samples(streams[2])) return nullptr;
  if (!is_lone) return new_narrowest<WholeRatioYuv, false, 3>(plan);
  const auto to_second = [&](int i) {
    return (streams[i].x.begin(1)->at[0] - streams[i].x.begin(0)->at[0]) * streams[i].pixel_stride;
  };
  if (to_second(1) != 0 || to_second(2) != 0) return new_narrowest<WholeRatioYuv, true, 3>(plan);
  const bool is_planar = to_second(0) == 1 && advance_of(streams[0]) == 2;
  return is_planar ? new_narrowest<SameSizeYuv, true, 1>(plan) : new_narrowest<SameSizeYuv, false, 2, 2>(plan);
}

}  // namespace dla::resize
