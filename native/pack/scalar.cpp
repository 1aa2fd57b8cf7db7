// The twin of the vector kernels: one value at a time, in portable C++.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "pack/job.h"

namespace dla::pack {
namespace {

// Rounds once, to nearest even. A NaN keeps its sign and the top of its payload, and becomes quiet.
std::uint16_t to_half(double value) {
  const auto bits = read<std::uint64_t>(&value);
  const std::uint16_t sign = (bits >> 48) & 0x8000;
  if (std::isnan(value)) return sign | 0x7e00 | ((bits >> 42) & 0x3ff);
  const double magnitude = std::fabs(value);
  if (magnitude >= kHalfOverflow) return sign | 0x7c00;
  const int exponent = std::max(static_cast<int>((bits >> 52) & 0x7ff) - 1023, -14);
  // The significand's leading one carries into the exponent's field.
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent)));
}

float from_half(std::uint16_t half) {
  const std::uint32_t exponent = (half >> 10) & 31, fraction = half & 0x3ff;
  const std::uint32_t special = 0x7f800000 | (fraction ? 0x400000 : 0), normal = (exponent + 112) << 23;
  const std::uint32_t bits = (exponent == 31 ? special : normal) | (fraction << 13);
  return std::copysign(exponent ? read<float>(&bits) : fraction * 0x1p-24f, half & 0x8000 ? -1.f : 1.f);
}

double float_value(const Byte* value, Element element) {
  if (element == Element::kFloat16) return from_half(read<std::uint16_t>(value));
  return element == Element::kFloat32 ? read<float>(value) : read<double>(value);
}

double real_value(const Job& job, const Byte* value, Index channel) {
  if (job.array.element != Element::kUint8) return float_value(value, job.array.element);
  return *value * job.normalization.gain[channel] + job.normalization.bias[channel];
}

void pack_value(const Job& job, const Byte* value, Byte* stored, Index channel) {
  if (job.layout.int8) return write(stored, to_code(static_cast<float>(real_value(job, value, channel)) * job.factor));
  if (job.array.element == Element::kFloat16) return write(stored, read<std::uint16_t>(value));
  write(stored, to_half(real_value(job, value, channel)));
}

void unpack_value(const Job& job, Byte* value, const Byte* stored, Index) {
  const float real = job.layout.int8 ? read<std::int8_t>(stored) * job.factor : from_half(read<std::uint16_t>(stored));
  if (job.array.element == Element::kFloat32) return write(value, real);
  if (job.array.element == Element::kFloat64) return write<double>(value, real);
  write(value, job.layout.int8 ? to_half(real) : read<std::uint16_t>(stored));
}

template <class Visit>
void for_each_value(const Job& job, Visit visit) {
  const Layout& layout = job.layout;
  const auto& strides = job.array.strides;
  const Index group = pixel_channels(layout), size = stored_bytes(layout);
  for (Index n = 0; n < layout.shape[0]; ++n) {
    for (Index c = 0; c < layout.shape[1]; ++c) {
      const Index source = job.array.element == Element::kUint8 ? job.normalization.source_channel[c] : c;
      Byte* values = static_cast<Byte*>(job.array.data) + n * strides[0] + source * strides[1];
      Byte* stored = job.buffer + n * layout.batch_stride + c / group * layout.plane_stride + c % group * size;
      for (Index h = 0; h < layout.shape[2]; ++h) {
        for (Index w = 0; w < layout.shape[3]; ++w) {
          visit(job, values + h * strides[2] + w * strides[3], stored + h * layout.row_stride + w * group * size, c);
        }
      }
    }
  }
}

void pack(const Job& job) {
  const Layout& layout = job.layout;
  for (Index n = 0; n < layout.shape[0]; ++n) {
    for (Index plane = 0; plane < plane_count(layout); ++plane) {
      std::memset(job.buffer + n * layout.batch_stride + plane * layout.plane_stride, 0,
                  layout.shape[2] * layout.row_stride);
    }
  }
  for_each_value(job, pack_value);
}

void unpack(const Job& job) { for_each_value(job, unpack_value); }

void count_values(const Byte* from, Element element, Index count, ValueStats& found) {
  found.add(from, element, bytes_of(element), count);
}

}  // namespace

void ValueStats::add(double value) {
  if (std::fabs(value) < overflow) {
    const float single = static_cast<float>(value), code = single * inverse_scale;
    tally.far += single < limits.low || single > limits.high;
    tally.clipped += code < kLowestUnclipped || code > kHighestUnclipped;
  } else {
    ++(std::isnan(value) ? tally.nan : std::isinf(value) && value < 0 ? tally.minus_infinity : tally.infinite);
  }
}

void ValueStats::add(const Byte* from, Element element, Index step, Index count) {
  for (; count > 0; --count, from += step) add(float_value(from, element));
}

// A value just beyond a limit may round to it, so the limit itself is out of bounds.
bool ValueStats::has_extremes_in_bounds() const {
  return *std::max_element(positive.begin(), positive.end()) < to_half(limits.high) &&
         *std::max_element(negative.begin(), negative.end()) < (0x8000 | to_half(limits.low));
}

void tally_array(const Job& job) {
  for_each_value(job, [](const Job& all, const Byte* value, const Byte*, Index channel) {
    all.stats->add(real_value(all, value, channel));
  });
}

std::int8_t to_code(float value) { return std::isnan(value) ? 0 : std::lrint(std::clamp(value, -128.f, 127.f)); }

const Kernels kScalarKernels{"scalar", pack, unpack, count_values};

}  // namespace dla::pack
