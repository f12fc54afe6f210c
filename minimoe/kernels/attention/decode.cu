// Paged attention for rows of one token, with grouped heads (GQA) of up to 128.
//
// A block takes one part of a row and one KV head, whose query heads (16 at most) are the rows of its
// products, so the cache is read once. Each of four warps streams every fourth page through a ring of its
// own. The warps are merged in shared memory, and a row's parts by merge.cu. The cache's bandwidth
// bounds it.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

// The grid is (items or fewer, KvHeads * ceil(Heads / KvHeads / 16)). Shared memory: 4 * Stages * 64 * Dim + 1,024
// bytes.
template <int Heads, int KvHeads, int Dim, int Stages, class Entry = bf16>
__global__ __launch_bounds__(128) void decode_attention(const AttentionArguments a) {
  constexpr int kGqa = Heads / KvHeads, kSlices = ceil_div(kGqa, 16);
  constexpr int kPlane = kPageSize * Dim, kStageBytes = 4 * kPlane;
  using Page = Tile<kPageSize>;
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
  const int kv_head = blockIdx.y / kSlices, first_head = kv_head * kGqa + blockIdx.y % kSlices * 16;
  const int heads = min(16, (kv_head + 1) * kGqa - first_head);
  const uint32_t ring = aligned_shared() + warp * Stages * kStageBytes;

  start_early_or_wait(a.prefetch);
  for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
    const Work work = a.work[item];
    if (work.queries == 0) break;
    const int first_page = work.first_page + warp, turns = ceil_div(work.end_page - first_page, 4);

    // Fill the ring with what earlier steps cached.
    int page_ids = 0;  // lane i holds the page of turn i, 32 turns at a time
    const auto request = [&](int turn, int stage) {
      if (turn < turns) {
        if (turn % 32 == 0) page_ids = a.page_table[work.slot][first_page + 4 * min(turn + lane_id(), turns - 1)];
        const int64_t page = __shfl_sync(kAllLanes, page_ids, turn % 32);
        const int filled = work.position + 1 - (first_page + 4 * turn) * kPageSize;
        if (filled <= kPageSize) wait_for_inputs();  // only the last page is written in this step
        const Entry* keys = static_cast<const Entry*>(a.cache) + (page * 2 * KvHeads + kv_head) * kPlane;
#pragma unroll
        for (int i = 0; i < kPlane / 256; ++i) {
          const int at = i * 256 + lane_id() * 8;
          const uint32_t to = Page{ring + stage * kStageBytes}.at(at / Dim, at % Dim);
          request_entries(to, keys + at, at / Dim < filled);
          request_entries(to + 2 * kPlane, keys + KvHeads * kPlane + at, at / Dim < filled);
        }
      }
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < Stages; ++stage) request(stage, stage);
    const float sink = sink_of(a, first_head + min(lane_id(), heads - 1));
    wait_for_inputs();
    start_next_kernel();

    // The queries stay in registers.
    const bf16* query = a.q + (int64_t(work.token) * Heads + first_head + g) * Dim;
    uint4 q[Dim / 16];
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) {
      q[i] = query_operand(query, g < heads, query + 8 * Dim, kGqa > 8 && g + 8 < heads, 16 * i);
    }

    // Start from what the pages that the row has in common with others gave.
    Softmax softmax;
    float sums[Dim / 2] = {};
#pragma unroll 1
    for (int part = warp; part < work.prefix.parts; part += 4) {
#pragma unroll
      for (int row = 0; row < (kGqa > 8 ? 2 : 1); ++row) {
        const int head = first_head + min(g + 8 * row, heads - 1);
        absorb_partial<Dim>(partial_at<Heads, Dim>(a.prefix_partials, work.prefix.first_part + part, head), 2 * t, row,
                            softmax, sums);
      }
    }

    // For each page: scores, the online softmax, and the values.
    for (int turn = 0, stage = 0; turn < turns; ++turn, stage = stage + 1 == Stages ? 0 : stage + 1) {
      wait_for_copies<Stages - 1>();
      const Page keys{ring + stage * kStageBytes}, values{keys.base + 2 * kPlane};
      if constexpr (kIsFp8<Entry>) {
        widen_entries<kPlane / 128>([&](int i) {
          const int at = i / 2 * 256 + lane_id() * 8;
          return keys.at(at / Dim, at % Dim) + i % 2 * 2 * kPlane;
        });
      }
      __syncwarp();
      float scores[8] = {};
#pragma unroll
      for (int i = 0; i < Dim / 16; ++i) warp_mma<kPageSize, false>(scores, q[i], keys, 16 * i);
      Softmax::mask(scores, (first_page + 4 * turn) * kPageSize, {work.position, work.position}, a.window);
      softmax.weigh(scores, a.scale, sums);
      warp_mma<Dim, true>(sums, as_operand(scores), values, 0);
      __syncwarp();
      request(turn + Stages, stage);
    }

    // Each warp leaves [head][sums, maximum, total] in its own ring.
    const auto left_by = [&](int warp, int head) {
      return shared_pointer<float>(aligned_shared() + warp * Stages * kStageBytes) + head * (Dim + 8);
    };
#pragma unroll
    for (int row = 0; row < (kGqa > 8 ? 2 : 1); ++row) {
      const float total = warp_sum<4>(softmax.total[row]);
      store_partial<Dim, Dim>(left_by(warp, g + 8 * row), 2 * t, sums + 2 * row, softmax.largest[row], total);
    }
    if (warp == 0 && lane_id() < heads) left_by(0, lane_id())[Dim + 2] = sink;
    __syncthreads();

    // Merge the warps, into the output or into this part's sums.
    for (int i = threadIdx.x; i < heads * Dim / 4; i += 128) {
      const int head = i / (Dim / 4), column = i % (Dim / 4) * 4;
      Partial part;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float* from = left_by(w, head);
        part.add({*reinterpret_cast<const float4*>(from + column), from[Dim], from[Dim + 1]});
      }
      if (work.parts == 1) {
        part.finish<Heads * Dim>(a, work.token, (first_head + head) * Dim + column, left_by(0, head)[Dim + 2]);
      } else {
        float* to = partial_at<Heads, Dim>(a.partials, item, first_head + head);
        *reinterpret_cast<float4*>(to + column) = part.sums;
        if (column == 0) to[Dim] = part.largest, to[Dim + 1] = part.total;
      }
    }
    __syncthreads();
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

}  // namespace minimoe
