// Paged latent attention: all heads share one 576-wide key, whose first 512 columns are also the value.
//
// A block takes one work item and 16 heads, and streams the item's pages through a ring. Each of its
// queries has a team of four warps. They split the key's columns for the scores, add those up in shared
// memory, and split the value's columns for the sums. The cache's bandwidth bounds it with one team
// (decode), and shared memory's with several (prefill).
#include "include/attention.cuh"

namespace minimoe {

// The grid is (items or fewer, ceil(Heads / 16)). Shared memory: Stages * 18,432 + 1,024 bytes.
template <int Heads, int Teams, int Stages>
__global__ __launch_bounds__(128 * Teams, 1) void latent_attention(const AttentionArguments a) {
  constexpr int kKey = 576, kValue = 512, kSteps = kKey / 64, kOwn = kValue / 4;
  constexpr int kPage = kPageSize * kKey;
  using Page = Tile<kPageSize>;
  __shared__ float4 shares[Teams][4][2][32];
  const int team = warp_id() / 4, warp = warp_id() % 4, t = lane_id() % 4;
  const int first_head = blockIdx.y * 16, head = first_head + lane_id() / 4;
  wait_for_inputs();
  start_next_kernel();

  for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
    const Work work = a.work[item];
    if (work.queries == 0) break;
    const int turns = work.end_page - work.first_page, query = min(team, work.queries - 1);
    const auto stage_of = [](int turn) { return Page{aligned_shared() + turn % Stages * kPage * 2}; };

    int page_ids = 0;  // lane i holds the page of turn i, 32 turns at a time
    const auto request = [&](int turn) {
      if (turn < turns) {
        if (turn % 32 == 0) page_ids = a.page_table[work.slot][work.first_page + min(turn + lane_id(), turns - 1)];
        const int line = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
        const bf16* from = a.cache + int64_t(__shfl_sync(kAllLanes, page_ids, turn % 32)) * kPage + line * kKey + column;
        const bool filled = (work.first_page + turn) * kPageSize + line < work.position + work.queries;
#pragma unroll
        for (int i = 0; i < ceil_div(kSteps, Teams); ++i) {
          const int panel = i * Teams + team;
          if (panel < kSteps) copy_async(stage_of(turn).at(line, column) + panel * Page::kPanelBytes, from + panel * 64, filled);
        }
      }
      commit_copies();
    };
#pragma unroll 1
    for (int turn = 0; turn < Stages - 1; ++turn) request(turn);

    const bf16* own = a.q + (int64_t(work.token + query) * Heads + head) * kKey;
    uint4 q[kSteps];  // warp w has columns 16w to 16w + 15 of each panel
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      q[i] = query_operand(head < Heads ? own : nullptr, head + 8 < Heads ? own + 8 * kKey : nullptr, 64 * i + 16 * warp);
    }

    Softmax softmax;
    float sums[kOwn / 2] = {};
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_copies<Stages - 2>();
      __syncthreads();
      request(turn + Stages - 1);
      const Page page = stage_of(turn);
      float share[8] = {}, scores[8] = {}, decay[2];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) warp_mma<kPageSize, false>(share, q[i], Page{page.base + i * Page::kPanelBytes}, 16 * warp);
      shares[team][warp][0][lane_id()] = {share[0], share[1], share[2], share[3]};
      shares[team][warp][1][lane_id()] = {share[4], share[5], share[6], share[7]};
      sync_threads(1 + team, 128);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 v = shares[team][i / 2][i % 2][lane_id()];
        float* to = scores + i % 2 * 4;
        to[0] += v.x, to[1] += v.y, to[2] += v.z, to[3] += v.w;
      }
      Softmax::mask(scores, (work.first_page + turn) * kPageSize, {work.position + query, work.position + query}, a.window);
      softmax.weigh(scores, a.scale, decay);
      if (__any_sync(kAllLanes, decay[0] != 1.0f || decay[1] != 1.0f)) Softmax::fade(sums, decay);
      warp_mma<kOwn, true>(sums, as_operand(scores), Page{page.base + warp * 2 * Page::kPanelBytes}, 0);
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = warp_sum<4>(softmax.total[row]);
      const int own_head = head + 8 * row, column = warp * kOwn + 2 * t;
      if (own_head >= Heads || team >= work.queries) continue;
      if (Teams > 1 || work.parts == 1) {
        const float inverse = __fdividef(1.0f, total + fast_exp2(sink_of(a, own_head) - softmax.largest[row]));
        uint32_t* to = reinterpret_cast<uint32_t*>(a.out + (int64_t(work.token + team) * Heads + own_head) * kValue + column);
#pragma unroll
        for (int i = 0; i < kOwn / 8; ++i) to[4 * i] = pack_pair(sums[4 * i + 2 * row] * inverse, sums[4 * i + 2 * row + 1] * inverse);
      } else {
        float* to = partial_at<Heads, kValue>(a, item, own_head);
#pragma unroll
        for (int i = 0; i < kOwn / 8; ++i) {
          *reinterpret_cast<float2*>(to + column + 8 * i) = {sums[4 * i + 2 * row], sums[4 * i + 2 * row + 1]};
        }
        if (column == 0) to[kValue] = softmax.largest[row], to[kValue + 1] = total;
      }
    }
    if (Teams == 1 && work.parts > 1) merge_parts<Heads, kValue>(a, work, first_head, min(16, Heads - first_head));
    __syncthreads();
  }
}

}  // namespace minimoe
