// Sorts tokens' choices by expert, and copies the tokens' rows into that order.
//
// The sort is a counting sort over chunks of 1,024 choices, one block each: one kernel counts, and a second
// places. A single chunk needs only the second. Latency bounds the sort, and memory bandwidth the copy.
#include "include/order.cuh"
#include "include/pipeline.cuh"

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

// A warp reads up to `Words` words of one token's row, and writes them to each of its `k` places. A block's warps
// all read before any writes, since memory is faster the less often it turns between the two. The kernel follows
// the sort, which is younger than x, so x is read while that still runs.
//
// The grid is (blocks of tokens, pieces of a row). Shared memory: `Words` words for each warp.
template <class Word, int Words>
__global__ __launch_bounds__(1024) void spread_rows(Rows<const Word> x, const int* rows, int tokens, int k, int width,
                                                    Rows<Word> out) {
  constexpr bool kBulk = kHopper && sizeof(Word) == 16;  // whole lines at a time make for faster writes
  extern __shared__ __align__(128) uint4 staging[];
  Word* staged = reinterpret_cast<Word*>(staging) + warp_id() * Words;
  const int token = blockIdx.x * (blockDim.x / 32) + warp_id();
  const int first = blockIdx.y * Words, words = token < tokens ? min(Words, width - first) : 0;
  const Word* from = x[token] + first;
  if constexpr (kBulk) {
    for (int i = lane_id(); i < words; i += 32) copy_async(shared_address(staged + i), from + i);
    commit_copies();
    wait_for_copies<0>();
    fence_async_reads();
  } else {
    for (int i = lane_id(); i < words; i += 32) staged[i] = from[i];
  }
  __syncthreads();
  wait_for_inputs();
  start_next_kernel();
  if (token >= tokens) return;

  for (int choice = kBulk ? lane_id() : 0; choice < k; choice += kBulk ? 32 : 1) {
    const int row = rows[token * k + choice];
    if (row < 0) continue;
    if constexpr (kBulk) {
      store_bulk(out[row] + first, shared_address(staged), 16 * words);
    } else {
      for (int i = lane_id(); i < words; i += 32) out[row][first + i] = staged[i];
    }
  }
}

}  // namespace minimoe
