// Rotary embeddings on queries and keys, fused with the store of keys and values into the paged cache.
//
// One block takes one token. A thread holds 8 values of a head, and the 8 that turn with them, or past the
// rotary part 8 from each half of the rest. Memory bandwidth bounds it at many tokens, and latency at few.
#pragma once

#include "../include/cache.cuh"

namespace minimoe {

struct HeadPiece {
  Vector<float, 8> first, second;

  template <class T>
  __device__ static HeadPiece read(const T* at, int gap) {
    return {convert<float>(load<8>(at)), convert<float>(load<8>(at + gap))};
  }

  template <class Entry>
  __device__ void write(Entry* at, int gap, float factor = 1) const {
    store_entries(at, first, factor);
    store_entries(at + gap, second, factor);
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

// The cache is [pages, 2, KvHeads, kPageSize, Dim]. A negative location stores nothing. Value i turns with
// value i + Span / 2, for the first Turned / 2 of them.
template <int Heads, int KvHeads, int Dim, QkNorm Norm, int Threads, class W = bf16, int Span = Dim, int Turned = Dim,
          bool NormValues = false, bool KeysAreValues = false, class Entry = bf16>
__global__ __launch_bounds__(Threads) void rope_and_store(Rows<const bf16> qkv, const int* positions,
                                                          const float* cos_sin, const int* locations, const W* q_norm,
                                                          const W* k_norm, float eps, float clip, bf16* q, Entry* cache,
                                                          bool prefetch, float key_factor = 1, float value_factor = 1) {
  constexpr int kLanes = Dim / 16, kAllHeads = Heads + 2 * KvHeads;
  const int64_t token = blockIdx.x;
  const int head = min(int(blockIdx.y * Threads + threadIdx.x) / kLanes, kAllHeads), pair = threadIdx.x % kLanes * 8;
  const int column = pair < Span / 2 ? pair : pair + Span / 2, gap = pair < Span / 2 ? Span / 2 : (Dim - Span) / 2;
  const bool is_q = head < Heads, is_k = !is_q && head < Heads + KvHeads;

  // The angles and the weights do not depend on the kernel before.
  start_early_or_wait(prefetch);
  const int location = locations[token];
  const HeadPiece angles =
      HeadPiece::read(cos_sin + int64_t(positions[token]) * Turned + min(pair, Turned / 2 - 8), Turned / 2);
  HeadPiece gain;
  if (Norm != QkNorm::kNone && (is_q || is_k)) {
    const int first = Norm == QkNorm::kWhole ? (is_q ? head : head - Heads) * Dim : 0;
    gain = HeadPiece::read((is_q ? q_norm : k_norm) + first + column, gap);
  }
  wait_for_inputs();
  start_next_kernel();

  // The norms.
  const int stored = min(head, kAllHeads - 1) - (KeysAreValues && !is_q && !is_k ? KvHeads : 0);
  HeadPiece piece = HeadPiece::read(qkv[token] + stored * Dim + column, gap);
  if constexpr (NormValues) {
    const float inverse = rsqrtf(warp_sum<kLanes>(piece.squares()) / Dim + eps);
#pragma unroll
    for (int i = 0; i < 8 && !is_q && !is_k; ++i) piece.first[i] *= inverse, piece.second[i] *= inverse;
  }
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

  // The clip, the rotation, and the stores.
  if (clip < kInfinity) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      piece.first[i] = fminf(fmaxf(piece.first[i], -clip), clip);
      piece.second[i] = fminf(fmaxf(piece.second[i], -clip), clip);
    }
  }
  if ((is_q || is_k) && pair < Turned / 2) piece.rotate(angles);

  if (is_q) {
    piece.write(q + (token * Heads + head) * Dim + column, gap);
  } else if (head < kAllHeads && location >= 0) {
    const int64_t plane = int64_t(location / kPageSize) * 2 * KvHeads + head - Heads;
    piece.write(cache + (plane * kPageSize + location % kPageSize) * Dim + column, gap,
                is_k ? key_factor : value_factor);
  }
}

// For multi-head latent attention (MLA). Each warp takes one head, whose latent part it copies, or the cache's entry,
// whose latent part it norms. The cache is [pages * kPageSize, 576].
template <int Heads, class Entry = bf16>
__global__ __launch_bounds__(128) void rope_and_store_latent(HeadsView q_latent, HeadsView q_rope, Rows<const bf16> kv,
                                                             const int* positions, const float* cos_sin,
                                                             const int* locations, const bf16* norm, float eps, bf16* q,
                                                             Entry* cache, bool prefetch = false, float factor = 1) {
  constexpr int kLatent = 512, kRope = 64, kWidth = kLatent + kRope;
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y * 4 + warp_id(), column = lane_id() * 8, pair = column % (kRope / 2);
  const bool is_q = head < Heads;
  start_early_or_wait(prefetch);
  const int location = locations[token];
  const HeadPiece angles = HeadPiece::read(cos_sin + int64_t(positions[token]) * kRope + pair, kRope / 2);
  HeadPiece gain;
  if (!is_q) gain = HeadPiece::read(norm + column, kLatent / 2);
  wait_for_inputs();
  start_next_kernel();
  if (head > Heads || (!is_q && location < 0)) return;

  // A query's latent part may lie in its place already.
  bf16* query = q + (token * Heads + head) * kWidth;
  const auto write = [&](const HeadPiece& piece, int at, int gap) {
    is_q ? piece.write(query + at, gap) : piece.write(cache + int64_t(location) * kWidth + at, gap, factor);
  };
  const bf16* from = is_q ? q_latent.at(token, head) : kv[token];
  const bool moves = !is_q || from != query;
  HeadPiece latent;
  if (moves) latent = HeadPiece::read(from + column, kLatent / 2);
  if (column < kRope / 2) {
    HeadPiece piece = HeadPiece::read((is_q ? q_rope.at(token, head) : kv[token] + kLatent) + column, kRope / 2);
    piece.rotate(angles);
    write(piece, kLatent + column, kRope / 2);
  }
  if (!is_q) latent.scale(rsqrtf(warp_sum(latent.squares()) / kLatent + eps), gain);
  if (moves) write(latent, column, kLatent / 2);
}

}  // namespace minimoe
