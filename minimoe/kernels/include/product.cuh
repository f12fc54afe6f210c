// What the two kernels of the grouped product share: the matrices' shape, and the epilogue.
#pragma once

#include "formats.cuh"

namespace minimoe {

// A stack of `Groups` matrices with `Outputs` outputs (twice as many rows if gated) and `Columns` columns.
template <class Format_, int Groups, int Outputs, int Columns, bool Gated>
struct Matrices {
  using Format = Format_;
  static constexpr int kGroups = Groups, kOutputs = Outputs, kColumns = Columns;
  static constexpr bool kGated = Gated;
  static constexpr int kBands = ceil_div(Outputs, Gated ? 32 : 64), kChunks = ceil_div(Columns, 64);

  __device__ static const uint8_t* band(const uint8_t* weights, int group, int band) {
    return weights + int64_t(group * kBands + band) * (kChunks * kChunkBytes<Format>);
  }
};

struct Epilogue {
  float factor;               // on the sums, before the bias
  float alpha, limit, shift;  // SwiGLU's

  __device__ float swiglu(float gate, float up) const {
    gate = fminf(gate, limit);
    up = fminf(fmaxf(up, -limit), limit) + shift;
    return __fdividef(gate * up, 1.0f + fast_exp2(gate * (-kLog2E * alpha)));
  }
};

struct ProductArguments {
  Rows<const bf16> x;
  const float* x_scales;  // for tokens in FP8
  const uint8_t* weights;
  const bf16* bias;    // or null
  const int* offsets;  // or null: group 0 has all the rows
  const int* source;   // row r of `out` comes from row source[r] of x, or without it from row r
  Rows<bf16> out;
  Epilogue epilogue;
  int rows;
  int prefetch;  // the weights and offsets may be read before the wait
};

// Turns a warp's sums for one strip into outputs.
template <class M>
struct StripWriter {
  __nv_bfloat162 biases = as_pair(0);  // of operand rows g and g + 8
  int column;                          // the first that this lane stores

  __device__ StripWriter(const bf16* bias, int group, int strip) {
    const int g = lane_id() / 4, t = lane_id() % 4, upper = matrix_row<M::kGated>(strip, g, M::kOutputs);
    column = M::kGated ? strip * 8 + 2 * t : strip * 16 + 4 * t;
    if (bias && upper >= 0) {
      const bf16* own = bias + group * M::kOutputs * (M::kGated ? 2 : 1);
      biases = {own[upper], own[matrix_row<M::kGated>(strip, g + 8, M::kOutputs)]};
    }
  }

  // A block of sums, for 8 tokens, is transposed so that a lane holds neighbouring outputs of token g.
  // `to` is that token's row of the output, at `column`.
  __device__ __forceinline__ void write(const float* sums, const Epilogue& e, bf16* to, bool wanted) const {
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = sums[i] * e.factor + float(i < 2 ? biases.x : biases.y);
    if constexpr (M::kGated) {
      const uint32_t pair = transpose(pack_pair(e.swiglu(v[0], v[2]), e.swiglu(v[1], v[3])));
      if (wanted) *reinterpret_cast<uint32_t*>(to) = pair;
    } else {
      const uint2 four = {transpose(pack_pair(v[0], v[1])), transpose(pack_pair(v[2], v[3]))};
      if (wanted) *reinterpret_cast<uint2*>(to) = four;
    }
  }
};

}  // namespace minimoe
