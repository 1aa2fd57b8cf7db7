// What the kernels share: converting values, counting the unusual ones, and moving them.
#include "intrinsics.cuh"
// Second, since it uses DEVICE.
#include "geometry.h"

// Values, with the CPU's bits. The CPU keeps a NaN's sign and the top of its payload.

struct Half {
  unsigned short bits;
};
using Stored = STORED;

template <class To, class From>
DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DEVICE void convert(Half x, Half& y) { y = x; }

DEVICE void convert(float x, Half& y) {
  const auto bits = bit_cast<unsigned>(x);
  y.bits = x == x ? round_to_half(x) : (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x1ff);
}

DEVICE void convert(double x, Half& y) {
  const auto bits = bit_cast<unsigned long long>(x);
  y.bits = x == x ? round_to_half(x) : (bits >> 48 & 0x8000) | 0x7e00 | (bits >> 42 & 0x1ff);
}

DEVICE void convert(Half x, float& y) {
  y = widen_half(x.bits);
  if (y != y) y = bit_cast<float>((x.bits & 0x8000u) << 16 | 0x7fc00000u | (x.bits & 0x1ffu) << 13);
}

DEVICE void convert(Half x, double& y) {
  y = widen_half(x.bits);
  if (y != y) y = bit_cast<double>((x.bits & 0x8000ull) << 48 | 0x7ff8ull << 48 | (x.bits & 0x1ffull) << 42);
}

template <class Integer>
DEVICE void convert(Integer x, Half& y) {
  convert(static_cast<float>(x), y);
}

template <class Real>
DEVICE void encode(Real x, float, Half& stored) {
  convert(x, stored);
}

template <class Real>
DEVICE void encode(Real x, float inverse_scale, signed char& stored) {
  stored = round_to_int8(static_cast<float>(x) * inverse_scale);
}

DEVICE void encode(Half x, float inverse_scale, signed char& stored) {
  encode(widen_half(x.bits), inverse_scale, stored);
}

template <class Real>
DEVICE void decode(Half stored, float, Real& y) {
  convert(stored, y);
}

template <class Real>
DEVICE void decode(signed char stored, float scale, Real& y) {
  y = stored * scale;
}

DEVICE void decode(signed char stored, float scale, Half& y) { y.bits = round_to_half(stored * scale); }

// Unusual values, counted as native/pack counts them, if kChecked.

using Count = unsigned long long;

template <class Real>
DEVICE float as_float(Real x) {
  return static_cast<float>(x);
}

DEVICE float as_float(Half x) { return widen_half(x.bits); }

template <class Real>
DEVICE bool is_not_finite(Real x) {
  return x - x != 0;
}

DEVICE bool is_not_finite(Half x) { return (x.bits & 0x7c00) == 0x7c00; }

// One thread's counts. Nearly every value costs only the first comparisons.
struct Tally {
  enum Kind { kNan, kMinusInfinity, kInfinite, kFar, kClipped, kKinds };
  static constexpr float kLargestHalf = 65504;
  unsigned found[kKinds] = {};

  template <class Real>
  DEVICE void add(Real value, float, Half stored) {
    constexpr float kLeast = kLow > -kLargestHalf ? kLow : -kLargestHalf,
                    kMost = kHigh < kLargestHalf ? kHigh : kLargestHalf;
    const float x = as_float(value);
    if (kChecked && !(x >= kLeast && x <= kMost)) classify(value, (stored.bits & 0x7c00) == 0x7c00, false);
  }

  template <class Real>
  DEVICE void add(Real value, float inverse_scale, signed char) {
    const float code = as_float(value) * inverse_scale;
    if (kChecked && !(code >= -128.5f && code < 127.5f)) classify(value, is_not_finite(value), true);
  }

  template <class Real>
  DEVICE void add_result(Real value) {
    if (kChecked && is_not_finite(value)) classify(value, true, false);
  }

  template <class Real>
  DEVICE void classify(Real value, bool is_lost, bool clips) {
    const float x = as_float(value);
    const bool is_mask = is_not_finite(value) && x < 0;
    found[kNan] += x != x;
    found[kMinusInfinity] += is_mask;
    found[kInfinite] += is_lost && x == x && !is_mask;
    found[kFar] += !is_lost && (x < kLow || x > kHigh);
    found[kClipped] += !is_lost && clips;
  }

  // `flag` is in the host's memory, and tells it to fetch the counts.
  DEVICE void report(Count* counts, unsigned* flag) const {
#pragma unroll
    for (int kind = 0; kChecked && kind < kKinds; ++kind) {
      if (found[kind]) atomicAdd(counts + kind, Count{found[kind]});
    }
    if (found[kNan] | found[kMinusInfinity] | found[kInfinite] | found[kFar]) *flag = 1;
  }
};

// Memory, in the widest words that its alignment allows.

template <int Bytes>
struct alignas(Bytes) Word {
  unsigned parts[Bytes / 4];
};
template <>
struct Word<2> {
  unsigned short part;
};
template <>
struct Word<1> {
  unsigned char part;
};

template <bool Write, int Alignment, class T>
DEVICE void transfer(char* memory, T& value) {
  constexpr int kBytes = Alignment < sizeof(T) ? Alignment : sizeof(T);
  Word<kBytes> words[sizeof(T) / kBytes];
  if (Write) memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < sizeof(T) / kBytes; ++i) {
    Word<kBytes>& in_memory = reinterpret_cast<Word<kBytes>*>(memory)[i];
    if (Write) in_memory = words[i];
    if (!Write) words[i] = in_memory;
  }
  if (!Write) memcpy(&value, words, sizeof(T));
}
