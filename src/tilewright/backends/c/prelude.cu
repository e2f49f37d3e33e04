// No header is included, so NVRTC is all that this needs.
typedef signed char schar;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long signed64;
typedef unsigned long long unsigned64;

template <class To, class From> __device__ inline To reinterpret(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <int lanes, class T> __device__ inline void copy(T* destination, const T* source) {
  struct alignas(lanes * sizeof(T)) Vector { T elements[lanes]; };
  *(Vector*)destination = *(const Vector*)source;
}

__device__ inline void report(int* failure, int code) { atomicMin(failure, code); }

#ifdef __CUDA_ARCH__
__device__ inline float from_half(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline ushort to_half(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline int dp4a(int total, uint left, uint right) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(left), "r"(right));
  return total;
}

__device__ inline void matrix_step(float& first, float& second, float& third, float& fourth,
                                   const ushort& upper, const ushort& lower, const ushort& right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(first), "+f"(second), "+f"(third), "+f"(fourth)
      : "r"(*(const uint*)&upper), "r"(*(const uint*)&lower), "r"(*(const uint*)&right));
}
#endif
