// Each head of a few tokens times that head's own matrix: the two small products of multi-head latent attention.
//
// A warp takes 8 rows of one matrix, and loads them whole into registers while the kernel before this one still runs.
// A product sums over columns in any order, so 16 bytes serve as operands just as they lie. Latency bounds it.
#pragma once

#include "../include/mma.cuh"

namespace minimoe {

// `weight` is [heads, Outputs, Columns]. The grid is (Outputs / 32, heads, ceil(tokens / 8) or fewer).
template <int Outputs, int Columns>
__global__ __launch_bounds__(128) void head_linear(HeadsView x, const bf16* weight, HeadsOf<bf16> y, int tokens,
                                                   bool prefetch) {
  constexpr int kPieces = Columns / 32;
  const int head = blockIdx.y, first_output = blockIdx.x * 32 + warp_id() * 8, g = lane_id() / 4, t = lane_id() % 4;
  start_early_or_wait(prefetch);
  const bf16* row = weight + (head * Outputs + first_output + g) * Columns + 8 * t;
  uint4 w[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) w[i] = load16(reinterpret_cast<const uint8_t*>(row + 32 * i));
  wait_for_inputs();
  start_next_kernel();

  // As in linear.cu, even and odd words each take half of the operand's rows.
  for (int token = blockIdx.z * 8 + g; token - g < tokens; token += gridDim.z * 8) {
    const uint4* from = reinterpret_cast<const uint4*>(x.at(min(token, tokens - 1), head)) + t;
    uint4 v[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) v[i] = __ldca(from + 4 * i);
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) mma(even, v[i], w[i].x, w[i].z), mma(odd, v[i], w[i].y, w[i].w);
    uint32_t* to = reinterpret_cast<uint32_t*>(y.at(token, head) + first_output) + t;
    if (token < tokens) *to = pack_pair(even[0] + odd[2], even[1] + odd[3]);
  }
}

}  // namespace minimoe
