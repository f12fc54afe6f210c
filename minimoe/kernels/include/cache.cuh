// How keys and values are stored: as bf16, or as FP8 E4M3 in half the bytes.
//
// The products always read bf16 tiles. FP8 codes land in the first half of the 16 bytes that they will fill, and the
// thread that asked for them widens them in place. So both types share their tiles, and need no further barrier.
#pragma once

#include <cuda_fp8.h>

#include "formats.cuh"

namespace minimoe {

struct fp8 {
  uint8_t code;
};

template <class Entry>
constexpr bool kIsFp8 = sizeof(Entry) == 1;

// Requests 8 entries, or zeros if they are not `valid`: a zero weight would not cancel a NaN.
__device__ inline void request_entries(uint32_t to, const bf16* from, bool valid) { copy_async(to, from, valid); }

__device__ inline void request_entries(uint32_t to, const fp8* from, bool valid) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(valid ? 8 : 0)
               : "memory");
}

// Widens this thread's `Count` requests, which lie at `at(i)` and have landed. Four make one share of FP8 weights.
template <int Count, class At>
__device__ __forceinline__ void widen_entries(At at) {
#pragma unroll
  for (int first = 0; first < Count; first += 4) {
    uint32_t w[8] = {};
#pragma unroll
    for (int i = 0; i < 4 && first + i < Count; ++i) {
      asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(w[2 * i]), "=r"(w[2 * i + 1]) : "r"(at(first + i)));
    }
    uint4 wide[4];
    Fp8Rows::decode({{{w[0], w[1], w[2], w[3]}, {w[4], w[5], w[6], w[7]}}}, wide);
#pragma unroll
    for (int i = 0; i < 4 && first + i < Count; ++i)
      store16(at(first + i), {wide[i].x, wide[i].z, wide[i].y, wide[i].w});
  }
}

// What a producer calls in place of `publish`, once it has widened its share of the ring's stage.
template <int Stages>
__device__ void publish_widened(const Ring<Stages>& ring) {
  fence_async_reads();
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(ring.full()) : "memory");
}

// Stores 8 entries. FP8 holds them times `factor`, and what is then too large becomes its largest value.
__device__ inline void store_entries(bf16* to, const Vector<float, 8>& values, float) {
  store(to, convert<bf16>(values));
}

__device__ inline void store_entries(fp8* to, const Vector<float, 8>& values, float factor) {
  Vector<uint16_t, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] =
        __nv_cvt_float2_to_fp8x2({values[2 * i] * factor, values[2 * i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  }
  store(reinterpret_cast<uint16_t*>(to), pairs);
}

}  // namespace minimoe
