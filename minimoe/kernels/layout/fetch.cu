// Brings the experts that a step needs from host memory into a cache on the GPU, which keeps the most recently used.
//
// The cache's state is a queue of all experts by recency, of which the first `slots` are cached. A step moves those
// that it needs to the front, in their order, so its hits come before its misses and are never evicted. Each block
// works out the same new queue, with a thread for each expert, and so knows what to copy with no launch in between.
// The link to the host bounds the copy: a few blocks fill it, and leave the other SMs to the layer before.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

struct ExpertCache {
  uint8_t* pool;
  const uint8_t* home;  // [experts, bytes], in pinned host memory
  int* queue;           // [experts]
  int64_t* places;      // [experts]: the byte of `pool` at which each starts
  uint64_t* counts;     // hits, misses, and the blocks that have read the tables
  int64_t bytes;        // of one expert
  int64_t overflow;     // the byte of `pool` from which misses lie that get no slot
  int experts, slots;
};

// How many threads before this one in the block have `flag`, and how many in all.
template <int Warps>
__device__ int2 count_flags(bool flag) {
  __shared__ int found[Warps];
  const int warp = warp_id();  // a shuffle, so all lanes must call it
  const uint32_t lanes = __ballot_sync(kAllLanes, flag);
  if (lane_id() == 0) found[warp] = __popc(lanes);
  __syncthreads();
  const int own = lane_id() < Warps ? found[lane_id()] : 0;
  const int earlier = __reduce_add_sync(kAllLanes, lane_id() < warp ? own : 0);
  return {earlier + __popc(lanes & ((1u << lane_id()) - 1)), __reduce_add_sync(kAllLanes, own)};
}

// An expert is needed if it has rows in `offsets`, or if that is null. A thread has `Depth` loads in flight.
template <int Warps, int Depth>
__global__ __launch_bounds__(32 * Warps) void fetch_experts(const ExpertCache c, const int* offsets) {
  __shared__ int missed[32 * Warps];
  __shared__ int64_t targets[32 * Warps];
  wait_for_inputs();
  start_next_kernel();

  // Each thread takes the expert of one rank in the queue, and finds its new rank.
  const int rank = threadIdx.x;
  const bool exists = rank < c.experts, cached = rank < c.slots;
  const int expert = exists ? __ldcg(c.queue + rank) : 0;
  const int64_t place = __ldcg(c.places + expert);
  const bool needed = exists && (!offsets || __ldcg(offsets + expert + 1) > __ldcg(offsets + expert));
  const auto [needed_before, all_needed] = count_flags<Warps>(needed);
  const int hits = __syncthreads_count(needed && cached), misses = all_needed - hits;
  const int new_rank = needed ? needed_before : all_needed + rank - needed_before;

  // Experts that drop out of the slots hand them to the first misses. The other misses go to the overflow.
  const bool misses_cache = needed && !cached;
  if (cached && new_rank >= c.slots) targets[new_rank - max(all_needed, c.slots)] = place;
  if (misses_cache) missed[new_rank - hits] = expert;
  if (misses_cache && new_rank >= c.slots) targets[new_rank - hits] = c.overflow + (new_rank - c.slots) * c.bytes;

  // The last block to have read the tables writes them.
  if (last_to_arrive(reinterpret_cast<int*>(c.counts + 2), gridDim.x)) {
    if (exists) c.queue[new_rank] = expert;
    if (misses_cache) c.places[expert] = targets[new_rank - hits];
    if (rank < 2) c.counts[rank] += rank == 0 ? hits : misses;
  }

  // All warps take pieces of the misses in turn.
  constexpr int kPiece = 32 * Depth;
  const int words = c.bytes / sizeof(uint4), pieces = ceil_div(words, kPiece);
  for (int piece = blockIdx.x * Warps + warp_id(); piece < misses * pieces; piece += gridDim.x * Warps) {
    const int miss = piece / pieces, first = piece % pieces * kPiece + lane_id();
    const uint4* from = reinterpret_cast<const uint4*>(c.home + missed[miss] * c.bytes);
    uint4* to = reinterpret_cast<uint4*>(c.pool + targets[miss]);
    uint4 held[Depth];
#pragma unroll
    for (int i = 0; i < Depth; ++i) held[i] = __ldcs(from + min(first + 32 * i, words - 1));
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      if (first + 32 * i < words) to[first + 32 * i] = held[i];
    }
  }
}

}  // namespace minimoe
