// Moves a tile's stored values between rows in scratch memory and their places in the buffer.
// `Size` is the bytes of a value.
#pragma once

#include "pack/simd.h"
#include "pack/tiling.h"

namespace dla::pack {

constexpr Index kAheadBytes = 4096;  // How far ahead a run of blocks is prefetched.

struct Placement {
  Byte* scratch;
  Index scratch_stride;
  Index pixel_stride;  // In the buffer: from one column to the next or, if regrouped, one row to the next.
  Index block_stride;
};

// The same with constant strides, which spares a transpose the registers for 32 addresses.
struct UsualPlacement : Placement {
  static constexpr Index scratch_stride = kRowBytes, pixel_stride = kBlockBytes;
};

// Reads 16 bytes from each of 32 / Size places, of which the first `wanted` matter, and hands over their columns.
template <int Size, class Place, class Take>
[[gnu::always_inline]] inline void transpose(Place place, Index wanted, Take take) {
  constexpr int kGroups = 4 / Size, kPerHalf = kHalfBytes / Size;
  Vec quads[kGroups][4];
#pragma GCC unroll 4
  for (int group = 0; group < kGroups; ++group) {
    if (4 * group < wanted) {
      for (int i = 0; i < 4; ++i) quads[group][i] = load(place(4 * group + i), place(4 * group + i + kPerHalf));
      riffle<Size, 2>(quads[group]);
    } else {
      for (Vec& quad : quads[group]) quad = zeros();
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    Vec columns[kGroups];
    for (int group = 0; group < kGroups; ++group) columns[group] = quads[group][i];
    riffle<4 * Size, kGroups / 2>(columns);
    for (int group = 0; group < kGroups; ++group) take(i * kGroups + group, columns[group]);
  }
}

// Transposes a line of pieces, each up to a block's worth of rows by half as many columns.
template <int Size, class Strides>
[[gnu::noinline]] void write_pieces(const Byte* from, Byte* to, Index rows, Index columns, Index pieces,
                                    Index from_step, Index to_step, Fixed<Placement> placement) {
  const Strides at{placement};
  const auto place = [&](int row) { return from + row * at.scratch_stride; };
  if (rows * Size == kVecBytes && columns * Size == kHalfBytes) {
    for (; pieces > 0; --pieces, from += from_step, to += to_step) {
      Byte* next = to;
      transpose<Size>(place, kVecBytes, [&](int, Vec pixel) { store(next, pixel), next += at.pixel_stride; });
    }
    return;
  }
  const Vec mask = keep_first(rows * Size);
  for (; pieces > 0; --pieces, from += from_step, to += to_step) {
    Byte* next = to;
    transpose<Size>(place, rows, [&](int i, Vec pixel) {
      if (i < columns) store(next, masked(pixel, mask)), next += at.pixel_stride;
    });
  }
}

// In the order of the buffer's addresses, as far as a transpose can.
template <int Size, class Strides>
void write_transposed(Fixed<Tile> tile, Fixed<Placement> at) {
  constexpr Index kColumns = kHalfBytes / Size, kRows = kVecBytes / Size;
  const auto write = [&](Index x, Index y, Index pieces, Index from_step, Index to_step) {
    write_pieces<Size, Strides>(
        at.scratch + y * at.scratch_stride + x * Size, tile.buffer + x * at.pixel_stride + y / kRows * at.block_stride,
        std::min(kRows, tile.rows - y), std::min(kColumns, tile.columns - x), pieces, from_step, to_step, at);
  };
  if (at.pixel_stride == kBlockBytes && tile.columns >= kColumns) {
    for (Index y = 0; y < tile.rows; y += kRows) {
      write(0, y, tile.columns / kColumns, kHalfBytes, kColumns * kBlockBytes);
      if (const Index rest = tile.columns % kColumns) write(tile.columns - rest, y, 1, 0, 0);
    }
    return;
  }
  const Index used = whole_blocks(tile.rows * Size), padded = tile.rows * Size + tile.padding;
  for (Index x = 0; x < tile.columns; x += kColumns) {
    if (tile.rows >= kRows) write(x, 0, tile.rows / kRows, kRows * at.scratch_stride, at.block_stride);
    if (const Index rest = tile.rows % kRows) write(x, tile.rows - rest, 1, 0, 0);
    for (Index i = x; used < padded && i < std::min(x + kColumns, tile.columns); ++i) {
      store_zeros(tile.buffer + i * at.pixel_stride + used, tile.buffer + i * at.pixel_stride + padded);
    }
  }
}

// Transposes up to a block's worth of columns, from column x, by half as many rows at a time.
template <int Size, class Strides, bool Ragged>
[[gnu::noinline]] void read_pieces(Fixed<Tile> tile, Fixed<Placement> placement, Index x) {
  constexpr Index kRows = kHalfBytes / Size;
  const Strides at{placement};
  const Index columns = Ragged ? tile.columns - x : kVecBytes / Size;
  const Byte* from = tile.buffer + x * at.pixel_stride;
  Byte* to = at.scratch + x * Size;
  const auto place = [&](Index i) { return from + std::min(i, columns - 1) * at.pixel_stride; };
  for (Index y = 0; y < tile.rows; y += kRows) {
    transpose<Size>(place, columns, [&](int, Vec row) { store(to, row), to += at.scratch_stride; });
    from += y & kRows ? at.block_stride - kHalfBytes : kHalfBytes;
  }
}

// The ragged columns go first: in a flat tile their vectors spill into the next row, which is written afterwards.
template <int Size, class Strides>
void read_transposed(Fixed<Tile> tile, Fixed<Placement> at) {
  constexpr Index kColumns = kVecBytes / Size;
  const Index whole = tile.columns / kColumns * kColumns;
  if (whole < tile.columns) read_pieces<Size, Placement, true>(tile, at, whole);
  for (Index x = 0; x < whole; x += kColumns) read_pieces<Size, Strides, false>(tile, at, x);
}

// Stores block(0), block(1) and so on, `stride` apart, each filled up with zeros to `bytes`.
template <class Block>
[[gnu::always_inline]] inline void store_blocks(Block block, Index count, Byte* to, Index stride, Index bytes) {
  if (bytes == kVecBytes) {
    Index i = 0;
    for (; i + 4 <= count; i += 4) {
      prefetch<4 * kVecBytes, true>(to + kAheadBytes);
      for (int j = 0; j < 4; ++j, to += stride) store(to, block(i + j));
    }
    for (; i < count; ++i, to += stride) store(to, block(i));
  } else {
    for (Index i = 0; i < count; ++i, to += stride) {
      prefetch<2 * kVecBytes, true>(to + kAheadBytes);
      store(to, block(i)), store(to + kVecBytes, zeros());
      if (__builtin_expect(bytes > 2 * kVecBytes, 0)) store_zeros(to + 2 * kVecBytes, to + bytes);
    }
  }
}

template <int Size>
void write_regrouped(Fixed<Tile> tile, Fixed<Placement> at) {
  const Index bytes = tile.columns * Size, stride = at.scratch_stride;
  Byte* to = tile.buffer;
  for (Index x = 0; x < bytes; x += kVecBytes, to += at.block_stride) {
    const Vec mask = keep_first(std::min(kVecBytes, bytes - x));
    const Byte* from = at.scratch + x;
    store_blocks([=](Index y) { return masked(load(from + y * stride), mask); }, tile.rows, to, at.pixel_stride,
                 x + kVecBytes < bytes ? kVecBytes : bytes + tile.padding - x);
  }
}

// From the last block to the first, since in a flat tile the last spills into the next row.
template <int Size>
void read_regrouped(Fixed<Tile> tile, Fixed<Placement> at) {
  const Index from_stride = at.pixel_stride, to_stride = at.scratch_stride;
  for (Index block = (tile.columns * Size - 1) / kVecBytes; block >= 0; --block) {
    const Byte* from = tile.buffer + block * at.block_stride;
    Byte* to = at.scratch + block * kVecBytes;
    for (Index left = tile.rows; left > 0; --left, from += from_stride, to += to_stride) store(to, load(from));
  }
}

// Makes pixels from a vector of each of four rows. Rows that the tile lacks become their padding.
template <int Size>
[[gnu::always_inline]] inline void make_quads(const Byte* from, Index stride, Vec (&pixels)[4]) {
  Vec quads[4];
  for (int y = 0; y < 4; ++y) quads[y] = load(from + y * stride);
  riffle<Size, 2>(quads);
  pixels[0] = low_halves(quads[0], quads[1]), pixels[1] = low_halves(quads[2], quads[3]);
  pixels[2] = high_halves(quads[0], quads[1]), pixels[3] = high_halves(quads[2], quads[3]);
}

template <int Size>
void write_quads(Fixed<Tile> tile, Fixed<Placement> at) {
  const Byte* from = at.scratch;
  Byte* to = tile.buffer;
  Byte* const end = to + whole_blocks(tile.columns * 4 * Size);
  Vec pixels[4] = {};
  for (; end - to >= 4 * kVecBytes; from += kVecBytes) {
    make_quads<Size>(from, at.scratch_stride, pixels);
    for (const Vec& pixel : pixels) store(to, pixel), to += kVecBytes;
  }
  if (to < end) make_quads<Size>(from, at.scratch_stride, pixels);
  for (int i = 0; i < 3; ++i) {
    if (to < end) store(to, pixels[i]), to += kVecBytes;
  }
  store_zeros(to, tile.buffer + tile.columns * 4 * Size + tile.padding);
}

// Writes each pixel of four values, filled up with zeros to `bytes`.
template <int Size>
[[gnu::always_inline]] inline void spread(const Byte* pixels, Index count, Byte* to, Index stride, Index bytes) {
  store_blocks([=](Index i) { return load_first<4 * Size>(pixels + i * 4 * Size); }, count, to, stride, bytes);
}

template <int Size>
void write_spread(Fixed<Tile> tile, Fixed<Placement> at) {
  constexpr Index kColumns = kVecBytes / Size;
  for (Index x = 0; x < tile.columns; x += kColumns) {
    Vec pixels[4];
    make_quads<Size>(at.scratch + x * Size, at.scratch_stride, pixels);
    spread<Size>(reinterpret_cast<const Byte*>(pixels), std::min(kColumns, tile.columns - x),
                 tile.buffer + x * at.pixel_stride, at.pixel_stride, tile.rows * Size + tile.padding);
  }
}

// Takes pixels of four values apart into rows. They touch in HWC4, and are spread out otherwise.
template <int Size, bool Touching>
void read_quads(Fixed<Tile> tile, Fixed<Placement> at) {
  constexpr Index kColumns = kVecBytes / Size, kPixelBytes = 4 * Size, kPerHalf = kHalfBytes / kPixelBytes;
  const auto split = [&](const Byte* from, Index stride, Index x, auto touching) {
    Vec quads[4];
    for (int i = 0; i < 4; ++i) {
      const Byte *low = from + i * kPerHalf * stride, *high = low + 4 * kPerHalf * stride;
      quads[i] = touching ? load(low, high) : gather<kPixelBytes>(low, high, stride);
    }
    riffle<Size, Size == 1 ? 4 : 3>(quads);
    for (int y = 0; y < 4; ++y) store(at.scratch + y * at.scratch_stride + x * Size, quads[y]);
  };
  const Index stride = Touching ? kPixelBytes : at.pixel_stride;
  Index x = 0;
  for (; x + kColumns <= tile.columns; x += kColumns) {
    // The gather's order hides the stream from the hardware's prefetcher.
    if (!Touching && stride == kBlockBytes) prefetch<kColumns * kBlockBytes>(tile.buffer + x * stride + kAheadBytes);
    split(tile.buffer + x * stride, stride, x, std::bool_constant<Touching>());
  }
  if (x == tile.columns) return;
  Byte last[4 * kVecBytes] = {};
  for (Index i = x; i < tile.columns; ++i)
    std::memcpy(last + (i - x) * kPixelBytes, tile.buffer + i * stride, kPixelBytes);
  split(last, kPixelBytes, x, std::true_type());
}

}  // namespace dla::pack
