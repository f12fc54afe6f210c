// Changes to logits before sampling: a soft cap, penalties and biases from a sparse list, and grammar masks.
//
// One thread takes one entry of the list, or a few tokens of a row. Latency bounds them.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

template <int Threads, int Each>
__global__ void cap_logits(Rows<float> logits, int vocab, float cap) {
  const int first = blockIdx.y * Threads * Each + threadIdx.x;
  float* own = logits[blockIdx.x] + first;
  wait_for_inputs();
  start_next_kernel();
  float values[Each];
#pragma unroll
  for (int i = 0; i < Each; ++i) values[i] = first + i * Threads < vocab ? own[i * Threads] : 0.0f;
#pragma unroll
  for (int i = 0; i < Each; ++i) {
    if (first + i * Threads < vocab) own[i * Threads] = cap * tanhf(values[i] / cap);
  }
}

template <int Threads>
__global__ void adjust_logits(Rows<float> logits, const int* rows, const int* tokens, const float* penalty,
                              const float* offset, int count) {
  const int i = blockIdx.x * Threads + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (i >= count || rows[i] < 0) return;
  float& logit = logits[rows[i]][tokens[i]];
  logit = __fadd_rn(logit > 0 ? logit / penalty[i] : logit * penalty[i], offset[i]);
}

// The grid is (masks, ceil(vocab / (Threads * Each))).
template <int Threads, int Each = 1>
__global__ void mask_logits(Rows<float> logits, const int* rows, Rows<const uint32_t> allowed, int vocab) {
  const int first = blockIdx.y * Threads * Each + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  const int row = rows[blockIdx.x];
  if (row < 0) return;
  uint32_t words[Each];
#pragma unroll
  for (int i = 0; i < Each; ++i) words[i] = allowed[blockIdx.x][min(first + i * Threads, vocab - 1) / 32];
#pragma unroll
  for (int i = 0, token = first; i < Each; ++i, token += Threads) {
    if (token < vocab && !(words[i] >> token % 32 & 1)) logits[row][token] = -kInfinity;
  }
}

}  // namespace minimoe
