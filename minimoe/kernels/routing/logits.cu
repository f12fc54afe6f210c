// Router logits for many tokens, with the bits that add_norm_route.cu gives to few: batch invariance needs that.
//
// A warp takes four tokens by four experts, and its lanes split the columns as they do there. Instruction issue
// bounds it.
#pragma once

#include "../include/gating.cuh"

namespace minimoe {

// The grid is (ceil(tokens / 16), ceil(Logits / 8)).
template <int Width, int Logits>
__global__ __launch_bounds__(256, 2) void router_logits(Rows<const bf16> x, const bf16* router, float* logits,
                                                        int tokens) {
  const int first_token = blockIdx.x * 16 + warp_id() / 2 * 4, first_expert = blockIdx.y * 8 + warp_id() % 2 * 4;
  wait_for_inputs();
  start_next_kernel();
  LogitShare shares[4][4];
#pragma unroll 2
  for (int at = lane_id(); at < Width / 8; at += 32) {
    uint4 rows[4], weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i] = reinterpret_cast<const uint4*>(x[min(first_token + i, tokens - 1)])[at];
      weights[i] = reinterpret_cast<const uint4*>(router + min(first_expert + i, Logits - 1) * Width)[at];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) shares[i / 4][i % 4].add(rows[i / 4], weights[i % 4]);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int token = first_token + i / 4, expert = first_expert + i % 4;
    const float logit = shares[i / 4][i % 4].total();
    if (lane_id() == i && token < tokens && expert < Logits) logits[int64_t(token) * Logits + expert] = logit;
  }
}

}  // namespace minimoe
