// What the attention kernels share: work items, the online softmax, and the partial results of cut rows.
#pragma once

#include "cache.cuh"

namespace minimoe {

// A decode row's first pages, if it has them in common with its neighbours, and the partial results that cover them.
struct alignas(16) Prefix {
  int pages, first_part, parts;
};

// Some neighbouring queries of one row, against a range of its pages. A list ends at `queries` = 0.
struct alignas(16) Work {
  int token, queries, position;  // the first query's place in the step, their number, its place in the row
  int slot, first_page, end_page;
  int first_part, parts;  // of a decode row that is cut: query i's partial result is `first_part + i * parts`
  Prefix prefix;          // of a decode row's first item
};

struct AttentionArguments {
  const bf16* q;  // [tokens, heads, dim]
  const void* cache;
  Rows<const int> page_table;
  const Work* work;
  const float* sinks;  // [heads], or null
  bf16* out;           // [tokens, heads, value dim]
  float* partials;     // [items, heads, value dim + 4]: a part's sums, then its maximum and its total
  int items, window;
  float scale;  // with log2(e) in it
  int prefetch;
  Rows<const bf16> gate;   // [tokens, heads * value dim], or null: its sigmoid multiplies the output
  float* prefix_partials;  // like `partials`, for common pages
  float value_scale = 1;   // of an FP8 cache; that of its keys is in `scale`
  int row_tokens = 1;      // the most that a decode row has
  float4* earlier;         // scratch for `Segments`
  int segment_pages;
};

// What a launch of the kernels that take tiles of queries attends to.
enum Items {
  kRows,      // each query's keys, in one sum
  kPrefixes,  // the common pages that prefixes.cu found
  kSegments   // each query's keys, or a cut row's part of them, with the same bits either way: see `Segments`
};

// Stands for "no key yet". It is finite, so that a difference of two maxima is never NaN.
constexpr float kNoScore = -1e30f;

// The running maximum and total of the two operand rows (g and g + 8) that a lane has a share of.
struct Softmax {
  float largest[2] = {kNoScore, kNoScore}, total[2] = {};  // in units of log2; a lane's own columns only

  // Hides each key outside (position - window, position]. The scores start at key `first_key`.
  template <int Count>
  __device__ static void mask(float (&scores)[Count], int first_key, const int (&position)[2], int window) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int behind = position[i / 2 % 2] - first_key - lane_id() % 4 * 2 - (i / 4 * 8 + i % 2);
      if (unsigned(behind) >= unsigned(window)) scores[i] = -kInfinity;
    }
  }

  // Turns scores into weights, and rescales the sums so far if a maximum has grown. Up to `Slack` powers of two
  // of growth are left in the weights instead, which spares nearly all rescaling. No row affects another's bits.
  template <int Slack = 0, int Count, int Sums>
  __device__ __forceinline__ void weigh(float (&scores)[Count], float scale, float (&sums)[Sums]) {
    float peak[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < Count; ++i) peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], scores[i]);
    const auto growth = [&](int row) { return fmaf(peak[row], scale, -largest[row]); };
    if (__any_sync(kAllLanes, fmaxf(growth(0), growth(1)) > Slack)) {
      float decay[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        peak[row] = warp_max<4>(peak[row]);
        const float now = growth(row) > Slack ? __fmul_rn(peak[row], scale) : largest[row];
        decay[row] = fast_exp2(largest[row] - now);
        largest[row] = now, total[row] = __fmul_rn(total[row], decay[row]);
      }
#pragma unroll
      for (int i = 0; i < Sums; ++i) sums[i] *= decay[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -largest[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
  }
};

// A sink is one more logit with no value.
__device__ inline float sink_of(const AttentionArguments& a, int head) {
  return a.sinks ? __fmul_rn(a.sinks[head], kLog2E) : -kInfinity;
}

// Two neighbouring outputs, through their gates.
__device__ inline uint32_t gated_pair(float low, float high, uint32_t gates) {
  return pack_pair(low * sigmoid(__uint_as_float(gates << 16)), high * sigmoid(__uint_as_float(gates & 0xffff0000u)));
}

// Joins two sums over keys, given their maxima. Its roundings are spelt out, so that every kernel has the same.
struct Join {
  float largest, of_first, of_second;

  __device__ Join(float first, float second)
      : largest(fmaxf(first, second)), of_first(fast_exp2(first - largest)), of_second(fast_exp2(second - largest)) {}

  __device__ float operator()(float first, float second) const {
    return fmaf(second, of_second, __fmul_rn(first, of_first));
  }
};

// Four columns of one head's output, over some of its keys.
struct Partial {
  float4 sums = {};
  float largest = kNoScore, total = 0;

  __device__ void add(const Partial& other) {
    const Join join(largest, other.largest);
    sums = {join(sums.x, other.sums.x), join(sums.y, other.sums.y), join(sums.z, other.sums.z),
            join(sums.w, other.sums.w)};
    largest = join.largest, total = join(total, other.total);
  }

  // A token's output is `Width` wide.
  template <int Width>
  __device__ void finish(const AttentionArguments& a, int64_t token, int column, float sink) const {
    const float inverse = __fdividef(a.value_scale, total + fast_exp2(sink - largest));
    const float4 y = {sums.x * inverse, sums.y * inverse, sums.z * inverse, sums.w * inverse};
    uint2 pairs = {pack_pair(y.x, y.y), pack_pair(y.z, y.w)};
    if (a.gate) {
      const uint2 gates = *reinterpret_cast<const uint2*>(a.gate[token] + column);
      pairs = {gated_pair(y.x, y.y, gates.x), gated_pair(y.z, y.w, gates.y)};
    }
    *reinterpret_cast<uint2*>(a.out + token * Width + column) = pairs;
  }
};

template <int Heads, int Dim>
__device__ float* partial_at(float* partials, int item, int head) {
  return partials + (int64_t(item) * Heads + head) * (Dim + 4);
}

// Stores a lane's share of one row of sums as a partial result, from `column` on.
template <int Dim, int Columns>
__device__ __forceinline__ void store_partial(float* to, int column, const float* sums, float largest, float total) {
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i)
    *reinterpret_cast<float2*>(to + column + 8 * i) = {sums[4 * i], sums[4 * i + 1]};
  if (column == 0) to[Dim] = largest, to[Dim + 1] = total;
}

// The reverse: adds a partial result to operand row `row`, as if its keys had just been seen.
template <int Dim, int Sums>
__device__ __forceinline__ void absorb_partial(const float* from, int column, int row, Softmax& softmax,
                                               float (&sums)[Sums]) {
  const float2 state = *reinterpret_cast<const float2*>(from + Dim);
  const Join join(softmax.largest[row], state.x);
  softmax.largest[row] = join.largest;
  softmax.total[row] = join(softmax.total[row], lane_id() % 4 == 0 ? state.y : 0.0f);
#pragma unroll
  for (int i = 0; i < Sums / 4; ++i) {
    const float2 pair = *reinterpret_cast<const float2*>(from + column + 8 * i);
    float* own = sums + 4 * i + 2 * row;
    own[0] = join(own[0], pair.x), own[1] = join(own[1], pair.y);
  }
}

// Batch invariance. A query's keys fall into segments at fixed positions. Each is summed from zero, and they are joined
// in order: by merge.cu if the row was cut, and else here, where a thread keeps the earlier ones' sums in scratch.
template <bool On, int Threads>
struct Segments {
  int end;  // the key at which the current one ends
  bool first = true;

  __device__ Segments(const AttentionArguments& a, int key) {
    if constexpr (On) end = (key / (a.segment_pages * kPageSize) + 1) * a.segment_pages * kPageSize;
  }

  // Whether to `close` once the keys up to `key` are summed, which may be the item's `last`.
  __device__ bool ends_at(int key, bool last) const { return On && (last ? !first : key == end); }

  // After the `last`, the sums are those of all segments.
  template <int Sums>
  __device__ __forceinline__ void close(const AttentionArguments& a, bool last, Softmax& softmax, float (&sums)[Sums]) {
    float4* kept = a.earlier + (blockIdx.y * gridDim.x + blockIdx.x) * (Sums / 4 + 1) * Threads + threadIdx.x;
    float totals[2] = {warp_sum<4>(softmax.total[0]), warp_sum<4>(softmax.total[1])};
    if (!first) {
      const float4 state = kept[0];
      const Join upper(state.x, softmax.largest[0]), lower(state.y, softmax.largest[1]);
      softmax.largest[0] = upper.largest, totals[0] = upper(state.z, totals[0]);
      softmax.largest[1] = lower.largest, totals[1] = lower(state.w, totals[1]);
#pragma unroll
      for (int i = 0; i < Sums; i += 4) {
        const float4 v = kept[(i / 4 + 1) * Threads];
        sums[i] = upper(v.x, sums[i]), sums[i + 1] = upper(v.y, sums[i + 1]);
        sums[i + 2] = lower(v.z, sums[i + 2]), sums[i + 3] = lower(v.w, sums[i + 3]);
      }
    }
    if (last) {
      for (int row = 0; row < 2; ++row) softmax.total[row] = lane_id() % 4 == 0 ? totals[row] : 0.0f;
      return;
    }
    kept[0] = {softmax.largest[0], softmax.largest[1], totals[0], totals[1]};
    softmax = {}, first = false, end += a.segment_pages * kPageSize;
#pragma unroll
    for (int i = 0; i < Sums; i += 4) {
      kept[(i / 4 + 1) * Threads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0;
    }
  }
};

// The A operand of 16 columns of two query rows (g and g + 8). A row that is not there is zero.
__device__ inline uint4 query_operand(const bf16* upper, bool has_upper, const bf16* lower, bool has_lower,
                                      int column) {
  const auto pair = [&](const bf16* row, bool there, int offset) {
    return there ? reinterpret_cast<const uint32_t*>(row + column + offset)[lane_id() % 4] : 0u;
  };
  return {pair(upper, has_upper, 0), pair(lower, has_lower, 0), pair(upper, has_upper, 8), pair(lower, has_lower, 8)};
}

// Stores a lane's share of one row of sums, times `factor`, from `column` of a token's `Width` outputs.
template <int Width, int Columns>
__device__ __forceinline__ void store_row(const AttentionArguments& a, int64_t token, int column, const float* sums,
                                          float factor) {
  uint32_t* to = reinterpret_cast<uint32_t*>(a.out + token * Width + column);
  if (!a.gate) {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) to[4 * i] = pack_pair(sums[4 * i] * factor, sums[4 * i + 1] * factor);
    return;
  }
  uint32_t gates[Columns / 8];
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i) gates[i] = reinterpret_cast<const uint32_t*>(a.gate[token] + column)[4 * i];
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i)
    to[4 * i] = gated_pair(sums[4 * i] * factor, sums[4 * i + 1] * factor, gates[i]);
}

}  // namespace minimoe
