// RMSNorm, alone or after the sums that feed it: a residual, and a token's weighted expert rows.
//
// One block takes one token and keeps its row in registers, so each byte moves once. Memory
// bandwidth bounds it at many tokens, and the latency of its loads at few.
#pragma once

#include "../include/residual.cuh"

namespace minimoe {

// y = norm(x). With `Add`: sum = residual + scale * x, and y = norm(sum); `residual` may be null.
// With `PreNorm`, x is first normed by `pre_norm`.
template <class T, class W, int Width, int Lanes, int Threads, bool Add, bool PreNorm = false>
__global__ __launch_bounds__(Threads) void rms_norm(Rows<const T> x, Rows<const T> residual, const W* weight, Rows<T> y,
                                                    Rows<T> sum, float scale, float eps, const W* pre_norm = nullptr,
                                                    bool prefetch = false) {
  using Row = BlockRow<Width, Lanes, Threads>;
  const int token = blockIdx.x;
  start_early_or_wait(prefetch);
  typename Row::template Loaded<W> gain, pre_gain;
  gain.read(weight);
  if constexpr (PreNorm) pre_gain.read(pre_norm);
  wait_for_inputs();
  start_next_kernel();

  typename Row::template Loaded<T> input, stream;
  input.read(x[token]);
  if (Add && residual) stream.read(residual[token]);
  Row row;
  row.add(input, 1.0f);
  if constexpr (PreNorm) row.template normalize<1>(pre_gain, eps);
  if constexpr (Add) {
    row.join(stream, scale);
    row.write(sum[token]);
  }
  row.normalize(gain, eps);
  row.write(y[token]);
}

// One token's K rows and their weights, a pair in each lane.
template <int K>
struct Choices {
  int rows[ceil_div(K, 32)];
  float weights[ceil_div(K, 32)];

  __device__ Choices(const int* index, const float* factors) {
#pragma unroll
    for (int first = 0; first < K; first += 32) {
      const int k = min(first + lane_id(), K - 1);
      rows[first / 32] = index[k], weights[first / 32] = factors[k];
    }
  }

  // The sum of weights[k] * all[rows[k]], in that order. A batch of rows is requested before the first is added.
  template <class Row, class T>
  __device__ Row weighted_sum(Rows<const T> all) const {
    constexpr int kBatch = Row::kParts * K <= 16 ? K : ceil_div(8, Row::kParts);
    Row row;
#pragma unroll
    for (int first = 0; first < K; first += kBatch) {
      typename Row::template Loaded<T> loaded[kBatch];
      int sources[kBatch];
      float factors[kBatch];
#pragma unroll
      for (int i = 0, k = first; i < kBatch; ++i, ++k) {
        sources[i] = k < K ? __shfl_sync(kAllLanes, rows[k / 32], k % 32) : -1;
        factors[i] = k < K ? __shfl_sync(kAllLanes, weights[k / 32], k % 32) : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (sources[i] >= 0) loaded[i].read(all[sources[i]]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) row.add(loaded[i], sources[i] >= 0 ? factors[i] : 0.0f);
    }
    return row;
  }
};

template <class T, int Width, int Lanes, int Threads, int K>
__global__ __launch_bounds__(Threads) void unpermute(Rows<const T> rows, Rows<const int> index,
                                                     Rows<const float> weights, Rows<T> out) {
  const int token = blockIdx.x;
  wait_for_inputs();
  start_next_kernel();
  const Choices<K> choices(index[token], weights[token]);
  choices.template weighted_sum<BlockRow<Width, Lanes, Threads>>(rows).write(out[token]);
}

// sum = residual + scale * unpermute(rows), and y = norm(sum).
template <class T, class W, int Width, int Lanes, int Threads, int K>
__global__ __launch_bounds__(Threads) void unpermute_norm(Rows<const T> rows, Rows<const int> index,
                                                          Rows<const float> weights, Rows<const T> residual,
                                                          const W* weight, Rows<T> y, Rows<T> sum, float scale,
                                                          float eps, bool prefetch) {
  using Row = BlockRow<Width, Lanes, Threads>;
  const int token = blockIdx.x;
  start_early_or_wait(prefetch);
  const Choices<K> choices(index[token], weights[token]);
  typename Row::template Loaded<T> stream;
  typename Row::template Loaded<W> gain;
  if (residual) stream.read(residual[token]);
  gain.read(weight);
  wait_for_inputs();
  start_next_kernel();

  Row row = choices.template weighted_sum<Row>(rows);
  row.join(stream, scale);
  row.write(sum[token]);
  row.normalize(gain, eps);
  row.write(y[token]);
}

// sum = scale * (residual + norm(norm(unpermute(rows)) + norm(dense))), and y = norm(sum). `norms` holds the weights of
// the first three. With K = 0, `rows` is the experts' sum already.
template <class T, class W, int Width, int Lanes, int Threads, int K>
__global__ __launch_bounds__(Threads) void join_branches(Rows<const T> rows, Rows<const int> index,
                                                         Rows<const float> weights, Rows<const T> dense,
                                                         Rows<const T> residual, const W* norms, const W* weight,
                                                         Rows<T> y, Rows<T> sum, float scale, float eps,
                                                         bool prefetch) {
  using Row = BlockRow<Width, Lanes, Threads>;
  const int token = blockIdx.x;
  const float one = 1;

  // The dense branch is done before the experts are.
  start_early_or_wait(prefetch);
  const Choices<(K ? K : 1)> choices(K ? index[token] : &token, K ? weights[token] : &one);
  typename Row::template Loaded<T> branch, stream;
  typename Row::template Loaded<W> experts_gain, dense_gain, both_gain, gain;
  branch.read(dense[token]), stream.read(residual[token]);
  experts_gain.read(norms), dense_gain.read(norms + Width), both_gain.read(norms + 2 * Width), gain.read(weight);
  Row other;
  other.add(branch, 1.0f);
  other.template normalize<1>(dense_gain, eps);
  wait_for_inputs();
  start_next_kernel();

  Row row = choices.template weighted_sum<Row>(rows);
  row.template normalize<2>(experts_gain, eps);
  row.add(other, 1.0f);
  row.template normalize<3>(both_gain, eps);
  row.add(stream, 1.0f);
  row.join(typename Row::template Loaded<T>{}, scale);
  row.write(sum[token]);
  row.normalize(gain, eps);
  row.write(y[token]);
}

}  // namespace minimoe
