// Rotary embeddings on queries and keys, fused with the store of keys and values into the paged cache.
//
// One block takes one token. A thread holds 8 values from the first half of a head, and the 8 from the
// second half that turn with them. Memory bandwidth bounds it at many tokens, and latency at few.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

struct HeadPiece {
  Vector<float, 8> first, second;

  template <int Dim, class T>
  __device__ static HeadPiece read(const T* at) {
    return {convert<float>(load<8>(at)), convert<float>(load<8>(at + Dim / 2))};
  }

  template <int Dim>
  __device__ void write(bf16* at) const {
    store(at, convert<bf16>(first));
    store(at + Dim / 2, convert<bf16>(second));
  }

  __device__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += first[i] * first[i] + second[i] * second[i];
    return sum;
  }

  __device__ void scale(float factor, const HeadPiece& weight) {
#pragma unroll
    for (int i = 0; i < 8; ++i) first[i] *= factor * weight.first[i], second[i] *= factor * weight.second[i];
  }

  __device__ void rotate(const HeadPiece& cos_sin) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float a = first[i], b = second[i], cos = cos_sin.first[i], sin = cos_sin.second[i];
      first[i] = a * cos - b * sin, second[i] = b * cos + a * sin;
    }
  }
};

enum class QkNorm { kNone, kEachHead, kWhole };

// The cache is [pages, 2, KvHeads, kPageSize, Dim]. A negative location stores nothing.
template <int Heads, int KvHeads, int Dim, QkNorm Norm, int Threads>
__global__ __launch_bounds__(Threads) void rope_and_store(Rows<const bf16> qkv, const int* positions,
                                                          const float* cos_sin, const int* locations,
                                                          const bf16* q_norm, const bf16* k_norm, float eps, float clip,
                                                          bf16* q, bf16* cache, bool prefetch) {
  constexpr int kLanes = Dim / 16, kAllHeads = Heads + 2 * KvHeads;
  const int64_t token = blockIdx.x;
  const int head = min(int(blockIdx.y * Threads + threadIdx.x) / kLanes, kAllHeads), column = threadIdx.x % kLanes * 8;
  const bool is_q = head < Heads, is_k = !is_q && head < Heads + KvHeads;

  start_early_or_wait(prefetch);
  const int location = locations[token];
  const HeadPiece angles = HeadPiece::read<Dim>(cos_sin + int64_t(positions[token]) * Dim + column);
  HeadPiece gain;
  if (Norm != QkNorm::kNone && (is_q || is_k)) {
    const int first = Norm == QkNorm::kWhole ? (is_q ? head : head - Heads) * Dim : 0;
    gain = HeadPiece::read<Dim>((is_q ? q_norm : k_norm) + first + column);
  }
  wait_for_inputs();
  start_next_kernel();

  HeadPiece piece = HeadPiece::read<Dim>(qkv[token] + min(head, kAllHeads - 1) * Dim + column);
  if constexpr (Norm != QkNorm::kNone) {
    float mean;
    if constexpr (Norm == QkNorm::kEachHead) {
      mean = warp_sum<kLanes>(piece.squares()) / Dim;
    } else {
      __shared__ float scratch[2][Threads / 32];
      const float of_q = block_sum(is_q ? piece.squares() : 0.0f, scratch[0]);
      const float of_k = block_sum(is_k ? piece.squares() : 0.0f, scratch[1]);
      mean = is_q ? of_q / (Heads * Dim) : of_k / (KvHeads * Dim);
    }
    if (is_q || is_k) piece.scale(rsqrtf(mean + eps), gain);
  }
  if (clip < kInfinity) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      piece.first[i] = fminf(fmaxf(piece.first[i], -clip), clip);
      piece.second[i] = fminf(fmaxf(piece.second[i], -clip), clip);
    }
  }
  if (is_q || is_k) piece.rotate(angles);

  if (is_q) {
    piece.write<Dim>(q + (token * Heads + head) * Dim + column);
  } else if (head < kAllHeads && location >= 0) {
    const int64_t plane = int64_t(location / kPageSize) * 2 * KvHeads + head - Heads;
    piece.write<Dim>(cache + (plane * kPageSize + location % kPageSize) * Dim + column);
  }
}

// Heads of a token, with any strides.
struct HeadsView {
  const bf16* data;
  int64_t token_stride, head_stride;

  __device__ const bf16* at(int64_t token, int head) const { return data + token * token_stride + head * head_stride; }
};

// For latent attention. Each warp takes one head, whose latent part it copies, or the cache's entry,
// whose latent part it norms. The cache is [pages * kPageSize, 576].
template <int Heads>
__global__ __launch_bounds__(128) void rope_and_store_latent(HeadsView q_latent, HeadsView q_rope, Rows<const bf16> kv,
                                                             const int* positions, const float* cos_sin,
                                                             const int* locations, const bf16* norm, float eps, bf16* q,
                                                             bf16* cache) {
  constexpr int kLatent = 512, kRope = 64, kWidth = kLatent + kRope;
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y * 4 + warp_id(), column = lane_id() * 8;
  const bool is_q = head < Heads;
  wait_for_inputs();
  start_next_kernel();
  const int position = positions[token], location = locations[token];
  if (head > Heads || (!is_q && location < 0)) return;

  bf16* to = is_q ? q + (token * Heads + head) * kWidth : cache + int64_t(location) * kWidth;
  HeadPiece latent = HeadPiece::read<kLatent>((is_q ? q_latent.at(token, head) : kv[token]) + column);
  if (column < kRope / 2) {
    HeadPiece piece = HeadPiece::read<kRope>((is_q ? q_rope.at(token, head) : kv[token] + kLatent) + column);
    piece.rotate(HeadPiece::read<kRope>(cos_sin + int64_t(position) * kRope + column));
    piece.write<kRope>(to + kLatent + column);
  }
  if (!is_q) latent.scale(rsqrtf(warp_sum(latent.squares()) / kLatent + eps), HeadPiece::read<kLatent>(norm + column));
  latent.write<kLatent>(to + column);
}

}  // namespace minimoe
