// What every kernel uses: element types, views, vectors, warp and block sums, dependent launches.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/cstdint>

// Only sm_90a has wgmma. Every other target, plain sm_90 included, takes the portable paths.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define MINIMOE_HOPPER 1
#else
#define MINIMOE_HOPPER 0
#endif

namespace minimoe {

using bf16 = __nv_bfloat16;
using half = __half;
using cuda::std::int64_t;
using cuda::std::uint16_t;
using cuda::std::uint32_t;
using cuda::std::uint64_t;
using cuda::std::uint8_t;

constexpr bool kHopper = MINIMOE_HOPPER;
constexpr int kPageSize = 16;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);  // <cuda/std/limits> adds 2 s to a compile
constexpr float kLog2E = 1.4426950408889634f;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A matrix with contiguous rows, as a kernel argument. Only a row's base is computed in 64 bits.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  __device__ T* operator[](int64_t row) const { return data + row * stride; }
  __device__ explicit operator bool() const { return data != nullptr; }
};

// The heads of tokens, with any strides.
template <class T>
struct HeadsOf {
  T* data;
  int64_t token_stride, head_stride;

  __device__ T* at(int64_t token, int head) const { return data + token * token_stride + head * head_stride; }
};
using HeadsView = HeadsOf<const bf16>;

// N elements that move in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N, class T>
__device__ Vector<T, N> load(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <class T, int N>
__device__ void store(T* to, const Vector<T, N>& vector) {
  *reinterpret_cast<Vector<T, N>*>(to) = vector;
}

template <class To, class From, int N>
__device__ Vector<To, N> convert(const Vector<From, N>& from) {
  Vector<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = To(float(from[i]));
  return to;
}

__device__ inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Programmatic dependent launch (PDL): on Hopper a kernel may start while the one before it still runs. This returns
// when that one's writes are visible; a kernel must call it before it writes anything, or reads what that one wrote.
__device__ inline void wait_for_inputs() {
#if MINIMOE_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. Called after `wait_for_inputs`, it leaves only these two to overlap.
__device__ inline void start_next_kernel() {
#if MINIMOE_HOPPER
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// How a kernel begins that reads some of its inputs before the wait if `prefetch` allows it. The next kernel
// may then start at once, so a whole run of such kernels overlaps the last one that was launched without.
__device__ inline void start_early_or_wait(bool prefetch) {
  if (prefetch) {
    start_next_kernel();
  } else {
    wait_for_inputs();
  }
}

__device__ inline int lane_id() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
__device__ inline int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Over each aligned run of `Lanes` lanes; all of them get the result.
template <int Lanes = 32, class T>
__device__ T warp_sum(T value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int Lanes = 32>
__device__ float warp_max(float value) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The sum over the lanes up to this one.
template <class T>
__device__ T warp_running_sum(T sum) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, sum, step);
    if (lane_id() >= step) sum += below;
  }
  return sum;
}

// The sum over the lanes below this one.
__device__ inline int warp_prefix(int value) { return warp_running_sum(value) - value; }

// Every thread gets the sum, after one barrier. Synchronise before `scratch` is used again.
template <int Warps, class T>
__device__ T block_sum(T value, T (&scratch)[Warps]) {
  value = warp_sum(value);
  if (lane_id() == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_id() < Warps ? scratch[lane_id()] : T(0));
}

// True in the last of `blocks` blocks to get here, which then sees what the others wrote, if it
// reads past the L1 cache. `counter` starts at zero and is left at zero.
__device__ inline bool last_to_arrive(int* counter, int blocks) {
  __syncthreads();
  if (blocks == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    last = earlier == blocks - 1;
  }
  return __syncthreads_or(last);
}

// Floats as integers in the same order, with NaN lowest and zero left free to mean "nothing".
__device__ inline uint32_t rank_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);  // -0 becomes +0
  return value != value ? 1u : bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float key_value(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-kLog2E * x)); }

}  // namespace minimoe
