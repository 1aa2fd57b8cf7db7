// Packs and unpacks one tensor. A DLA's shapes are fixed, so all geometry is constant: geometry.h, which
// geometry.py writes, states it. A thread converts one tile, of kPixels pixels by kChannels channels.
#include "values.cuh"

using Offset = long long;
using Element = ELEMENT;

template <class T>
DEVICE T real_value(T x, int) {
  return x;
}

DEVICE float real_value(unsigned char x, int channel) { return kFrame ? x * gain(channel) + bias(channel) : x; }

// Tiles. Neighbouring threads take neighbouring channels, then planes where the array has those close, then pixels.

template <class T>
using Tile = T[kPixels][kChannels];

struct Place {
  bool exists;
  Index n, plane, lane, h, w;

  DEVICE Place() {
    Index tile = Index{blockIdx.x} * kThreads + threadIdx.x;
    exists = kTiles % kThreads == 0 || tile < kTiles;
    lane = take(tile, kLanes / kChannels) * kChannels;
    plane = take(tile, kPlanesTogether);
    w = take(tile, kTilesPerRow) * kPixels;
    h = take(tile, kH);
    plane += take(tile, kPlanes / kPlanesTogether) * kPlanesTogether;
    n = tile;
  }

  static DEVICE Index take(Index& number, Index base) {
    const Index digit = number % base;
    number /= base;
    return digit;
  }

  DEVICE Index channel(int q) const { return plane * kLanes + lane + q; }
  DEVICE bool has_channel(int q) const { return kPlanes * kLanes == kC || channel(q) < kC; }
  DEVICE bool has_pixel(int p) const { return kTilesPerRow * kPixels == kW || w + p < kW; }

  DEVICE Offset in_array(int p, int q) const {
    const Offset c = kFrame ? source_channel(channel(0) + q) : Offset(channel(0)) + q;
    return array_offset(n * kStrideN + c * kStrideC + h * kStrideH + (Offset(w) + p) * kStrideW);
  }

  DEVICE Offset in_buffer(int p) const {
    return n * kBatchStride + plane * kPlaneStride + h * kRowStride +
           ((Offset(w) + p) * kLanes + lane) * Offset{sizeof(Stored)};
  }
};

// Touches only the values that the tensor has.
template <bool Write>
DEVICE void transfer_array(char* array, const Place& at, Tile<Element>& tile) {
  if (kRunsOfPixels && at.has_pixel(kPixels - 1)) {
#pragma unroll
    for (int q = 0; q < kChannels; ++q) {
      Element run[kPixels];
      for (int p = 0; p < kPixels; ++p) run[p] = tile[p][q];
      if (at.has_channel(q)) transfer<Write, kRunAlignment>(array + at.in_array(0, q), run);
      for (int p = 0; p < kPixels; ++p) tile[p][q] = run[p];
    }
    return;
  }
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    if (!at.has_pixel(p)) continue;
    if (kRunsOfChannels && at.has_channel(kChannels - 1)) {
      transfer<Write, kRunAlignment>(array + at.in_array(p, 0), tile[p]);
      continue;
    }
#pragma unroll
    for (int q = 0; q < kChannels; ++q) {
      if (at.has_channel(q)) transfer<Write, sizeof(Element)>(array + at.in_array(p, q), tile[p][q]);
    }
  }
}

// Touches padding too, as far as the row goes.
template <bool Write>
DEVICE void transfer_buffer(char* buffer, const Place& at, Tile<Stored>& tile) {
  constexpr bool kWholeTiles = kRowPixels % kPixels == 0;
  if (kWholeTiles && kChannels == kLanes) return transfer<Write, kBufferAlignment>(buffer + at.in_buffer(0), tile);
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    if (kWholeTiles || at.w + p < kRowPixels) transfer<Write, kBufferAlignment>(buffer + at.in_buffer(p), tile[p]);
  }
}

#if PACK

KERNEL(run, char* __restrict__ array, char* __restrict__ buffer, float inverse_scale, Count* counts, unsigned* flag) {
  const Place at;
  if (!at.exists) return;
  Tile<Element> values = {};
  transfer_array<false>(array, at, values);
  Tile<Stored> stored = {};
  Tally tally;
#pragma unroll
  for (int i = 0; i < kPixels * kChannels; ++i) {
    const int p = i / kChannels, q = i % kChannels;
    // Padding was read as zero, and stays zero unless a frame's bias is added.
    if (kFrame && !(at.has_pixel(p) && at.has_channel(q))) continue;
    const auto value = real_value(values[p][q], at.channel(q));
    encode(value, inverse_scale, stored[p][q]);
    tally.add(value, inverse_scale, stored[p][q]);
  }
  transfer_buffer<true>(buffer, at, stored);
  tally.report(counts, flag);
}

#elif !REALIGN

KERNEL(run, char* __restrict__ array, char* __restrict__ buffer, float scale, Count* counts, unsigned* flag) {
  const Place at;
  if (!at.exists || !at.has_channel(0)) return;
  Tile<Stored> stored = {};
  transfer_buffer<false>(buffer, at, stored);
  Tile<Element> values;
  Tally tally;
#pragma unroll
  for (int i = 0; i < kPixels * kChannels; ++i) {
    const int p = i / kChannels, q = i % kChannels;
    decode(stored[p][q], scale, values[p][q]);
    if (at.has_pixel(p) && at.has_channel(q)) tally.add_result(values[p][q]);
  }
  transfer_array<true>(array, at, values);
  tally.report(counts, flag);
}

#else

// Where channels start at odd addresses, a warp's 32 pixels would straddle memory's sectors, and writing part of a
// sector is slow. So for each channel the threads past a boundary write the pixel 32 places back instead of their
// own, and together the warp writes one aligned span. A tile is one whole pixel, and a row has one warp to spare.
KERNEL(run, char* __restrict__ array, char* __restrict__ buffer, float scale, Count* counts, unsigned* flag) {
  const Place at;
  if (!at.exists) return;
  const bool has_own = at.w < kW, has_earlier = at.w - kWarp < kW;
  Stored own[kLanes] = {}, earlier[kLanes] = {};
  if (has_own) transfer<false, kBufferAlignment>(buffer + at.in_buffer(0), own);
  if (has_earlier) transfer<false, kBufferAlignment>(buffer + at.in_buffer(-kWarp), earlier);
  Tally tally;
#pragma unroll
  for (int q = 0; q < kLanes; ++q) {
    Element* const target = reinterpret_cast<Element*>(array + at.in_array(0, q));
    const bool goes_back = bit_cast<unsigned long long>(target) / sizeof(Element) % kWarp < at.w % kWarp;
    Element value;
    decode(goes_back ? earlier[q] : own[q], scale, value);
    if (at.has_channel(q) && (goes_back ? has_earlier : has_own)) {
      target[goes_back ? -kWarp : 0] = value;
      tally.add_result(value);
    }
  }
  tally.report(counts, flag);
}

#endif
