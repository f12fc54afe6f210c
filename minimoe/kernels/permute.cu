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
  wait_for_inputs();
  start_next_kernel();
  order_chunk<Experts, kOrderChunk>(experts, count, k, first, blockIdx.x, histograms, order);
}

// A warp reads `Parts` words a lane of one token's row, and writes them to each of its `k` places. The grid is
// (tokens / Warps, pieces of a row). Large blocks make the card read and write in long bursts.
template <class Word, int Parts, int Warps>
__global__ __launch_bounds__(32 * Warps, 32 / Warps) void spread_rows(Rows<const Word> x, const int* rows, int tokens,
                                                                      int k, int words, Rows<Word> out) {
  const int token = blockIdx.x * Warps + warp_id(), first = blockIdx.y * Parts * 32 + lane_id();
  if (token >= tokens) return;
  Word loaded[Parts];  // x is older than the sort before this kernel
#pragma unroll
  for (int part = 0; part < Parts; ++part) loaded[part] = x[token][min(first + 32 * part, words - 1)];
  wait_for_inputs();
  start_next_kernel();
  for (int choice = 0; choice < k; ++choice) {
    const int row = rows[token * k + choice];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      if (row >= 0 && first + 32 * part < words) out[row][first + 32 * part] = loaded[part];
    }
  }
}

#if MINIMOE_HOPPER
template <class Word, int Parts, int Warps>
__global__ __launch_bounds__(32 * Warps) void spread_bulk(Rows<const Word> x, const int* rows, int tokens, int k,
                                                          int words, Rows<Word> out) {
  extern __shared__ uint4 staged[];
  const int token = blockIdx.x * Warps + warp_id();
  if (token >= tokens) return;
  const uint32_t at = shared_address(staged) + warp_id() * words * 16;
  for (int i = lane_id(); i < words; i += 32) copy_async(at + 16 * i, x[token] + i, true, l2_policy(true));
  commit_copies();
  wait_for_inputs();
  start_next_kernel();
  const int place = lane_id() < k ? rows[token * k + lane_id()] : -1;
  wait_for_copies<0>();
  fence_for_wgmma();
  __syncwarp();
  if (place >= 0) {
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3; cp.async.bulk.commit_group; "
        "cp.async.bulk.wait_group.read 0;" ::"l"(out[place]),
        "r"(at), "r"(words * 16), "l"(l2_policy(Parts))
        : "memory");
  }
}
#endif

}  // namespace minimoe
