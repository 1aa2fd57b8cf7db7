#include "resize/resize.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "resize/plan.h"

namespace dla::resize {
namespace {

constexpr Index kMostPixels = 1 << 16;

bool is_sound(const Axis& axis, Index samples, int shift) {
  const auto in_order = [](std::initializer_list<Index> values) {
    return std::is_sorted(values.begin(), values.end());
  };
  return in_order({0, axis.first, axis.end, kMostPixels}) && axis.first < axis.end && in_order({0, shift, 1}) &&
         (axis.end - 1) >> shift < samples && in_order({1, axis.count, axis.size, kMostPixels}) &&
         in_order({0, axis.offset, axis.size - axis.count}) &&
         in_order({0, axis.step, 2 * kMostPixels * kOnePixel / axis.count}) &&
         in_order({axis.first * kOnePixel, axis.centre, axis.end * kOnePixel - (axis.count - 1) * axis.step});
}

bool is_sound(const Spec& spec) {
  const std::size_t sources = spec.sources.size(), mixes = spec.mixes.size();
  const auto is_readable = [&](const Source& source) {
    const auto& channels = source.channels;
    return is_sound(spec.x, source.shape[1], source.x_shift) && is_sound(spec.y, source.shape[0], source.y_shift) &&
           (channels.size() == 1 || (mixes == 0 && (channels.size() == 3 || channels.size() == 4))) &&
           std::all_of(channels.begin(), channels.end(), [&](Index c) { return c >= 0 && c < source.shape[2]; });
  };
  return (sources == 1 ? mixes <= 1 : sources == 3 && (mixes == 1 || mixes == 3)) &&
         std::all_of(spec.sources.begin(), spec.sources.end(), is_readable);
}

Stream stream_of(const Source& source, const Spec& spec) {
  const auto taps = [&](const Axis& axis, int shift, int bits) {
    return spec.antialias ? Taps::antialiased(axis, shift) : Taps::two(axis, shift, bits);
  };
  std::array<Index, 4> offsets{};
  for (std::size_t c = 0; c < source.channels.size(); ++c) offsets[c] = source.channels[c] * source.channel_stride;
  Index begin = 0, end = 1;
  for (const Index reach :
       {(source.shape[1] - 1) * source.pixel_stride, (source.shape[2] - 1) * source.channel_stride}) {
    (reach < 0 ? begin : end) += reach;
  }
  return {taps(spec.x, source.x_shift, kAcrossBits),
          taps(spec.y, source.y_shift, kDownBits),
          spec.x.count,
          spec.y.count,
          Index(source.channels.size()),
          source.pixel_stride,
          offsets,
          begin,
          end};
}

// Whether whole rows of the input are in the frame as they are.
bool needs_no_resizing(const Spec& spec) {
  const auto is_kept = [](const Axis& axis) {
    return axis.step == kOnePixel && axis.centre % kOnePixel == kOnePixel / 2;
  };
  const Source& source = spec.sources[0];
  return spec.mixes.empty() && is_kept(spec.x) && is_kept(spec.y) && spec.x.count == spec.x.size &&
         source.x_shift + source.y_shift == 0 && source.shape[2] <= 4;
}

// Memory that the thread keeps for its next frame, aligned to a cache line.
Byte* scratch_of(Index bytes) {
  thread_local std::vector<Byte> kept;
  if (Index(kept.size()) < bytes + pack::kCacheLineBytes) kept.assign(bytes + pack::kCacheLineBytes, 0);
  return kept.data() + -reinterpret_cast<std::uintptr_t>(kept.data()) % pack::kCacheLineBytes;
}

Index whole_lines(Index bytes) { return pack::round_up(bytes, pack::kCacheLineBytes); }

template <class Item>
void look_up_rows(const pack::LevelRows& rows, const Byte* tables, const Target& target, Byte* image) {
  const Index from_step = rows.levels.strides[3], to_step = target.strides[3], width = target.shape[3];
  for (Index y = 0; y < rows.count; ++y) {
    for (Index c = 0; c < target.shape[1]; ++c) {
      const Byte* from = static_cast<const Byte*>(rows.levels.data) + y * rows.levels.strides[2] +
                         rows.source_channel[c] * rows.levels.strides[1];
      const Byte* table = tables + c * 256 * sizeof(Item);
      Byte* to = image + c * target.strides[1] + (rows.first + y) * target.strides[2];
#pragma GCC unroll 4
      for (Index x = 0; x < width; ++x) {
        pack::write(to + x * to_step, pack::read<Item>(table + from[x * from_step] * sizeof(Item)));
      }
    }
  }
}

}  // namespace

Resizer::Resizer(Spec spec) {
  if (!is_sound(spec)) throw std::invalid_argument("The frame's planes do not hold the region that is to be resized.");
  std::vector<Stream> streams;
  for (const Source& source : spec.sources) streams.push_back(stream_of(source, spec));
  plan_.reset(new Plan{std::move(spec), std::move(streams)});
#if defined(__aarch64__) || defined(__x86_64__)
  if (pack::instruction_sets().size() > 1) vector_.reset(new_vector_kernel(*plan_));
#endif
}

Resizer::~Resizer() = default;

const Spec& Resizer::spec() const { return plan_->spec; }

bool Resizer::fills(const std::array<Index, 4>& shape) const {
  return (plan_->channels() == shape[1] || (plan_->channels() == 1 && shape[1] == 3)) && spec().y.size == shape[2] &&
         spec().x.size == shape[3];
}

template <class Take>
void Resizer::run(const Planes& planes, Take take) const {
  const Axis &x = spec().x, &y = spec().y;
  const Kernel* kernel = pack::uses_vectors() ? vector_.get() : nullptr;
  const Index pixel = plan_->pixel_bytes(), row_bytes = x.size * pixel;
  const Index stride =
      x.count == x.size && row_bytes % kOvershoot == 0 ? row_bytes : whole_lines(row_bytes + kOvershoot);

  // A row of padding and then the band, with room around each for the packer's and the kernels' whole vectors.
  const Index padding_bytes = whole_lines(row_bytes + 2 * kOvershoot);
  const Index bytes = kOvershoot + padding_bytes + whole_lines(kBandRows * stride + 2 * kOvershoot);
  Byte* const scratch = scratch_of(bytes + (kernel ? kernel->scratch_bytes() : 0));
  Byte *const padding = scratch + kOvershoot, *const band = padding + padding_bytes;
  const auto take_rows = [&](Byte* from, Index from_stride, Index first, Index count) {
    const std::array<int, 4> channels = pixel == 1 ? std::array{0, 0, 0, 0} : std::array{0, 1, 2, 3};
    const pack::View levels{from, pack::Element::kUint8, {0, 1, from_stride, from_stride ? pixel : 0}};
    if (count > 0) take(pack::LevelRows{levels, channels, first, count, pack::Extent{scratch, scratch + bytes}});
  };
  std::array<Byte, 4> pattern = spec().padding;
  if (pixel == 1) pattern.fill(pattern[0]);
  for (Index at = 0; at < row_bytes; at += 4) pack::write(padding + at, pattern);

  take_rows(padding, 0, 0, y.offset);
  if (needs_no_resizing(spec())) {
    const Source& source = spec().sources[0];
    const Byte* corner = planes[0].row(y.centre / kOnePixel) + x.centre / kOnePixel * source.pixel_stride;
    const std::array<Index, 4> strides{0, source.channel_stride, planes[0].row_stride, source.pixel_stride};
    std::array<int, 4> channels{};
    for (int c = 0; c < 4; ++c) channels[c] = source.channels[c % source.channels.size()];
    take(pack::LevelRows{{const_cast<Byte*>(corner), pack::Element::kUint8, strides}, channels, y.offset, y.count, {}});
  } else {
    const Index left = x.offset * pixel, right = left + x.count * pixel;
    for (Index first = 0; first < y.count; first += kBandRows) {
      const Band rows{planes, first, std::min(kBandRows, y.count - first), band + left, stride, scratch + bytes};
      kernel ? kernel->resize(rows) : resize_scalar(*plan_, rows);
      for (Index row = 0; x.count < x.size && row < rows.rows; ++row) {
        std::memcpy(band + row * stride, padding, left);
        std::memcpy(band + row * stride + right, padding, row_bytes - right);
      }
      take_rows(band, stride, y.offset + first, rows.rows);
    }
  }
  take_rows(padding, 0, y.offset + y.count, y.size - y.offset - y.count);
}

void Batch::check(const std::array<Index, 4>& shape) const {
  const auto fills = [&](const Frame& frame) { return frame.resizer->fills(shape); };
  if (Index(frames.size()) != shape[0] || !std::all_of(frames.begin(), frames.end(), fills)) {
    throw std::invalid_argument("The frames were not resized for a tensor of this shape.");
  }
}

pack::Tally Batch::pack(const pack::Packer& packer, Byte* buffer, const pack::Limits& limits) const {
  pack::ValueStats stats = packer.new_stats(limits);
  Byte* image = buffer;
  for (const auto& [resizer, planes] : frames) {
    resizer->run(planes, [&](const pack::LevelRows& rows) { packer.pack_rows(rows, image, stats); });
    image += packer.layout().batch_stride;
  }
  packer.zero_gaps(buffer);
  return stats.tally;
}

void Batch::look_up(const Byte* tables, const Target& target) const {
  const auto look_up_as = target.item_bytes == 1   ? look_up_rows<std::uint8_t>
                          : target.item_bytes == 2 ? look_up_rows<std::uint16_t>
                          : target.item_bytes == 4 ? look_up_rows<std::uint32_t>
                                                   : look_up_rows<std::uint64_t>;
  Byte* image = target.data;
  for (const auto& [resizer, planes] : frames) {
    resizer->run(planes, [&](const pack::LevelRows& rows) { look_up_as(rows, tables, target, image); });
    image += target.strides[0];
  }
}

}  // namespace dla::resize
