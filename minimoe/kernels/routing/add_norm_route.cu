// Everything between attention and the experts, for few tokens: residual sum, RMSNorm, router logits,
// top-k and the sort by expert, in one launch instead of four.
//
// Block (token, y) norms the token's row, and each of its warps computes one expert's logit from weights
// that it loaded while the kernel before this one ran. The last block of a token chooses its experts, and
// the last of those sorts the choices. Latency bounds it.
#pragma once

#include "../include/gating.cuh"
#include "../include/order.cuh"
#include "../include/residual.cuh"

namespace minimoe {

// `arrivals` holds 1 + tokens counters. `logits` and `experts` are scratch. With `OwnNorm`, the logits come
// from the row as `router_norm` norms it.
template <class W, int Width, class Gate, int Held, bool OwnNorm = false>
__global__ __launch_bounds__(256, Width <= 3072 ? 2 : 1) void add_norm_route(
    Rows<const bf16> x, Rows<const bf16> residual, const W* weight, Rows<bf16> y, Rows<bf16> sum, float scale,
    float eps, const bf16* router, const bf16* router_bias, typename Gate::Options options, float* logits,
    float* weights, int* experts, int first_held, RowOrder order, int* arrivals, bool prefetch,
    const W* router_norm = nullptr) {
  using Row = BlockRow<Width, 8, 256>;
  constexpr int kPieces = ceil_div(Width, 256);
  __shared__ Vector<bf16, 8> normed[Width / 8];
  const int token = blockIdx.x, expert = min(blockIdx.y * 8 + threadIdx.x / 32, Gate::kLogits - 1);

  // The weights do not depend on the kernel before.
  start_early_or_wait(prefetch);
  uint4 pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int at = i * 32 + lane_id();
    pieces[i] = at < Width / 8 ? __ldcg(reinterpret_cast<const uint4*>(router + expert * Width) + at) : uint4{};
  }
  const bf16 bias = router_bias ? router_bias[expert] : bf16(0.0f);
  typename Row::template Loaded<W> gain, router_gain;
  gain.read(weight);
  if constexpr (OwnNorm) router_gain.read(router_norm);
  wait_for_inputs();
  start_next_kernel();

  // The residual sum and the norm.
  typename Row::template Loaded<bf16> input, stream;
  input.read(x[token]);
  if (residual) stream.read(residual[token]);
  Row row;
  row.add(input, 1.0f);
  row.join(stream, scale);
  if (blockIdx.y == 0) row.write(sum[token]);
  const float inverse = row.inverse_rms(eps);
  Row seen = row;
  row.scale(inverse, gain);
  seen.scale(inverse, OwnNorm ? router_gain : gain);
  if (blockIdx.y == 0) row.write(y[token]);
  seen.write(&normed[0][0]);
  __syncthreads();

  // This warp's logit.
  LogitShare share;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int at = i * 32 + lane_id();
    if (at < Width / 8) share.add(reinterpret_cast<const uint4*>(normed)[at], pieces[i]);
  }
  const float logit = share.total() + float(bias);
  logits += token * Gate::kLogits;
  if (lane_id() == 0) logits[expert] = logit;

  // Top-k, and the sort.
  if (!last_to_arrive(arrivals + 1 + token, gridDim.y)) return;
  __shared__ int lone_experts[Gate::kChoices];
  if (gridDim.x == 1) experts = lone_experts;  // spares one token the way through the L2 cache
  if (threadIdx.x < 32) Gate::choose([&](int e) { return __ldcg(logits + e); }, token, options, weights, experts);
  if (!last_to_arrive(arrivals, gridDim.x)) return;
  if (gridDim.x == 1) return order_one_token<Held, 256, Gate::kChoices>(lone_experts, first_held, order);
  order_chunk<Held, 256>(experts, gridDim.x * Gate::kChoices, Gate::kChoices, first_held, 0, nullptr, order);
}

}  // namespace minimoe
