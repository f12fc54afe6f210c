// Paged attention for heads that are too wide for one warp: multi-head latent attention (MLA), whose heads all share
// one 576-wide key with the value in its first 512 columns, and grouped heads (GQA) of 256 and 512.
//
// A block takes one work item and one KV head, and streams the item's pages through a ring. The rows of its products
// are (query, head) pairs, and each 16 of them have a team of warps. Those split the key's columns for the scores, add
// them up in shared memory, and split the value's columns for the sums. Decoding has one team, and the cache's
// bandwidth bounds it. In prefill the tensor cores do: Hopper takes four teams of two warps, which makes two
// warpgroups, and other cards take two teams of four.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

// A stage holds `Pages` pages. Values lie within the keys if they are narrower, and else beside them. `Kind` is
// one of `Items`.
template <int Heads, int KvHeads, int Key, int Value, int Teams, int Pages, int Stages, int Kind, class Entry>
__device__ __forceinline__ void attend_wide(const AttentionArguments& a) {
  constexpr bool kLatent = Value < Key, kByWarpgroup = Teams == 4;
  constexpr int kGqa = Heads / KvHeads, kOwnHeads = kGqa <= 16 * Teams ? kGqa : 16, kSlices = ceil_div(kGqa, kOwnHeads);
  constexpr int kPanels = Key / 64, kStagePanels = kLatent ? kPanels : 2 * kPanels, kKeys = Pages * kPageSize;
  constexpr int kTeam = kByWarpgroup ? 2 : 4, kSteps = 4 / kTeam, kOwn = Value / kTeam;
  constexpr int kCopiers = Teams * kTeam * 4 / kKeys;  // runs of eight threads that share one key's panels
  constexpr int kSpacing = Kind == kPrefixes ? 0 : 1;  // of the queries' positions
  using Keys = Tile<kKeys>;
  __shared__ float4 shares[Teams][kTeam][kKeys / 8][32];
  const int team = warp_id() % Teams, member = warp_id() / Teams, t = lane_id() % 4;
  const int kv_head = blockIdx.y / kSlices, first_k = 16 * kSteps * member;  // this warp's columns in each panel
  int upper = 16 * team + lane_id() / 4;                                     // the first of this thread's two rows
  const auto query_of = [&](int row) { return (upper + 8 * row) / kOwnHeads; };
  const auto head_of = [&](int row) {  // among those of the KV head
    return int(blockIdx.y % kSlices) * kOwnHeads + (upper + 8 * row) % kOwnHeads;
  };
  const bool early = (Teams == 1 || Kind == kPrefixes) && a.prefetch;

  start_early_or_wait(early);
  for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
    const Work work = a.work[item];
    if (work.queries == 0) break;
    const auto again = [&] { return Kind == kSegments ? a.work[item] : work; };  // where registers are short
    const int first_page = Kind == kSegments ? work.first_page / Pages * Pages : work.first_page;
    const int turns = __shfl_sync(kAllLanes, ceil_div(work.end_page - first_page, Pages), 0);
    const auto stage_of = [](int turn) {
      return Keys{aligned_shared() + turn % Stages * kStagePanels * Keys::kPanelBytes};
    };
    const auto is_real = [&](int row) { return query_of(row) < work.queries && head_of(row) < kGqa; };

    // Fill the ring. Eight threads copy one panel of one key.
    const int line = threadIdx.x / 8 % kKeys, copier = threadIdx.x / 8 / kKeys, column = threadIdx.x % 8 * 8;
    int page_ids = 0;  // lane i holds the page of turn i, 32 turns at a time
    const auto request = [&](int turn) {
      if (turn < turns) {
        const int page = first_page + turn * Pages + line / kPageSize;
        if (turn % 32 == 0) page_ids = a.page_table[again().slot][min(page + lane_id() * Pages, again().end_page - 1)];
        const int newest = work.position + kSpacing * (work.queries - 1);
        if (early && (page + 1) * kPageSize + a.row_tokens > newest + 1) wait_for_inputs();  // this step may write it
        const int64_t plane =
            int64_t(__shfl_sync(kAllLanes, page_ids, turn % 32)) * (kLatent ? 1 : 2 * KvHeads) + kv_head;
        const Entry* from =
            static_cast<const Entry*>(a.cache) + (plane * kPageSize + line % kPageSize) * Key + copier * 64 + column;
        const uint32_t to = stage_of(turn).at(line, column) + copier * Keys::kPanelBytes;
        const bool filled = page * kPageSize + line % kPageSize <= newest &&
                            (Kind != kSegments || turn > 0 || page >= again().first_page);
#pragma unroll
        for (int panel = 0; panel < kStagePanels; panel += kCopiers) {
          const int offset = panel / kPanels * KvHeads * kPageSize * Key + panel % kPanels * 64;
          request_entries(to + panel * Keys::kPanelBytes, from + offset, filled);
        }
      }
      commit_copies();
    };
#pragma unroll 1
    for (int turn = 0; turn < Stages - 1; ++turn) request(turn);
    wait_for_inputs();
    start_next_kernel();

    // This warp's columns of the queries stay in registers.
    const auto query_at = [&](int row) {
      return a.q + (int64_t(work.token + query_of(row)) * Heads + kv_head * kGqa + head_of(row)) * Key + first_k;
    };
    uint4 q[kPanels][kSteps];
#pragma unroll
    for (int i = 0; i < kPanels * kSteps; ++i) {
      q[i / kSteps][i % kSteps] =
          query_operand(query_at(0), is_real(0), query_at(1), is_real(1), i / kSteps * 64 + i % kSteps * 16);
    }
    // Joining segments takes a few registers, so the last of them are then parked in shared memory between turns.
    constexpr int kParked = kLatent && kByWarpgroup && Kind == kSegments ? 2 * kSteps : 0;
    __shared__ uint4 parked[kParked ? 256 * kParked : 1];
    const auto parked_at = [&](int i) { return shared_address(parked + 256 * i + threadIdx.x); };
#pragma unroll
    for (int i = 0; i < kParked; ++i) store16(parked_at(i), q[kPanels - 1 - i / kSteps][i % kSteps]);

    // A decode row starts from what the pages that it has in common with others gave.
    Softmax softmax;
    float sums[kOwn / 2] = {};
#pragma unroll 1
    for (int part = 0; Teams == 1 && part < work.prefix.parts; ++part) {
#pragma unroll
      for (int row = 0; row < (kGqa > 8 ? 2 : 1); ++row) {
        const float* from = partial_at<Heads, Value>(a.prefix_partials, work.prefix.first_part + part,
                                                     kv_head * kGqa + min(head_of(row), kGqa - 1));
        absorb_partial<Value>(from, member * kOwn + 2 * t, row, softmax, sums);
      }
    }

    Segments<Kind == kSegments, 256> segments(a, __shfl_sync(kAllLanes, first_page, 0) * kPageSize);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      // Its share of the scores.
      wait_for_copies<Stages - 2>();
      if constexpr (kIsFp8<Entry>) {
        const uint32_t own = stage_of(turn).at(line, column) + copier * Keys::kPanelBytes;
        widen_entries<kStagePanels / kCopiers>([&](int i) { return own + i * kCopiers * Keys::kPanelBytes; });
      }
      if constexpr (kByWarpgroup) fence_async_reads();
      __syncthreads();
      const Keys keys = stage_of(turn);
      const Keys values{keys.base + (kStagePanels - kPanels + member * (kOwn / 64)) * Keys::kPanelBytes};
      float scores[kKeys / 2] = {};
#pragma unroll
      for (int i = 0; i < kParked; ++i) q[kPanels - 1 - i / kSteps][i % kSteps] = load16(parked_at(i));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Keys part{keys.base + panel * Keys::kPanelBytes};
        if constexpr (!kByWarpgroup) warp_mma<kKeys, false>(scores, q[panel][0], part, first_k);
        if constexpr (kByWarpgroup) start_mma<kKeys, false>(scores, q[panel], part, first_k);
      }
      if constexpr (!kByWarpgroup) request(turn + Stages - 1);
      if constexpr (kByWarpgroup) finish_mma<kKeys>(scores), pin_sums<kOwn>(sums);

      // The team adds its shares up. A partial result holds one warp's maximum for all, so where `weigh` has slack they
      // must all get the same bits: four of them add in pairs.
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
        shares[team][member][i / 4][lane_id()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      }
      kByWarpgroup ? __syncthreads() : sync_threads(1 + team, 32 * kTeam);
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
        const auto share = [&](int other) { return shares[team][member ^ other][i / 4][lane_id()]; };
        const auto add = [&](const float4& v) {
          scores[i] += v.x, scores[i + 1] += v.y, scores[i + 2] += v.z, scores[i + 3] += v.w;
        };
        add(share(1));
        if constexpr (kTeam == 4) {
          const float4 v = share(2), w = share(3);
          add({v.x + w.x, v.y + w.y, v.z + w.z, v.w + w.w});
        }
      }

      // The softmax, and this warp's columns of the values.
      const int key = first_page * kPageSize + turn * kKeys;
      const bool all_seen = key + kKeys - 1 <= work.position && work.position + work.queries - key <= a.window;
      if (!all_seen)
        Softmax::mask(scores, key, {work.position + kSpacing * query_of(0), work.position + kSpacing * query_of(1)},
                      a.window);
      softmax.weigh<Teams == 1 ? 0 : 8>(scores, a.scale, sums);
      uint4 weights[Pages];
#pragma unroll
      for (int i = 0; i < Pages; ++i) {
        weights[i] = as_operand(scores + 8 * i);
        if constexpr (!kByWarpgroup) warp_mma<kOwn, true>(sums, weights[i], values, 16 * i);
      }
      // A warpgroup's product runs on behind the next request, and into the next turn.
      if constexpr (kByWarpgroup) start_mma<kOwn, true>(sums, weights, values), request(turn + Stages - 1);
      if (segments.ends_at(key + kKeys, turn + 1 == turns)) {
        if constexpr (kByWarpgroup) finish_mma<kOwn>(sums);
        segments.close(a, turn + 1 == turns, softmax, sums);
      }
    }

    if constexpr (kByWarpgroup) finish_mma<kOwn>(sums);

    // Store the outputs or, for a row that was cut or for common pages, this part's sums.
    const Work done = again();
    if constexpr (kParked > 0) asm volatile("" : "+r"(upper));  // or addresses are worked out early, and spilled
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = warp_sum<4>(softmax.total[row]);
      const int head = kv_head * kGqa + head_of(row), first = member * kOwn + 2 * t;
      if (query_of(row) >= done.queries || head_of(row) >= kGqa) continue;
      if (Kind != kPrefixes && ((Teams > 1 && Kind == kRows) || done.parts == 1)) {
        const float inverse = __fdividef(a.value_scale, total + fast_exp2(sink_of(a, head) - softmax.largest[row]));
        store_row<Heads * Value, kOwn>(a, done.token + query_of(row), head * Value + first, sums + 2 * row, inverse);
      } else {
        float* all = Kind == kPrefixes ? a.prefix_partials : a.partials;
        float* to = partial_at<Heads, Value>(all, done.first_part + query_of(row) * done.parts, head);
        store_partial<Value, kOwn>(to, first, sums + 2 * row, softmax.largest[row], total);
      }
    }
    __syncthreads();
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

// For both, the grid is (items or fewer, KV heads * slices). Shared memory: the stages, and 1,024 bytes.
template <int Heads, int Teams, int Stages, int Kind = kRows, class Entry = bf16>
__global__ __launch_bounds__(Teams == 1 ? 128 : 256, 1) void latent_attention(const AttentionArguments a) {
  attend_wide<Heads, 1, 576, 512, Teams, Teams == 1 ? 1 : 2, Stages, Kind, Entry>(a);
}

template <int Heads, int KvHeads, int Dim, int Teams, int Pages, int Stages, int Kind = kRows, class Entry = bf16>
__global__ __launch_bounds__(Teams == 1 ? 128 : 256,
                             Teams == 1 && Dim == 256 ? 3 : 1) void wide_attention(const AttentionArguments a) {
  attend_wide<Heads, KvHeads, Dim, Dim, Teams, Pages, Stages, Kind, Entry>(a);
}

}  // namespace minimoe
