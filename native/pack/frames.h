// Walks a uint8 frame, a piece of a row at a time, and hands its pixels to a normalizer.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "pack/arrange.h"
#include "pack/normalizers.h"

namespace dla::pack {

// Whether the bytes of a pixel are neighbours.
inline bool has_whole_pixels(const Job& job) { return job.frame_channels == 1 || std::abs(job.array.strides[1]) == 1; }

// Whether pixels follow each other closely enough to be shuffled where they lie. Others are collected first.
inline bool is_compact(const Job& job) {
  return has_whole_pixels(job) && job.frame_channels <= job.array.strides[3] && job.array.strides[3] <= 4;
}

template <class Normalizer>
class FramePacker {
  static constexpr Index kStored = Normalizer::kStored, kCount = kVecBytes / kStored;
  static constexpr Index kMostPixels = 2048, kSpreadPixels = 128;

 public:
  explicit FramePacker(const Job& job)
      : job_(job),
        layout_(job.layout),
        planes_(pixel_channels(layout_) == 1 ? layout_.shape[1] : 1),
        backwards_(has_whole_pixels(job) && job.array.strides[1] < 0),
        is_uniform_(job.array.strides[3] == 0) {
    const bool planar = pixel_channels(layout_) == 1;
    recipe_ = {is_compact(job) ? job.array.strides[3] : 4, {}, planar ? 1 : 4, {}};
    for (int c = 0; c < layout_.shape[1]; ++c) {
      const int source = job.normalization.source_channel[c];
      recipe_.offsets[c] = backwards_ ? job.frame_channels - 1 - source : source;
    }
    for (int plane = 0; plane < planes_; ++plane) {
      for (int i = 0; i < 4; ++i) recipe_.channels[i] = planar ? plane : i < layout_.shape[1] ? i : Recipe::kPadding;
      normalizers_[plane] = Normalizer(job, recipe_);
    }
  }

  void pack() const {
    const auto& strides = job_.array.strides;
    const Byte* frame = static_cast<const Byte*>(job_.array.data) - (backwards_ ? job_.frame_channels - 1 : 0);
    const Index pixel_bytes = pixel_channels(layout_) * kStored;
    const Index piece = is_blocked(layout_) ? kSpreadPixels : kMostPixels;
    Index height = layout_.shape[2], width = layout_.shape[3];
    const Index gap = layout_.row_stride - width * pixel_bytes;
    if (gap == 0 && strides[2] == width * strides[3]) width *= std::exchange(height, 1);
    for (Index n = 0; n < layout_.shape[0]; ++n) {
      for (Index y = 0; y < height; ++y) {
        const Byte* from = frame + n * strides[0] + y * strides[2];
        Byte* to = job_.buffer + n * layout_.batch_stride + y * layout_.row_stride;
        for (Index x = 0; x < width; x += piece) {
          const Index count = std::min(piece, width - x);
          pack_piece(from + x * strides[3], count, to + x * pixel_bytes,
                     count * pixel_bytes + (x + count == width ? gap : 0));
        }
      }
    }
  }

 private:
  void pack_piece(const Byte* from, Index count, Byte* to, Index bytes) const {
    Byte collected[kNormalizerReach + 4 * (kMostPixels + kCount) + kNormalizerReach];
    // A normalizer reads a little around the pixels, which at the two ends of the frame it may do only in a copy.
    const Index span = (count + kCount) * recipe_.step + kNormalizerReach;
    if (!is_compact(job_) || from - job_.extent.begin < kNormalizerReach || job_.extent.end - from < span) {
      collect(from, is_uniform_ ? kCount : count, collected + kNormalizerReach);
      from = collected + kNormalizerReach;
    }
    if (is_blocked(layout_)) {
      Byte quads[4 * kSpreadPixels * kStored];
      normalize(normalizers_[0], from, count, quads);
      return spread<kStored>(quads, count, to, kBlockBytes, kBlockBytes);
    }
    for (Index plane = 0; plane < planes_; ++plane, to += layout_.plane_stride) {
      store_zeros(normalize(normalizers_[plane], from, count, to), to + bytes);
    }
  }

  // Copies pixels to where the recipe expects them.
  void collect(const Byte* from, Index count, Byte* to) const {
    const Index step = job_.array.strides[3], channels = job_.frame_channels;
    if (is_compact(job_)) {
      std::memcpy(to, from, (count - 1) * step + channels);
    } else if (!has_whole_pixels(job_)) {
      collect_planes(from, count, to);
    } else if (job_.extent.end - (from + std::max<Index>(0, (count - 1) * step)) >= 4) {
#pragma GCC unroll 4
      for (Index x = 0; x < count; ++x) std::memcpy(to + 4 * x, from + x * step, 4);
    } else {
      for (Index x = 0; x < count; ++x) std::memcpy(to + 4 * x, from + x * step, channels);
    }
  }

  void collect_planes(const Byte* from, Index count, Byte* to) const {
    Byte planes[4][kMostPixels];
    const Index step = job_.array.strides[3];
    for (Index c = 0; c < job_.frame_channels; ++c, from += job_.array.strides[1]) {
      if (step == 1) {
        std::memcpy(planes[c], from, count);
      } else {
        for (Index x = 0; x < count; ++x) planes[c][x] = from[x * step];
      }
    }
    write_quads<1>({nullptr, to, job_.frame_channels, count, 0}, {planes[0], kMostPixels, 0, 0});
  }

  // Writes whole vectors, with zeros after the last value, and returns their end.
  [[gnu::noinline]] Byte* normalize(const Normalizer& shared, const Byte* from, Index pixels, Byte* to) const {
    const Normalizer normalizer = shared;
    const Index advance = recipe_.values_per_pixel == 1 ? kCount * recipe_.step : kCount / 4 * recipe_.step;
    Index left = pixels * recipe_.values_per_pixel;
    Byte last[kVecBytes];
    if (is_uniform_) {
      normalizer(from, last);
      const Vec same = load(last, last + kHalfBytes);
#pragma GCC unroll 4
      for (; left >= kCount; left -= kCount, to += kVecBytes) store(to, same);
    }
#pragma GCC unroll 2
    for (; left >= kCount; left -= kCount, from += advance, to += kVecBytes) normalizer(from, to);
    if (left == 0) return to;
    normalizer(from, last);
    store(to, masked(load(last, last + kHalfBytes), keep_first(left * kStored)));
    return to + kVecBytes;
  }

  const Job& job_;
  const Layout& layout_;
  Index planes_;
  bool backwards_;   // The channels of a pixel, as in frame[..., ::-1].
  bool is_uniform_;  // All of a row's pixels are one, as in a letterbox's padding.
  Recipe recipe_;
  Normalizer normalizers_[4];
};

template <Form Needed>
void pack_in_fixed_point(const Job& job) {
  if (pixel_channels(job.layout) > 1 || (is_compact(job) && job.array.strides[3] == 1)) {
    return FramePacker<FixedPointNormalizer<16, Needed>>(job).pack();
  }
  FramePacker<FixedPointNormalizer<4, Needed>>(job).pack();
}

inline void pack_frames(const Job& job) {
  if (!job.layout.int8) return FramePacker<FloatNormalizer<false>>(job).pack();
  if (!job.fixed_point) return FramePacker<FloatNormalizer<true>>(job).pack();
  if (!job.fixed_point->is_proportional) return pack_in_fixed_point<Form::kWhole>(job);
  const auto& channels = job.fixed_point->channels;
  const bool stretches =
      std::any_of(channels.begin(), channels.end(), [](FixedPoint each) { return each.stretch > 1; });
  stretches ? pack_in_fixed_point<Form::kProportional>(job) : pack_in_fixed_point<Form::kGain>(job);
}

}  // namespace dla::pack
