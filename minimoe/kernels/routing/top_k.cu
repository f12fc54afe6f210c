// Router top-k: a token's logits become its experts and their weights.
//
// One warp takes one token and holds its logits in registers; each choice is two warp reductions.
// Instruction issue bounds it.
#pragma once

#include "../include/gating.cuh"

namespace minimoe {

// `logit_bias` is the bias of the router's linear layer, and may be null.
template <class T, class Gate>
__global__ __launch_bounds__(128) void route(Rows<const T> logits, const bf16* logit_bias,
                                             typename Gate::Options options, float* weights, int* experts, int tokens) {
  const int token = blockIdx.x * 4 + warp_id();
  wait_for_inputs();
  start_next_kernel();
  if (token >= tokens) return;
  const auto logit = [&](int e) { return float(logits[token][e]) + (logit_bias ? float(logit_bias[e]) : 0.0f); };
  Gate::choose(logit, token, options, weights, experts);
}

}  // namespace minimoe
