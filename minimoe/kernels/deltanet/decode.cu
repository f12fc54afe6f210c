// Gated DeltaNet for rows of one token: everything between a layer's projections, around one pass over the state.
//
// A block takes one value head of one row and holds its 128 x 128 state in registers, loaded while the kernel before
// still runs. Eight lanes share a row of it. The states' bandwidth bounds many rows, and latency few.
#pragma once

#include "../include/deltanet.cuh"
#include "../include/residual.cuh"

namespace minimoe {

// `gates` is [2 * ValueHeads, Hidden]. The grid is (ValueHeads, items or fewer).
template <int KeyHeads, int ValueHeads, int Hidden>
__global__ __launch_bounds__(256, 2) void delta_decode(const DeltaArguments a, const DeltaWork* list, int items,
                                                       Rows<const bf16> x, const bf16* gates) {
  using Shape = DeltaShape<KeyHeads, ValueHeads>;
  using Row = BlockRow<Hidden, 8, 256>;
  using Four = Vector<float, 4>;
  __shared__ Four qkv[3][32], output[32];
  __shared__ float2 gate_parts[8];
  const int warp = warp_id(), head = blockIdx.x, key_head = head / Shape::kSharing;
  const int first_row = warp * 16 + lane_id() / 8, own = first_row * kDeltaDim + lane_id() % 8 * 4;
  // Warps 0 to 2 convolve the query, the key and the value, four channels a lane. Warp 3 takes the output.
  const int part = warp == 0 ? Shape::query(key_head) : warp == 1 ? Shape::key(key_head) : Shape::value(head);
  const int channel = (warp == 3 ? Shape::gate(head) : part) + lane_id() * 4;

  start_early_or_wait(a.prefetch);
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const DeltaWork work = list[item];
    if (work.count == 0) break;

    // Load all that earlier steps left: the state, the history and the weights.
    Four state[4][4] = {};
    if (work.source >= 0) {
      const float* from = Shape::matrix(a, work.source, head) + own;
#pragma unroll
      for (int i = 0; i < 16; ++i) state[i / 4][i % 4] = load<4>(from + i / 4 * 4 * kDeltaDim + i % 4 * 32);
    }
    Packed<bf16, 4> taps[kTaps] = {}, inputs[kTaps] = {};
    if (warp < 3) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int position = work.position + tap + 1 - kTaps;
        taps[tap].read(a.conv + tap * Shape::kChannels + channel);
        if (tap < kTaps - 1 && position >= 0) inputs[tap].read(Shape::history(a, work.source, position) + channel);
      }
    }
    typename Row::template Loaded<bf16> strength_row, decay_row, token;
    strength_row.read(gates + head * Hidden);
    decay_row.read(gates + (ValueHeads + head) * Hidden);
    const float a_log = a.a_log[head], dt_bias = a.dt_bias[head];
    wait_for_inputs();
    start_next_kernel();

    // The two gates' products, by all warps.
    if (warp < 4) inputs[kTaps - 1].read(a.qkvz[work.token] + channel);
    token.read(x[work.token]);
    const float2 sums = {warp_sum(token.dot(strength_row)), warp_sum(token.dot(decay_row))};
    if (lane_id() == 0) gate_parts[warp] = sums;

    // The convolution and the L2 norms. A state other than the source needs the older history too.
    if (warp < 3) {
      Four mixed = {};
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) mixed[i] += taps[tap][i] * inputs[tap][i];
        mixed[i] = silu(mixed[i]), squares += mixed[i] * mixed[i];
      }
      const float factor = warp == 2 ? 1.0f : unit_factor(warp_sum(squares), warp == 0);
      qkv[warp][lane_id()] = {mixed[0] * factor, mixed[1] * factor, mixed[2] * factor, mixed[3] * factor};
#pragma unroll
      for (int i = 0; i < 2 * (kTaps - 1); ++i) {
        const int to = i % 2 ? work.snapshot : work.target, age = i / 2;
        if (to < 0 || (age > 0 && to == work.source)) continue;
        bf16* at = Shape::history(a, to, work.position - age) + channel;
        store(reinterpret_cast<uint32_t*>(at), inputs[kTaps - 1 - age].words);
      }
    }
    __syncthreads();

    // The delta rule, four rows of the state at a time.
    const float2 gate_part = gate_parts[lane_id() % 8];
    const float strength = sigmoid(warp_sum<8>(gate_part.x));
    const float decay = expf(log_decay(warp_sum<8>(gate_part.y), a_log, dt_bias));
    float recalled[4] = {}, change[4], read[4] = {};
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const Four k = qkv[1][piece * 8 + lane_id() % 8];
#pragma unroll
      for (int i = 0; i < 16; ++i) recalled[i / 4] += state[i / 4][piece][i % 4] * k[i % 4];
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float v = reinterpret_cast<const float*>(qkv[2])[first_row + 4 * row];
      change[row] = strength * (v - decay * warp_sum<8>(recalled[row]));
    }
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const Four q = qkv[0][piece * 8 + lane_id() % 8], k = qkv[1][piece * 8 + lane_id() % 8];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& s = state[i / 4][piece][i % 4];
        s = s * decay + change[i / 4] * k[i % 4];
        read[i / 4] += s * q[i % 4];
      }
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float total = warp_sum<8>(read[row]);
      if (lane_id() % 8 == 0) reinterpret_cast<float*>(output)[first_row + 4 * row] = total;
    }
    const Four gain = load<4>(a.norm + lane_id() * 4);
    __syncthreads();

    // The gated norm, and then the state's way back.
    if (warp == 3) {
      Four y = output[lane_id()];
      const float squares = warp_sum(y[0] * y[0] + y[1] * y[1] + y[2] * y[2] + y[3] * y[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] *= rsqrtf(squares / kDeltaDim + a.eps) * gain[i] * silu(inputs[kTaps - 1][i]);
      store(a.out + (int64_t(work.token) * ValueHeads + head) * kDeltaDim + lane_id() * 4, convert<bf16>(y));
    }
#pragma unroll
    for (int copy = 0; copy < 2; ++copy) {
      const int index = copy ? work.snapshot : work.target;
      if (index < 0) continue;
      float* to = Shape::matrix(a, index, head) + own;
#pragma unroll
      for (int i = 0; i < 16; ++i) store(to + i / 4 * 4 * kDeltaDim + i % 4 * 32, state[i / 4][i % 4]);
    }
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

}  // namespace minimoe
