// Paged latent attention: all heads share one 576-wide key, whose first 512 columns are also the value.
//
// A block takes one work item and 16 heads, and streams the item's pages through a ring. Each query has a team of
// warps. They split the key's columns for the scores, add those up in shared memory, and split the value's
// columns for the sums. Decoding has one query, and the cache's bandwidth bounds it. In prefill the tensor cores
// do: Hopper takes four queries with two warps each, which makes two warpgroups, and other cards take two with four.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

// The grid is (items or fewer, ceil(Heads / 16)). A stage holds one page with one query, and else two.
template <int Heads, int Queries, int Stages>
__global__ __launch_bounds__(Queries == 1 ? 128 : 256, 1) void latent_attention(const AttentionArguments a) {
  constexpr int kKey = 576, kValue = 512, kPanels = kKey / 64;
  constexpr bool kByWarpgroup = Queries == 4;
  constexpr int kTeam = kByWarpgroup ? 2 : 4, kSteps = 4 / kTeam, kOwn = kValue / kTeam;
  constexpr int kPages = Queries == 1 ? 1 : 2, kKeys = kPages * kPageSize;
  using Keys = Tile<kKeys>;
  __shared__ float4 shares[Queries][kTeam][kKeys / 8][32];
  const int team = warp_id() % Queries, member = warp_id() / Queries, t = lane_id() % 4;
  const int head = blockIdx.y * 16 + lane_id() / 4;
  const int first_k = 16 * kSteps * member;  // of this warp's columns in each panel
  const bool early = Queries == 1 && a.prefetch;

  start_early_or_wait(early);
  for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
    const Work work = a.work[item];
    if (work.queries == 0) break;
    const int turns = __shfl_sync(kAllLanes, ceil_div(work.end_page - work.first_page, kPages), 0);
    const int query = min(team, work.queries - 1), position = work.position + query;
    const auto stage_of = [](int turn) { return Keys{aligned_shared() + turn % Stages * kKeys * kKey * 2}; };

    // Eight threads copy one key.
    const int line = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    int page_ids = 0;  // lane i holds the page of turn i, 32 turns at a time
    const auto request = [&](int turn) {
      if (turn < turns) {
        const int page = work.first_page + turn * kPages + line / kPageSize;
        if (turn % 32 == 0) page_ids = a.page_table[work.slot][min(page + lane_id() * kPages, work.end_page - 1)];
        if (early && (page + 1) * kPageSize > work.position) wait_for_inputs();  // this step writes that page
        const int64_t key = int64_t(__shfl_sync(kAllLanes, page_ids, turn % 32)) * kPageSize + line % kPageSize;
        const bool filled = page * kPageSize + line % kPageSize < work.position + work.queries;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const uint32_t to = stage_of(turn).at(line, column) + panel * Keys::kPanelBytes;
          copy_async(to, a.cache + key * kKey + column + panel * 64, filled);
        }
      }
      commit_copies();
    };
#pragma unroll 1
    for (int turn = 0; turn < Stages - 1; ++turn) request(turn);
    wait_for_inputs();
    start_next_kernel();

    const bf16* own = a.q + (int64_t(work.token + query) * Heads + head) * kKey + first_k;
    uint4 q[kPanels][kSteps];
#pragma unroll
    for (int i = 0; i < kPanels * kSteps; ++i) {
      q[i / kSteps][i % kSteps] = query_operand(own, Heads % 16 == 0 || head < Heads, own + 8 * kKey,
                                                Heads % 16 == 0 || head + 8 < Heads, i / kSteps * 64 + i % kSteps * 16);
    }

    Softmax softmax;
    float sums[kOwn / 2] = {};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_copies<Stages - 2>();
      if constexpr (kByWarpgroup) fence_async_reads();
      __syncthreads();
      const Keys keys = stage_of(turn), values{keys.base + member * (kOwn / 64) * Keys::kPanelBytes};
      float scores[kKeys / 2] = {};
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Keys part{keys.base + panel * Keys::kPanelBytes};
        if constexpr (!kByWarpgroup) warp_mma<kKeys, false>(scores, q[panel][0], part, first_k);
        if constexpr (kByWarpgroup) start_mma<kKeys, false>(scores, q[panel], part, first_k);
      }
      request(turn + Stages - 1);
      if constexpr (kByWarpgroup) finish_mma<kKeys>(scores);

#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
        shares[team][member][i / 4][lane_id()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      }
      sync_threads(1 + team, 32 * kTeam);
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
#pragma unroll
        for (int other = 1; other < kTeam; ++other) {
          const float4 v = shares[team][member ^ other][i / 4][lane_id()];
          scores[i] += v.x, scores[i + 1] += v.y, scores[i + 2] += v.z, scores[i + 3] += v.w;
        }
      }
      Softmax::mask(scores, work.first_page * kPageSize + turn * kKeys, {position, position}, a.window);
      softmax.weigh(scores, a.scale, sums);
      uint4 weights[kPages];
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        weights[i] = as_operand(scores + 8 * i);
        if constexpr (!kByWarpgroup) warp_mma<kOwn, true>(sums, weights[i], values, 16 * i);
      }
      if constexpr (kByWarpgroup) start_mma<kOwn, true>(sums, weights, values), finish_mma<kOwn>(sums);
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = warp_sum<4>(softmax.total[row]);
      const int own_head = head + 8 * row, first = member * kOwn + 2 * t;
      if (own_head >= Heads || team >= work.queries) continue;
      if (Queries > 1 || work.parts == 1) {
        const float inverse = __fdividef(1.0f, total + fast_exp2(sink_of(a, own_head) - softmax.largest[row]));
        store_row<kOwn>(a.out + (int64_t(work.token + team) * Heads + own_head) * kValue + first, sums + 2 * row,
                        inverse);
      } else {
        float* to = partial_at<Heads, kValue>(a, item, own_head);
#pragma unroll
        for (int i = 0; i < kOwn / 8; ++i) {
          *reinterpret_cast<float2*>(to + first + 8 * i) = {sums[4 * i + 2 * row], sums[4 * i + 2 * row + 1]};
        }
        if (first == 0) to[kValue] = softmax.largest[row], to[kValue + 1] = total;
      }
    }
    __syncthreads();
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

}  // namespace minimoe
