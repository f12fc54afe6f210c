// Rounds tokens to FP8 E4M3 for the grouped product, with one scale a token.
//
// A warp takes one token and reads it twice, the second time from the cache. Each 16 columns are stored in the
// order in which `Fp8` keeps the weights. Memory bandwidth bounds it.
#pragma once

#include <cuda_fp8.h>

#include "../include/common.cuh"

namespace minimoe {

template <int Columns, int Warps>
__global__ __launch_bounds__(32 * Warps) void quantize_tokens(Rows<const bf16> x, int tokens, uint8_t* codes,
                                                              float* scales) {
  constexpr float kLargestCode = 448;
  const int64_t token = blockIdx.x * Warps + warp_id();
  wait_for_inputs();
  start_next_kernel();
  if (token >= tokens) return;

  float largest = 0x1p-126f * kLargestCode;
#pragma unroll 8
  for (int column = lane_id() * 8; column < Columns; column += 256) {
    const auto values = convert<float>(load<8>(x[token] + column));
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  largest = warp_max(largest);
  if (lane_id() == 0) scales[token] = largest / kLargestCode;

  const float factor = kLargestCode / largest;
#pragma unroll 4
  for (int column = lane_id() * 16; column < Columns; column += 512) {
    const auto values = convert<float>(load<16>(x[token] + column));
    Vector<uint16_t, 8> pairs;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = i / 2 * 2 + i % 2 * 8;
      pairs[i] = __nv_cvt_float2_to_fp8x2({values[at] * factor, values[at + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
    }
    store(reinterpret_cast<uint16_t*>(codes + token * Columns + column), pairs);
  }
}

}  // namespace minimoe
