// Takes the place of kernels/intrinsics.cuh, so that the CUDA double can run the real kernels' source on the CPU.
#define DEVICE inline
#define memcpy __builtin_memcpy

static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;

// What native/cuda_double takes for a function.
struct Entry {
  void (*launch)(unsigned blocks, unsigned threads, void** parameters);
  unsigned parameter_bytes[8];
};

template <auto Kernel>
struct Launcher;

template <class... Parameters, void (*Kernel)(Parameters...)>
struct Launcher<Kernel> {
  template <class T>
  static T next(void**& parameters) {
    return *static_cast<T*>(*parameters++);
  }

  struct Call {  // Its braces evaluate the arguments in order.
    Call(Parameters... values) { Kernel(values...); }
  };

  static void launch(unsigned blocks, unsigned threads, void** parameters) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        void** each = parameters;
        Call{next<Parameters>(each)...};
      }
    }
  }

  static constexpr Entry kEntry{launch, {sizeof(Parameters)...}};
};

#define KERNEL(name, ...)                                        \
  static void name(__VA_ARGS__);                                 \
  extern "C" const Entry launch_##name = Launcher<name>::kEntry; \
  static void name(__VA_ARGS__)

template <class T>
T read_only(const char* at) {
  return *reinterpret_cast<const T*>(at);
}

inline void atomicAdd(unsigned long long* sum, unsigned long long term) {
  __atomic_fetch_add(sum, term, __ATOMIC_RELAXED);
}

inline unsigned short round_to_half(double x) {
  const double size = __builtin_fabs(x);
  const int sign = __builtin_signbit(x) ? 0x8000 : 0;
  if (x != x) return 0x7fff;
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14 ? -14 : __builtin_ilogb(size);
  return sign | (((exponent + 14) << 10) + static_cast<int>(__builtin_rint(__builtin_ldexp(size, 10 - exponent))));
}

inline float widen_half(unsigned short half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  if (exponent == 31 && fraction) return __builtin_nanf("");
  const float size = exponent == 31 ? __builtin_inff()
                     : exponent     ? __builtin_ldexpf(1024 + fraction, exponent - 25)
                                    : __builtin_ldexpf(fraction, -24);
  return half & 0x8000 ? -size : size;
}

inline signed char round_to_int8(float x) { return x != x ? 0 : x < -128 ? -128 : x > 127 ? 127 : __builtin_rintf(x); }
