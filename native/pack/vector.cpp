// Picks the vector kernels that suit a job, and runs them over its tiles.
#include "pack/arrange.h"
#include "pack/frames.h"
#include "pack/readers.h"
#include "pack/values.h"
#include "pack/writers.h"

namespace dla::pack {
namespace {

using Arrange = void (*)(const Tile&, const Placement&);

template <int Size>
Arrange arranger(const Tiling& tiling, bool packing) {
  const Arrangement arrangement = tiling.arrangement();
  if (arrangement == Arrangement::kRegrouped) return packing ? write_regrouped<Size> : read_regrouped<Size>;
  if (arrangement == Arrangement::kTransposed) {
    if (tiling.scratch_stride() == kRowBytes && tiling.along().buffer_stride == kBlockBytes) {
      return packing ? write_transposed<Size, UsualPlacement> : read_transposed<Size, UsualPlacement>;
    }
    return packing ? write_transposed<Size, Placement> : read_transposed<Size, Placement>;
  }
  if (arrangement == Arrangement::kQuads) return packing ? write_quads<Size> : read_quads<Size, true>;
  return packing ? write_spread<Size> : read_quads<Size, false>;
}

// The step between scratch memory and the buffer.
class Staging {
 public:
  Staging(const Job& job, const Tiling& tiling, bool packing)
      : tiling_(tiling), arrange_((job.layout.int8 ? arranger<1> : arranger<2>)(tiling, packing)) {
    if (packing && tiling.has_few_rows()) {
      store_zeros(scratch_ + tiling.across().count * tiling.scratch_stride(), scratch_ + 4 * tiling.scratch_stride());
    }
  }

  Byte* scratch() { return scratch_; }

  void arrange(const Tile& tile) {
    const Axis& pixels = tiling_.arrangement() == Arrangement::kRegrouped ? tiling_.across() : tiling_.along();
    arrange_(tile, {scratch_, tiling_.scratch_stride(), pixels.buffer_stride, tiling_.block_stride()});
  }

  Tile to_convert(const Tile& tile) const {
    return tiling_.flat() ? Tile{tile.array, tile.buffer, 1, tile.rows * tile.columns, 0} : tile;
  }

 private:
  const Tiling& tiling_;
  Arrange arrange_;
  alignas(64) Byte scratch_[kScratchBytes + kVecBytes];  // The last row's last vector may stick out.
};

[[gnu::noinline]] void run(const Job& job, const Tiling& tiling, const Reader& reader) {
  if (tiling.arrangement() == Arrangement::kDirect) {
    return tiling.for_each_tile(job, [&](const Tile& tile) {
      const Index bytes = tile.columns * stored_bytes(job.layout) + tile.padding;
      reader.read(tile, {tile.buffer, tiling.across().buffer_stride, bytes});
    });
  }
  Staging staging(job, tiling, true);
  tiling.for_each_tile(job, [&](const Tile& tile) {
    reader.read(staging.to_convert(tile), {staging.scratch(), tiling.scratch_stride(), 0});
    staging.arrange(tile);
  });
}

[[gnu::noinline]] void run(const Job& job, const Tiling& tiling, const Writer& writer) {
  if (tiling.arrangement() == Arrangement::kDirect) {
    return tiling.for_each_tile(
        job, [&](const Tile& tile) { writer.write(tile.buffer, tiling.across().buffer_stride, tile); });
  }
  Staging staging(job, tiling, false);
  tiling.for_each_tile(job, [&](const Tile& tile) {
    staging.arrange(tile);
    writer.write(staging.scratch(), tiling.scratch_stride(), staging.to_convert(tile));
  });
}

template <class Kernel>
void run(const Job& job, const Tiling& tiling) {
  run(job, tiling, Kernel(job, tiling));
}

template <class Encoder>
void pack_with(const Job& job) {
  const Tiling tiling(job);
  const Index step = tiling.along().array_stride;
  if (step == Encoder::kSize) return run<DenseReader<Encoder>>(job, tiling);
  switch (std::abs(step)) {
    case 1 * Encoder::kSize:
      return run<PickingReader<Encoder, 1>>(job, tiling);
    case 2 * Encoder::kSize:
      return run<PickingReader<Encoder, 2>>(job, tiling);
    case 3 * Encoder::kSize:
      return run<PickingReader<Encoder, 3>>(job, tiling);
    case 4 * Encoder::kSize:
      return run<PickingReader<Encoder, 4>>(job, tiling);
    default:
      return run<StridedReader<Encoder>>(job, tiling);
  }
}

template <class Decoder>
void unpack_with(const Job& job) {
  const Tiling tiling(job);
  const Index step = tiling.along().array_stride, channels = tiling.across().count;
  if (step == Decoder::kSize) return run<DenseWriter<Decoder>>(job, tiling);
  if (!tiling.interleaved() || tiling.across().array_stride < 0 || step != channels * Decoder::kSize) {
    return run<StridedWriter<Decoder>>(job, tiling);
  }
  if (channels == 2) return run<InterleavingWriter<Decoder, 2>>(job, tiling);
  if (channels == 3) return run<InterleavingWriter<Decoder, 3>>(job, tiling);
  run<InterleavingWriter<Decoder, 4>>(job, tiling);
}

template <bool Int8, bool Checked>
void pack_as(const Job& job) {
  if (job.array.element == Element::kUint8) return pack_frames(job);
  if (Checked) job.stats->is_complete = true;
  if (job.array.element == Element::kFloat16) return pack_with<Encoder<Element::kFloat16, Int8, Checked>>(job);
  if (job.array.element == Element::kFloat32) return pack_with<Encoder<Element::kFloat32, Int8, Checked>>(job);
  pack_with<Encoder<Element::kFloat64, Int8, Checked>>(job);
}

template <bool Int8, bool Checked>
void unpack_as(const Job& job) {
  if (Checked) job.stats->is_complete = true;
  if (job.array.element == Element::kFloat16) return unpack_with<Decoder<Element::kFloat16, Int8, Checked>>(job);
  if (job.array.element == Element::kFloat32) return unpack_with<Decoder<Element::kFloat32, Int8, Checked>>(job);
  unpack_with<Decoder<Element::kFloat64, Int8, Checked>>(job);
}

void pack(const Job& job) {
  if (job.stats) return job.layout.int8 ? pack_as<true, true>(job) : pack_as<false, true>(job);
  job.layout.int8 ? pack_as<true, false>(job) : pack_as<false, false>(job);
}

void unpack(const Job& job) {
  if (job.layout.int8) return unpack_as<true, false>(job);
  job.stats ? unpack_as<false, true>(job) : unpack_as<false, false>(job);
}

template <Element From>
void count_as(const Byte* from, Index count, ValueStats& found) {
  constexpr Index kCount = 64;
  for (; count >= kCount; count -= kCount, from += kCount * bytes_of(From))
    count_unusual<From, kCount, false>(from, found);
  found.add(from, From, bytes_of(From), count);
}

void count_values(const Byte* from, Element element, Index count, ValueStats& found) {
  if (element == Element::kFloat16) return count_as<Element::kFloat16>(from, count, found);
  if (element == Element::kFloat32) return count_as<Element::kFloat32>(from, count, found);
  count_as<Element::kFloat64>(from, count, found);
}

}  // namespace

const Kernels kVectorKernels{kInstructionSet, pack, unpack, count_values};

}  // namespace dla::pack
