// What the two kernels of the grouped product share: the matrices' shape, and the epilogue.
#pragma once

#include "formats.cuh"
#include "relay.cuh"

namespace minimoe {

// A stack of `Groups` matrices with `Outputs` outputs (twice as many rows if gated) and `Columns` columns.
template <class Format_, int Groups, int Outputs, int Columns, bool Gated, class Out_ = bf16>
struct Matrices {
  using Out = Out_;
  using Format = Format_;
  static constexpr int kGroups = Groups, kOutputs = Outputs, kColumns = Columns;
  static constexpr bool kGated = Gated;
  static constexpr int kBands = ceil_div(Outputs, Gated ? 32 : 64), kChunks = ceil_div(Columns, 64);
  static constexpr int64_t kBandBytes = kChunks * kChunkBytes<Format>;

  // The matrices lie end to end, unless a table says where each is.
  __device__ static const uint8_t* band(const uint8_t* weights, const int64_t* places, int group, int band) {
    return weights + (places ? __ldcg(places + group) : group * kBands * kBandBytes) + band * kBandBytes;
  }
};

struct Epilogue {
  float factor;               // on the sums, before the bias
  float alpha, limit, shift;  // SwiGLU's

  __device__ float swiglu(float gate, float up, float cubic) const {
    gate = fminf(gate, limit);
    up = fminf(fmaxf(up, -limit), limit) + shift;
    return __fdividef(gate * up, 1.0f + fast_exp2(gate * (-kLog2E * alpha + -kLog2E * cubic * gate * gate)));
  }
};

struct ProductArguments {
  Rows<const bf16> x;
  const float* x_scales;  // for tokens in FP8
  const uint8_t* weights;
  const bf16* bias;    // or null
  const int* offsets;  // or null: group 0 has all the rows
  const int* source;   // row r of `out` comes from row source[r] of x, or without it from row r
  Rows<bf16> out;      // or of the matrices' `Out`
  Epilogue epilogue;
  int rows;
  int prefetch;             // the weights and offsets may be read before the wait
  const float* row_scales;  // [groups, rows], in the formats that have them
  float cubic;              // SwiGLU's
  const int64_t* places;    // [groups]: each matrix's distance from `weights` in bytes, or null
  Relay relay;              // for grouped.cu; its first product must lack `prefetch`
};

// Turns a warp's sums for one strip into outputs.
template <class M>
struct StripWriter {
  using Out = typename M::Out;
  __nv_bfloat162 biases = as_pair(0);  // of operand rows g and g + 8
  float2 scales = {1, 1};
  int column;  // the first that this lane stores

  // A warp that will not write need not load.
  __device__ StripWriter(const ProductArguments& a, int group, int strip, bool writes = true) {
    const int g = lane_id() / 4, t = lane_id() % 4, first = group * M::kOutputs * (M::kGated ? 2 : 1);
    const int upper = matrix_row<M::kGated>(strip, g, M::kOutputs),
              lower = matrix_row<M::kGated>(strip, g + 8, M::kOutputs);
    column = M::kGated ? strip * 8 + 2 * t : strip * 16 + 4 * t;
    if (!writes || upper < 0) return;
    if (a.bias) biases = {a.bias[first + upper], a.bias[first + lower]};
    if constexpr (M::Format::kRowScales) scales = {a.row_scales[first + upper], a.row_scales[first + lower]};
  }

  __device__ Out* place(const ProductArguments& a, int64_t row) const {
    return reinterpret_cast<Out*>(a.out.data) + row * a.out.stride + column;
  }

  // A block of sums, for 8 tokens, is transposed so that a lane holds neighbouring outputs of token g, whose `place`
  // is `to`. Float32 sums go as two halves.
  __device__ __forceinline__ void write(const float* sums, const ProductArguments& a, Out* to, bool wanted) const {
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      v[i] = sums[i] * (a.epilogue.factor * (i < 2 ? scales.x : scales.y)) + float(i < 2 ? biases.x : biases.y);
    }
    if constexpr (M::kGated) {
      const uint32_t pair =
          transpose(pack_pair(a.epilogue.swiglu(v[0], v[2], a.cubic), a.epilogue.swiglu(v[1], v[3], a.cubic)));
      if (wanted) *reinterpret_cast<uint32_t*>(to) = pair;
    } else if constexpr (sizeof(Out) == 2) {
      const uint2 four = {transpose(pack_pair(v[0], v[1])), transpose(pack_pair(v[2], v[3]))};
      if (wanted) *reinterpret_cast<uint2*>(to) = four;
    } else {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t x = __float_as_uint(v[i]), y = __float_as_uint(v[i + 1]);
        const uint32_t low = transpose(__byte_perm(x, y, 0x5410)), high = transpose(__byte_perm(x, y, 0x7632));
        if (wanted)
          *reinterpret_cast<uint2*>(to + i) = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
      }
    }
  }
};

}  // namespace minimoe
