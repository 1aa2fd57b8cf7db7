// All that the kernels need of the GPU's own instructions. NVRTC has no cuda_fp16.h unless the toolkit is installed.
#define DEVICE __device__ __forceinline__
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(kThreads) name(__VA_ARGS__)

// Of memory that the kernel does not write.
template <class T>
DEVICE T read_only(const char* at) {
  return __ldg(reinterpret_cast<const T*>(at));
}

// These round to nearest even, and give one and the same NaN for any.
DEVICE unsigned short round_to_half(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

DEVICE unsigned short round_to_half(double x) {
  unsigned short half;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(x));
  return half;
}

DEVICE float widen_half(unsigned short half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// Saturates, and NaN gives 0.
DEVICE signed char round_to_int8(float x) {
  int code;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(x));
  return static_cast<signed char>(code);
}
