// Adds up the parts of the decode rows that were cut, by their maxima and totals, in a fixed order.
//
// A thread takes four columns of one head. With few rows each has many parts, so `Teams` lanes share
// the columns and take the parts in turn. Latency bounds it.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

// `a.work` lists each cut query's first part. The grid is (items, ceil(Heads * Dim / 4 * Teams / 256)).
template <int Heads, int Dim, int Teams>
__global__ __launch_bounds__(256, 2) void merge_attention(const AttentionArguments a) {
  constexpr int kLanes = 32 / Teams, kBatch = 9;  // parts in flight
  const int team = lane_id() / kLanes, piece = (blockIdx.y * 8 + warp_id()) * kLanes + lane_id() % kLanes;
  const int head = min(piece / (Dim / 4), Heads - 1), column = piece % (Dim / 4) * 4;
  start_early_or_wait(a.prefetch);
  const Work work = a.work[blockIdx.x];
  const float sink = sink_of(a, head);
  wait_for_inputs();
  start_next_kernel();
  if (work.queries == 0) return;

  // Each team adds up its own parts, and then the teams add theirs.
  Partial merged;
  for (int first = team; first - team < work.parts; first += kBatch * Teams) {
    Partial parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * Teams >= work.parts) continue;
      const float* from = partial_at<Heads, Dim>(a.partials, work.first_part + first + i * Teams, head);
      const auto state = load<2>(from + Dim);
      parts[i].sums = *reinterpret_cast<const float4*>(from + column);
      parts[i].largest = state[0], parts[i].total = state[1];
    }
    __syncwarp();  // keeps the compiler from spreading the loads among their uses
#pragma unroll
    for (const Partial& part : parts) merged.add(part);
  }
#pragma unroll
  for (int step = kLanes; step < 32; step *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, step); };
    const auto [x, y, z, w] = merged.sums;
    merged.add({{other(x), other(y), other(z), other(w)}, other(merged.largest), other(merged.total)});
  }
  if (team == 0 && piece < Heads * Dim / 4) merged.finish<Heads * Dim>(a, work.token, head * Dim + column, sink);
}

}  // namespace minimoe
