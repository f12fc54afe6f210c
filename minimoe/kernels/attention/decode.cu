// Paged attention for rows of one token or a few, with grouped heads (GQA) of up to 128.
//
// A block takes one part of a row and one KV head, whose (query, head) pairs, 16 at most, are the rows of its
// products, so the cache is read once. Its four warps take the pages in turn, each through a ring of its own. They are
// merged in shared memory, and a row's parts by merge.cu. With rows enough to fill the card, a smaller team of warps
// takes a KV head, and a block several: its rings then stay full for longer. The cache's bandwidth bounds it.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

// The grid is (items or fewer, KvHeads * ceil(Heads / KvHeads / 16) * Team / 4). Shared memory: 4 * Stages * 64 * Dim +
// 1,024 bytes. An item has up to `Queries`. Other cards than Hopper have room for few blocks, so ptxas need not save
// registers there.
template <int Heads, int KvHeads, int Dim, int Stages, class Entry = bf16, int Queries = 1, int Team = 4>
__global__ __launch_bounds__(128, kHopper ? 0 : 1) void decode_attention(const AttentionArguments a) {
  constexpr int kGqa = Heads / KvHeads, kSlices = ceil_div(kGqa, 16), kHalves = kGqa * Queries > 8 ? 2 : 1;
  constexpr int kPlane = kPageSize * Dim, kStageBytes = 4 * kPlane;
  using Page = Tile<kPageSize>;
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
  const int member = Team == 4 ? warp : warp % Team, leader = warp - member, slice = (4 * blockIdx.y + leader) / Team;
  const int kv_head = slice / kSlices, first_head = kv_head * kGqa + slice % kSlices * 16;
  const int heads = min(16, (kv_head + 1) * kGqa - first_head);
  const auto query_of = [](int row) { return Queries > 1 ? row / kGqa : 0; };
  const auto head_of = [&](int row) { return first_head + (Queries > 1 ? row % kGqa : row); };
  const uint32_t ring = aligned_shared() + warp * Stages * kStageBytes;

  start_early_or_wait(a.prefetch);
  for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
    const Work work = a.work[item];
    if (work.queries == 0) break;
    const int first_page = work.first_page + member, turns = ceil_div(work.end_page - first_page, Team);
    const int rows = Queries > 1 ? work.queries * kGqa : heads;

    // Fill the ring with what earlier steps cached.
    int page_ids = 0;  // lane i holds the page of turn i, 32 turns at a time
    const auto request = [&](int turn, int stage) {
      if (turn < turns) {
        if (turn % 32 == 0) page_ids = a.page_table[work.slot][first_page + Team * min(turn + lane_id(), turns - 1)];
        const int64_t page = __shfl_sync(kAllLanes, page_ids, turn % 32);
        const int filled = work.position + work.queries - (first_page + Team * turn) * kPageSize;
        if (filled < kPageSize + a.row_tokens) wait_for_inputs();  // this step may write that page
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
    const float sink = sink_of(a, head_of(min(lane_id(), rows - 1)));
    wait_for_inputs();
    start_next_kernel();

    // The queries stay in registers.
    const auto query = [&](int row) {
      return a.q + (int64_t(work.token + query_of(row)) * Heads + head_of(row)) * Dim;
    };
    uint4 q[Dim / 16];
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) {
      q[i] = query_operand(query(g), g < rows, query(g + 8), kHalves > 1 && g + 8 < rows, 16 * i);
    }

    // Start from what the pages that the row has in common with others gave.
    Softmax softmax;
    float sums[Dim / 2] = {};
#pragma unroll 1
    for (int part = member; part < work.prefix.parts; part += Team) {
#pragma unroll
      for (int row = 0; row < kHalves; ++row) {
        const int head = head_of(min(g + 8 * row, rows - 1));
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
      Softmax::mask(scores, (first_page + Team * turn) * kPageSize,
                    {work.position + query_of(g), work.position + query_of(g + 8)}, a.window);
      softmax.weigh(scores, a.scale, sums);
      warp_mma<Dim, true>(sums, as_operand(scores), values, 0);
      __syncwarp();
      request(turn + Stages, stage);
    }

    // Each warp leaves [row][sums, maximum, total] in its own ring.
    const auto left_by = [&](int warp, int row) {
      return shared_pointer<float>(aligned_shared() + warp * Stages * kStageBytes) + row * (Dim + 8);
    };
#pragma unroll
    for (int row = 0; row < kHalves; ++row) {
      const float total = warp_sum<4>(softmax.total[row]);
      store_partial<Dim, Dim>(left_by(warp, g + 8 * row), 2 * t, sums + 2 * row, softmax.largest[row], total);
    }
    if (member == 0 && lane_id() < rows) left_by(warp, lane_id())[Dim + 2] = sink;
    __syncthreads();

    // Merge the team, into the output or into this part's sums.
    for (int i = threadIdx.x % (32 * Team); i < rows * Dim / 4; i += 32 * Team) {
      const int row = i / (Dim / 4), column = i % (Dim / 4) * 4;
      Partial part;
#pragma unroll
      for (int w = 0; w < Team; ++w) {
        const float* from = left_by(leader + w, row);
        part.add({*reinterpret_cast<const float4*>(from + column), from[Dim], from[Dim + 1]});
      }
      if (work.parts == 1) {
        part.finish<Heads * Dim>(a, work.token + query_of(row), head_of(row) * Dim + column,
                                 left_by(leader, row)[Dim + 2]);
      } else {
        float* to = partial_at<Heads, Dim>(a.partials, work.first_part + query_of(row) * work.parts, head_of(row));
        *reinterpret_cast<float4*>(to + column) = part.sums;
        if (column == 0) to[Dim] = part.largest, to[Dim + 1] = part.total;
      }
    }
    __syncthreads();
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

}  // namespace minimoe
