// Lets the second of two grouped products start on the first half of the rows while the first product finishes.
//
// Items seldom fill a product's last round. The second product's blocks take the SMs that this leaves, and instead of
// waiting for the whole kernel before them, they look once whether the rows that they start on have been written.
#pragma once

#include "common.cuh"

namespace minimoe {

struct Relay {
  int* pending;  // or null. For each block of the first product: its warps that are still within the first half.
  int leaders;   // 0 in the first product, and in the second the first's blocks

  __device__ bool leads() const { return pending && !leaders; }
  __device__ bool follows() const { return leaders; }

  // By one thread, after `wait_for_inputs`. No thread of the block may call `start_next_kernel` before it returns.
  __device__ void open(int warps) const {
    __stcg(pending + blockIdx.x, warps);
    __threadfence();
  }

  // By each of those warps. A branch here would move the caller's wgmma descriptors out of the uniform registers.
  __device__ void pass() const {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %1, 0; @p red.release.gpu.global.add.s32 [%0], -1; }" ::"l"(
                     pending + blockIdx.x),
                 "r"(lane_id())
                 : "memory");
  }

  // By a whole warp, which may then read the first half if this returns true.
  __device__ bool has_passed() const {
    int left = 0;
#pragma unroll 4
    for (int block = lane_id(); block < leaders; block += 32) left |= __ldcv(pending + block);
    __threadfence();
    return __all_sync(kAllLanes, left == 0);
  }
};

}  // namespace minimoe
