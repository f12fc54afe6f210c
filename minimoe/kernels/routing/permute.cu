// Sorts tokens' choices by expert, and copies the tokens' rows into that order.
//
// The sort is a counting sort over chunks of 1,024 choices, one block each: one kernel counts, and a second
// places. A single chunk needs only the second. Latency bounds the sort, and memory bandwidth the copy.
#pragma once

#include "../include/order.cuh"
#include "../include/pipeline.cuh"

namespace minimoe {

template <int Experts>
__global__ __launch_bounds__(kOrderChunk) void count_choices(const int* experts, int count, int first,
                                                             int* histograms) {
  __shared__ int found[Experts];
  const int at = blockIdx.x * kOrderChunk + threadIdx.x;
  if (threadIdx.x < Experts) found[threadIdx.x] = 0;
  __syncthreads();
  wait_for_inputs();
  start_next_kernel();
  const unsigned expert = at < count ? experts[at] - first : -1;
  if (expert < Experts) atomicAdd(found + expert, 1);
  __syncthreads();
  if (threadIdx.x < Experts) histograms[blockIdx.x * Experts + threadIdx.x] = found[threadIdx.x];
}

template <int Experts>
__global__ __launch_bounds__(kOrderChunk) void order_rows(const int* experts, int count, int k, int first,
                                                          const int* histograms, RowOrder order) {
  if (!histograms) wait_for_inputs();  // else `count_choices` has waited for all that came before
  start_next_kernel();
  order_chunk<Experts, kOrderChunk>(experts, count, k, first, blockIdx.x, histograms, order);
}

// A block reads up to `Words` words of each of `run` tokens' rows, and then writes them to their `k` places: memory
// is faster the less often it turns between the two. The kernel follows the sort, which is younger than x, so x is
// read while that still runs. The grid is (runs, pieces of a row). Shared memory: `run * Words` words.
template <class Word, int Words>
__global__ __launch_bounds__(128, 2) void spread_rows(Rows<const Word> x, const int* rows, int tokens, int run, int k,
                                                      int width, Rows<Word> out) {
  constexpr bool kBulk = kHopper && sizeof(Word) == 16;  // TMA moves whole rows
  constexpr int kTeam = kBulk ? 1 : 32;                  // threads that write one row
  extern __shared__ __align__(128) uint4 staging[];
  __shared__ Ring<1>::Barriers barriers;
  Word* staged = reinterpret_cast<Word*>(staging);
  const int first_token = blockIdx.x * run, count = min(run, tokens - first_token);
  const int first = blockIdx.y * Words, words = min(Words, width - first);
  const Ring<1> ring(barriers);
  if (threadIdx.x == 0) barriers.init(128, 128);
  __syncthreads();

  // Read the rows.
  for (int token = warp_id(); token < count; token += 4) {
    const Word* from = x[first_token + token] + first;
    if constexpr (kBulk) {
      ring.copy_by_warp(shared_address(staged + token * Words), reinterpret_cast<const uint8_t*>(from), 16 * words,
                        l2_policy(false));
    } else {
      for (int i = lane_id(); i < words; i += 32) staged[token * Words + i] = from[i];
    }
  }
  kBulk ? ring.publish_copied() : __syncthreads();
  wait_for_inputs();
  start_next_kernel();

  // Write each to its choices' places.
  for (int choice = threadIdx.x / kTeam; choice < count * k; choice += 128 / kTeam) {
    const int row = rows[first_token * k + choice];
    const Word* from = staged + choice / k * Words;
    if constexpr (kBulk) {
      ring.wait();
      if (row >= 0) store_bulk(out[row] + first, shared_address(from), 16 * words);
    } else if (row >= 0) {
      for (int i = lane_id(); i < words; i += 32) out[row][first + i] = from[i];
    }
  }
  if constexpr (kBulk) ring.wait();  // even with no choices, the block must outlast its loads
}

}  // namespace minimoe
