// Resizes, converts and packs frames, kRows pixels of a column to a thread, with the arithmetic and the units of
// native/resize. geometry.h, which resizing.py writes, states the pixel format and the tensor. The frame's size is an
// argument.
#include "values.cuh"

using Long = long long;

struct Axis {
  Long first, end, centre, step, offset, count;
};

// Strides are bytes.
struct Plane {
  const char* data;
  Long image_stride, row_stride;
};

struct Frames {
  Axis x, y;
  Plane planes[3];
};

constexpr Long kOnePixel = 1ll << 32;
constexpr int kAcrossBits = 8, kDownBits = 15, kAntialiasBits = 14, kWordBits = 8, kMixShift = 6, kMiddle = 128;

DEVICE int rounded(int value, int bits) { return (value + (1 << (bits - 1))) >> bits; }
DEVICE int clamped(int value, int low, int high) { return value < low ? low : value > high ? high : value; }
DEVICE int saturated(int word) { return clamped(word, -32768, 32767); }

// One frame's samples. Sources that share a plane share its addresses, and its loads where a pixel is an aligned word.
struct Image {
  DEVICE int at(int s, int y, int x) const {
    const Plane& in = frames.planes[plane(s)];
    const char* pixel =
        in.data + n * in.image_stride + (y >> y_shift(s)) * in.row_stride + (x >> x_shift(s)) * pixel_stride(s);
    if (word_bytes(s) == 4) return read_only<unsigned>(pixel) >> 8 * channel_offset(s) % 32 & 255;
    if (word_bytes(s) == 2) return read_only<unsigned short>(pixel) >> 8 * channel_offset(s) % 16 & 255;
    return read_only<unsigned char>(pixel + channel_offset(s));
  }

  const Frames& frames;
  int n;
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

DEVICE void filter_two_taps(const Image& image, int x, int y, int (&words)[kSources]) {
  const TwoTaps across(image.frames.x, x, kAcrossBits), down(image.frames.y, y, kDownBits);
#pragma unroll
  for (int s = 0; s < kSources; ++s) {
    const auto blend = [&](int row) {
      return image.at(s, row, across.first) * ((1 << kAcrossBits) - across.weight) +
             image.at(s, row, across.second) * across.weight - (kMiddle << kAcrossBits);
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
DEVICE void filter_antialiased(const Image& image, int x, int y, int (&words)[kSources]) {
  constexpr int kColumns = 4;
  Triangle across(image.frames.x, x);
  const Triangle down(image.frames.y, y);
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
      for (int s = 0; s < kSources; ++s)
        sums[s] += weight * rounded(columns[column][s] - (kMiddle << kAntialiasBits), kAntialiasBits - kWordBits);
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

template <class Level>
DEVICE void write_pixel(char* pixel, Level level, float inverse_scale, Tally& tally) {
  Stored stored[kPlanes][kLanes] = {};
#pragma unroll
  for (int c = 0; c < kC; ++c) {
    const float value = level(c) * gain(c) + bias(c);
    encode(value, inverse_scale, stored[c / kLanes][c % kLanes]);
    tally.add(value, inverse_scale, stored[c / kLanes][c % kLanes]);
  }
#pragma unroll
  for (int i = 0; i < kPlanes; ++i) transfer<true, kBufferAlignment>(pixel + i * kPlaneStride, stored[i]);
}

KERNEL(run, char*, char* __restrict__ buffer, float inverse_scale, Count* counts, unsigned* flag, const Frames frames) {
  const unsigned thread = blockIdx.x % kBlocksPerImage * kThreads + threadIdx.x;
  const int n = blockIdx.x / kBlocksPerImage, top = thread / kRowPixels * kRows, w = thread % kRowPixels;
  const int x = w - int(frames.x.offset), y = top - int(frames.y.offset), height = frames.y.count;
  const bool is_picture = x >= 0 && x < int(frames.x.count) && y + kRows > 0 && y < height;
  int words[kRows][kSources] = {};
  if (is_picture) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      (kAntialias ? filter_antialiased : filter_two_taps)({frames, n}, x, clamped(y + row, 0, height - 1), words[row]);
    }
  }
  Tally tally;
  Stored nothing[kLanes] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    char* const pixel = buffer + n * kBatchStride + (top + row) * kRowStride + w * sizeof nothing;
    if (top + row >= kH) break;
    if (kRowPixels > kW && w >= kW) {
      for (int i = 0; i < kPlanes; ++i) transfer<true, kBufferAlignment>(pixel + i * kPlaneStride, nothing);
    } else if (is_picture && y + row >= 0 && y + row < height) {
      write_pixel(pixel, [&](int c) { return level_of(words[row], c); }, inverse_scale, tally);
    } else {
      write_pixel(pixel, [](int c) { return padding(c); }, inverse_scale, tally);
    }
  }
  tally.report(counts, flag);
}
