// RMSNorm, alone or after the sums that feed it: a residual, and a token's weighted expert rows.
//
// One block takes one token and keeps its row in registers, so each byte moves once. Memory
// bandwidth bounds it at many tokens, and the latency of its loads at few.
#include "include/residual.cuh"

namespace minimoe {

// y = norm(x). With `Add`: sum = residual + scale * x, and y = norm(sum); `residual` may be null.
template <class T, class W, int Width, int Lanes, int Threads, bool Add>
__global__ __launch_bounds__(Threads) void rms_norm(Rows<const T> x, Rows<const T> residual, const W* weight,
                                                    Rows<T> y, Rows<T> sum, float scale, float eps) {
  using Row = BlockRow<Width, Lanes, Threads>;
  const int token = blockIdx.x;
  wait_for_inputs();
  start_next_kernel();

  typename Row::template Loaded<T> input, stream;
  typename Row::template Loaded<W> gain;
  input.read(x[token]);
  if (Add && residual) stream.read(residual[token]);
  gain.read(weight);

  Row row;
  row.add(input, 1.0f);
  if constexpr (Add) {
    row.join(stream, scale);
    row.write(sum[token]);
  }
  row.normalize(gain, eps);
  row.write(y[token]);
}

// The sum over a token's K choices of weights[k] * rows[index[k]], in that order. All the rows are
// requested before the first is added.
template <int K, class Row, class T>
__device__ Row weighted_sum(Rows<const T> rows, const int* index, const float* weights) {
  constexpr int kBatch = Row::kParts * K <= 16 ? K : ceil_div(8, Row::kParts);
  Row row;
#pragma unroll
  for (int first = 0; first < K; first += kBatch) {
    typename Row::template Loaded<T> loaded[kBatch];
    int source[kBatch];
    float factors[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      source[k] = first + k < K ? index[first + k] : -1;
      factors[k] = first + k < K ? weights[first + k] : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (source[k] >= 0) loaded[k].read(rows[source[k]]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) row.add(loaded[k], source[k] >= 0 ? factors[k] : 0.0f);
  }
  return row;
}

template <class T, int Width, int Lanes, int Threads, int K>
__global__ __launch_bounds__(Threads) void unpermute(Rows<const T> rows, Rows<const int> index,
                                                     Rows<const float> weights, Rows<T> out) {
  const int token = blockIdx.x;
  wait_for_inputs();
  start_next_kernel();
  weighted_sum<K, BlockRow<Width, Lanes, Threads>>(rows, index[token], weights[token]).write(out[token]);
}

// sum = residual + scale * unpermute(rows), and y = norm(sum).
template <class T, class W, int Width, int Lanes, int Threads, int K>
__global__ __launch_bounds__(Threads) void unpermute_norm(Rows<const T> rows, Rows<const int> index,
                                                          Rows<const float> weights, Rows<const T> residual,
                                                          const W* weight, Rows<T> y, Rows<T> sum, float scale,
                                                          float eps) {
  using Row = BlockRow<Width, Lanes, Threads>;
  const int token = blockIdx.x;
  if (EARLY & 2) start_next_kernel();
  // Prefetches are safe before the wait, and the weight is cold: a whole step's reads came since its last use.
  Row::each([&](int, int column) { prefetch_line(weight + column); });
  wait_for_inputs();
  start_next_kernel();

  typename Row::template Loaded<T> stream;
  typename Row::template Loaded<W> gain;
  if (residual) stream.read(residual[token]);
  gain.read(weight);
  Row row = weighted_sum<K, Row>(rows, index[token], weights[token]);
  row.join(stream, scale);
  row.write(sum[token]);
  row.normalize(gain, eps);
  row.write(y[token]);
}

}  // namespace minimoe
