// Router logits, top-k and the sort by expert for dozens or hundreds of tokens, in one launch instead of four.
//
// A block multiplies 16 tokens by 16 experts on the tensor cores, and its warps split the columns. The last block of a
// tile of tokens chooses their experts, a warp for each, and the last of those sorts the choices. Latency bounds it.
#pragma once

#include "../include/gating.cuh"
#include "../include/mma.cuh"
#include "../include/order.cuh"

namespace minimoe {

// The grid is (ceil(tokens / 16), ceil(logits / 16)). `arrivals` holds a counter, and one for each tile. `logits` is
// scratch. For more choices than a chunk, `order` must be null: permute.cu then sorts `experts`. `router` is read
// before the wait.
template <int Width, class Gate, int Held>
__global__ __launch_bounds__(512, 1) void route_tiles(Rows<const bf16> x, const bf16* router, const bf16* router_bias,
                                                      typename Gate::Options options, float* logits, float* weights,
                                                      int* experts, int first_held, RowOrder order, int* arrivals,
                                                      int tokens) {
  constexpr int kPieces = ceil_div(Width, 512);
  __shared__ float shares[16][8][32];
  const int warp = warp_id(), g = lane_id() / 4, first_token = blockIdx.x * 16, first_expert = blockIdx.y * 16;

  // A lane takes eight neighbouring columns of both operands: a sum does not mind their order.
  const auto piece_of = [&](const bf16* row, int piece) {
    const int column = piece * 512 + warp * 32 + lane_id() % 4 * 8;
    return (piece + 1) * 512 <= Width || column < Width ? __ldcg(reinterpret_cast<const uint4*>(row + column))
                                                        : uint4{};
  };
  uint4 b[kPieces][2];
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i) {
    b[i / 2][i % 2] = piece_of(router + min(first_expert + i % 2 * 8 + g, Gate::kLogits - 1) * Width, i / 2);
  }
  wait_for_inputs();
  start_next_kernel();

  // This warp's share of the logits.
  uint4 a[kPieces][2];
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i)
    a[i / 2][i % 2] = piece_of(x[min(first_token + i % 2 * 8 + g, tokens - 1)], i / 2);
  float sums[8] = {};
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i) {
    const uint4 &upper = a[i / 2][0], &lower = a[i / 2][1], &w = b[i / 2][i % 2];
    mma(sums + i % 2 * 4, {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
    mma(sums + i % 2 * 4, {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) shares[warp][i][lane_id()] = sums[i];
  __syncthreads();

  // Warp i adds up the i-th sums.
  const int row = first_token + warp / 2 % 2 * 8 + g,
            expert = first_expert + warp / 4 * 8 + lane_id() % 4 * 2 + warp % 2;
  if (warp < 8 && row < tokens && expert < Gate::kLogits) {
    float logit = router_bias ? float(router_bias[expert]) : 0.0f;
#pragma unroll
    for (int other = 0; other < 16; ++other) logit += shares[other][warp][lane_id()];
    logits[row * Gate::kLogits + expert] = logit;
  }

  // Top-k, and the sort.
  if (!last_to_arrive(arrivals + 1 + blockIdx.x, gridDim.y)) return;
  const int token = first_token + warp;
  const auto logit = [&](int e) { return __ldcg(logits + token * Gate::kLogits + e); };
  if (token < tokens) Gate::choose(logit, token, options, weights, experts);
  if (!order.offsets || !last_to_arrive(arrivals, gridDim.x)) return;
  order_chunk<Held, 512>(experts, tokens * Gate::kChoices, Gate::kChoices, first_held, 0, nullptr, order);
}

}  // namespace minimoe
