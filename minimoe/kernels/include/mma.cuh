// Tensor-core products on bf16, with float32 sums.
//
// A lane is (g, t) = (lane / 4, lane % 4). Of a 16 x 16 operand A it holds four pairs of neighbours:
// rows g and g + 8 at column 2t, then the same rows at column 2t + 8. Of each 16 x 8 block of sums it
// holds columns 2t and 2t + 1 of row g, then of row g + 8. Both are the same for mma.sync and wgmma.
#pragma once

#include "pipeline.cuh"
#include "wgmma.cuh"

namespace minimoe {

__device__ inline uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two neighbouring blocks of sums, as the A operand of a further product.
__device__ inline uint4 as_operand(const float* d) {
  return {pack_pair(d[0], d[1]), pack_pair(d[2], d[3]), pack_pair(d[4], d[5]), pack_pair(d[6], d[7])};
}

// Transposes the 8 x 8 matrix of which each lane holds one pair.
__device__ inline uint32_t transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// d[16 x 8] += a[16 x 16] * b[16 x 8], by one warp.
__device__ inline void mma(float* d, const uint4& a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same on signed bytes, 32 deep: a word holds four neighbours.
__device__ inline void mma_bytes(int* d, const uint4& a, uint32_t b0, uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed = false>
__device__ uint4 load_matrices(uint32_t at) {
  uint4 v;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(at));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(at));
  }
  return v;
}

// A bf16 matrix in shared memory, as panels of 64 columns. A panel's row is 128 bytes, whose 16-byte
// pieces are swizzled by the row: free of bank conflicts, and what wgmma expects. 1,024-byte aligned.
template <int Height>
struct Tile {
  static constexpr int kPanelBytes = Height * 128;
  uint32_t base;

  // `column` is a multiple of 8.
  __device__ uint32_t at(int row, int column) const {
    return base + (unsigned(column) / 64) * kPanelBytes + row * 128 + (((column >> 3) ^ row) & 7) * 16;
  }
};

// d[16 x N] += a * B, by one warp. B is the tile's columns k..k + 15 of N rows (keys, tokens), or, if
// `Transposed`, its rows k..k + 15 of N columns (values).
template <int N, bool Transposed, int Height>
__device__ __forceinline__ void warp_mma(float* d, const uint4& a, Tile<Height> tile, int k) {
  const int line = lane_id() % 8, along_k = k + lane_id() / 8 % 2 * 8;
#pragma unroll
  for (int n = 0; n < N; n += 16) {
    const bool both = n + 8 < N;
    const int along_n = n + (both ? lane_id() / 16 * 8 : 0);
    const uint4 b =
        load_matrices<Transposed>(Transposed ? tile.at(along_k + line, along_n) : tile.at(along_n + line, along_k));
    mma(d + n / 2, a, b.x, b.y);
    if (both) mma(d + n / 2 + 4, a, b.z, b.w);
  }
}

// Starts d[64 x N] += A * B over `Steps` steps of 16 from k = `k`, by four warps that each hold 16 rows
// of A. With `accumulate` false, d starts from zero. Call `finish_mma` before d or the tile is touched.
template <int N, bool Transposed, bool InFp8 = false, int Steps, int Height>
__device__ __forceinline__ void start_mma(float* d, uint4 (&a)[Steps], Tile<Height> tile, int k = 0,
                                          bool accumulate = true) {
#if MINIMOE_HOPPER
  // The descriptor's fields, in 16-byte units: start and panel stride; stride of 8 rows and 128-byte swizzle.
  constexpr uint64_t kLayout = uint64_t(64) << 32 | uint64_t(1) << 62;
#pragma unroll
  for (int i = 0; i < Steps; ++i) asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  uint32_t start = (tile.base & 0x3ffff) >> 4 | Tile<Height>::kPanelBytes >> 4 << 16;
  asm("" : "+r"(start));  // or each step would put the fields together again
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    const int at = k + 16 * i;
    const uint32_t offset = Transposed ? at * 128 : at / 64 * Tile<Height>::kPanelBytes + at % 64 * 2;
    wgmma<N, Transposed, InFp8>(d, a[i], kLayout | (start + (offset >> 4)), accumulate || i > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  static_assert(!InFp8, "FP8 products need sm_90a");
#pragma unroll
  for (int i = 0; i < N / 2; ++i) d[i] = accumulate ? d[i] : 0.0f;
#pragma unroll
  for (int i = 0; i < Steps; ++i) warp_mma<N, Transposed>(d, a[i], tile, k + 16 * i);
#endif
}

// Keeps the compiler from moving any use of the sums past this point, as it knows nothing of products in flight.
template <int N>
__device__ __forceinline__ void pin_sums(float* d) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(d[i]));
}

// Waits for the product into d, which `Pending` later ones may outlast.
template <int N, int Pending = 0>
__device__ __forceinline__ void finish_mma(float* d) {
#if MINIMOE_HOPPER
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin_sums<N>(d);
#endif
}

}  // namespace minimoe
