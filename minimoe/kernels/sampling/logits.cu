// Changes to logits before sampling: penalties and biases from a sparse list, and grammar masks.
//
// One thread takes one entry of the list, or one token of a masked row. Latency bounds both.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

template <int Threads>
__global__ void adjust_logits(Rows<float> logits, const int* rows, const int* tokens, const float* penalty,
                              const float* offset, int count) {
  const int i = blockIdx.x * Threads + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (i >= count) return;
  float& logit = logits[rows[i]][tokens[i]];
  logit = __fadd_rn(logit > 0 ? logit / penalty[i] : logit * penalty[i], offset[i]);
}

template <int Threads>
__global__ void mask_logits(Rows<float> logits, const int* rows, Rows<const uint32_t> allowed, int vocab) {
  const int token = blockIdx.y * Threads + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (token < vocab && !(allowed[blockIdx.x][token / 32] >> token % 32 & 1))
    logits[rows[blockIdx.x]][token] = -kInfinity;
}

}  // namespace minimoe
