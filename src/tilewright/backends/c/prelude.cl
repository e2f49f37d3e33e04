#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef char schar;
typedef long signed64;
typedef ulong unsigned64;
#define as_schar as_char
#define as_signed64 as_long
#define as_unsigned64 as_ulong

void report(__global int* failure, int code) { atomic_min(failure, code); }

float from_half(ushort bits) { return vload_half(0, (const __private half*)&bits); }

ushort to_half(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (__private half*)&bits);
  return bits;
}
