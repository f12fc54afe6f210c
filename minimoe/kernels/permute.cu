// Sorts tokens' choices by expert, and copies the tokens' rows into that order.
//
// The sort is a counting sort over chunks of 1,024 choices, one block each: one kernel counts, and a second
// places. A single chunk needs only the second. Latency bounds the sort, and memory bandwidth the copy.
#include "include/order.cuh"

namespace minimoe {

template <int Experts>
__global__ __launch_bounds__(kOrderChunk) void count_choices(const int* experts, int count, int first, int* histograms) {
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

// One block reads one token's row once, in `words` words, and writes it to each of its `k` places.
template <class Word>
__global__ void spread_rows(Rows<const Word> x, const int* rows, int k, int words, Rows<Word> out) {
  wait_for_inputs();
  start_next_kernel();
  const int* places = rows + blockIdx.x * k;
  for (int i = threadIdx.x; i < words; i += blockDim.x) {
    const Word word = x[blockIdx.x][i];
#pragma unroll 4
    for (int choice = 0; choice < k; ++choice) {
      const int row = places[choice];
      if (row >= 0) out[row][i] = word;
    }
  }
}

}  // namespace minimoe
