// Resizes, converts and packs frames, a pixel to a thread, with the arithmetic and the units of native/resize.
// geometry.h, which resizing.py writes, states the pixel format and the tensor. The frame's size is an argument.
#include "values.cuh"

using Long = long long;

struct Axis {
  Long first, end, centre, step, offset, count;
};

// One channel of one plane. Strides are bytes.
struct Source {
  const unsigned char* data;
  Long image_stride, row_stride;
};

struct Frames {
  Axis x, y;
  Source sources[4];
};

constexpr Long kOnePixel = 1ll << 32;
constexpr int kAcrossBits = 8, kDownBits = 15, kAntialiasBits = 14, kWordBits = 8, kMixShift = 6, kMiddle = 128;

DEVICE int rounded(int value, int bits) { return (value + (1 << (bits - 1))) >> bits; }
DEVICE int clamped(int value, int low, int high) { return value < low ? low : value > high ? high : value; }
DEVICE int saturated(int word) { return clamped(word, -32768, 32767); }

// One frame's samples, less kMiddle.
struct Image {
  DEVICE Image(const Frames& frames, int n) {
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      data[s] = frames.sources[s].data + n * frames.sources[s].image_stride;
      row_strides[s] = frames.sources[s].row_stride;
    }
  }

  DEVICE int at(int s, int y, int x) const {
    return read_only(data[s] + (y >> y_shift(s)) * row_strides[s] + (x >> x_shift(s)) * pixel_stride(s)) - kMiddle;
  }

  const unsigned char* data[kSources];
  Long row_strides[kSources];
};

struct TwoTaps {
  DEVICE TwoTaps(const Axis& axis, int pixel, int bits) {
    const Long position = (axis.centre + pixel * axis.step - kOnePixel / 2 + (kOnePixel >> bits) / 2) >> (32 - bits);
    weight = position & ((1 << bits) - 1);
    first = clamped(position >> bits, axis.first, axis.end - 1);
    second = clamped((position >> bits) + (weight != 0), axis.first, axis.end - 1);
  }

  int first, second, weight;
};

DEVICE void filter_two_taps(const Image& image, const Frames& frames, int x, int y, int (&words)[kSources]) {
  const TwoTaps across(frames.x, x, kAcrossBits), down(frames.y, y, kDownBits);
#pragma unroll
  for (int s = 0; s < kSources; ++s) {
    const auto blend = [&](int row) {
      return image.at(s, row, across.first) * ((1 << kAcrossBits) - across.weight) +
             image.at(s, row, across.second) * across.weight;
    };
    const int upper = blend(down.first), lower = blend(down.second);
    const int both =
        rounded(upper * ((1 << kDownBits) - down.weight), kDownBits) + rounded(lower * down.weight, kDownBits);
    words[s] = down.first >> y_shift(s) == down.second >> y_shift(s) ? upper : saturated(both);
  }
}

// The antialiasing weights of one resized pixel, which next() gives for each pixel from `first` on.
struct Triangle {
  static constexpr Long kHalfPixel = 1 << 15;

  DEVICE Triangle(const Axis& axis, int pixel)
      : reach((axis.step > kOnePixel ? axis.step : kOnePixel) >> 16), centre((axis.centre + pixel * axis.step) >> 16) {
    first = clamped((centre - reach + kHalfPixel) >> 16, axis.first, axis.end);
    end = clamped((centre + reach + kHalfPixel) >> 16, axis.first, axis.end);
    Long total = 0;
    for (int at = first; at < end; ++at) total += height(at);
    factor = float(1 << kAntialiasBits) / float(total);
  }

  DEVICE Long height(int at) const {
    const Long distance = (Long{at} << 16) + kHalfPixel - centre;
    return reach - (distance < 0 ? -distance : distance);
  }

  DEVICE int next(int at) {
    sum += height(at);
    const int before = given;
    given = int(float(sum) * factor + 0.5f);
    return given - before;
  }

  Long reach, centre, sum = 0;
  int first, end, given = 0;
  float factor;
};

// Goes down several columns at once, so that they share the work on the weights.
DEVICE void filter_antialiased(const Image& image, const Frames& frames, int x, int y, int (&words)[kSources]) {
  constexpr int kColumns = 4;
  Triangle across(frames.x, x);
  const Triangle down(frames.y, y);
  int sums[kSources] = {};
  for (int left = across.first; left < across.end; left += kColumns) {
    int columns[kColumns][kSources] = {};
    Triangle rows = down;
    for (int row = down.first; row < down.end; ++row) {
      const int weight = rows.next(row);
#pragma unroll
      for (int i = 0; i < kColumns * kSources; ++i) {
        const int column = i / kSources, s = i % kSources;
        columns[column][s] += weight * image.at(s, row, clamped(left + column, 0, across.end - 1));
      }
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int weight = left + column < across.end ? across.next(left + column) : 0;
#pragma unroll
      for (int s = 0; s < kSources; ++s) sums[s] += weight * rounded(columns[column][s], kAntialiasBits - kWordBits);
    }
  }
#pragma unroll
  for (int s = 0; s < kSources; ++s) words[s] = rounded(sums[s], kAntialiasBits);
}

DEVICE int level_of(const int (&words)[kSources], int c) {
  if (!kMixed) return clamped(rounded(words[c < kSources ? c : 0], kWordBits) + kMiddle, 0, 255);
  int sum = mix(4 * c + 3);
#pragma unroll
  for (int s = 0; s < kSources; ++s) sum = saturated(sum + rounded(words[s] * mix(4 * c + s), 15));
  return clamped(sum >> kMixShift, 0, 255);
}

KERNEL(run, char*, char* __restrict__ buffer, float inverse_scale, Count* counts, unsigned* flag, const Frames frames) {
  const unsigned thread = blockIdx.x % kBlocksPerImage * kThreads + threadIdx.x;
  const int n = blockIdx.x / kBlocksPerImage, h = thread / kRowPixels, w = thread % kRowPixels;
  if (h >= kH) return;
  const int x = w - int(frames.x.offset), y = h - int(frames.y.offset);
  const bool is_picture = unsigned(x) < unsigned(frames.x.count) && unsigned(y) < unsigned(frames.y.count);
  int words[kSources] = {};
  if (is_picture) (kAntialias ? filter_antialiased : filter_two_taps)(Image(frames, n), frames, x, y, words);

  Stored stored[kPlanes][kLanes] = {};
  Tally tally;
#pragma unroll
  for (int c = 0; c < kC && w < kW; ++c) {
    const float value = (is_picture ? level_of(words, c) : padding(c)) * gain(c) + bias(c);
    encode(value, inverse_scale, stored[c / kLanes][c % kLanes]);
    tally.add(value, inverse_scale, stored[c / kLanes][c % kLanes]);
  }
  char* const pixel = buffer + n * kBatchStride + h * kRowStride + w * sizeof stored[0];
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane)
    transfer<true, kBufferAlignment>(pixel + plane * kPlaneStride, stored[plane]);
  tally.report(counts, flag);
}
