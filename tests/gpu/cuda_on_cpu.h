// Enough of CUDA C to run generated kernels on a CPU. A block's threads are coroutines, which take
// turns from one barrier to the next.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads, blocks)

struct Index { unsigned x, y, z; };
static Index blockIdx, threadIdx;
static ucontext_t scheduler;
static std::vector<ucontext_t> threads;
static unsigned current, finished;
static std::function<void()> kernel_body;

static void __syncthreads() { swapcontext(&threads[current], &scheduler); }

static void atomicMin(int* place, int value) { *place = value < *place ? value : *place; }

template <class T> static T __shfl_sync(unsigned, T value, int lane) {
  static T offered[1024];
  offered[current] = value;
  __syncthreads();
  value = offered[current / 32 * 32 + lane];
  __syncthreads();
  return value;
}

static float from_half(unsigned short bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}

static unsigned short to_half(float wide) {
  _Float16 value = wide;
  unsigned short bits;
  memcpy(&bits, &value, 2);
  return bits;
}

static int dp4a(unsigned total, unsigned left, unsigned right) {
  for (int shift = 0; shift < 32; shift += 8)
    total += (signed char)(left >> shift) * (signed char)(right >> shift);
  return total;
}

// mma.m16n8k8, with the fragments that the PTX manual gives for it.
static void matrix_step(float& first, float& second, float& third, float& fourth,
                        const unsigned short& upper, const unsigned short& lower,
                        const unsigned short& right) {
  static float a[32][16][8], b[32][8][8];
  const unsigned warp = current / 32, group = current % 32 / 4, pair = current % 4 * 2;
  const unsigned words[] = {*(const unsigned*)&upper, *(const unsigned*)&lower, *(const unsigned*)&right};
  for (int half = 0; half < 2; ++half) {
    a[warp][group][pair + half] = from_half(words[0] >> 16 * half);
    a[warp][group + 8][pair + half] = from_half(words[1] >> 16 * half);
    b[warp][pair + half][group] = from_half(words[2] >> 16 * half);
  }
  __syncthreads();
  float* sums[] = {&first, &second, &third, &fourth};
  for (int n = 0; n < 4; ++n)
    for (int k = 0; k < 8; ++k) *sums[n] += a[warp][group + n / 2 * 8][k] * b[warp][k][pair + n % 2];
  __syncthreads();
}

static bool run_block(const unsigned* block) {
  const unsigned count = block[0] * block[1] * block[2], stack_bytes = 1 << 17;
  static std::vector<char> stacks;
  stacks.resize(count * stack_bytes);
  threads.resize(count);
  for (unsigned n = 0; n < count; ++n) {
    getcontext(&threads[n]);
    threads[n].uc_stack = {&stacks[n * stack_bytes], 0, stack_bytes};
    threads[n].uc_link = &scheduler;
    makecontext(&threads[n], [] { kernel_body(), ++finished; }, 0);
  }
  for (finished = 0; !finished;)
    for (current = 0; current < count; ++current) {
      threadIdx = {current % block[0], current / block[0] % block[1], current / block[0] / block[1]};
      swapcontext(&scheduler, &threads[current]);
    }
  return finished == count;  // or else some wait at a barrier that the others have missed
}

template <class... Types, size_t... numbers>
static void call(void (*kernel)(Types...), void** values, std::index_sequence<numbers...>) {
  kernel(*(Types*)values[numbers]...);
}

// Without a shape, it gives the number of the kernel's parameters.
template <class... Types> static int launch(void (*kernel)(Types...), const unsigned* shape, void** values) {
  static_assert(((sizeof(Types) == 8) && ...));
  if (!shape) return sizeof...(Types);
  kernel_body = [=] { call(kernel, values, std::index_sequence_for<Types...>()); };
  for (blockIdx.z = 0; blockIdx.z < shape[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < shape[1]; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < shape[0]; ++blockIdx.x)
        if (!run_block(shape + 3)) return 1;
  return 0;
}
