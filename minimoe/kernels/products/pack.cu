// Lays matrices out for the grouped product, as include/formats.cuh describes. It runs once, at load.
//
// A block writes one chunk; each thread gathers the 32 weights that the same thread of the product decodes.
#pragma once

#include "../include/formats.cuh"

namespace minimoe {

struct PackShape {
  int rows, columns;
  int scale_rows, scale_columns;  // of one matrix's scales
  int block_rows, block_columns;  // the weights that share a scale
};

// `shift` is the power of two that is taken out of every scale, so that none overflows.
template <class Format, bool Gated>
__global__ __launch_bounds__(128) void pack_weights(const uint8_t* weights, const void* scales, uint8_t* packed,
                                                    PackShape shape, int shift, const uint8_t* zeros = nullptr) {
  constexpr int kBits = Format::kBits, kWords = kBits / 4;
  const int warp = threadIdx.x / 32, g = lane_id() / 4, t = lane_id() % 4;
  const int64_t group = blockIdx.z;
  const int first_column = blockIdx.x * 64, outputs = Gated ? shape.rows / 2 : shape.rows;
  const int rows[2] = {matrix_row<Gated>(blockIdx.y * 4 + warp, g, outputs),
                       matrix_row<Gated>(blockIdx.y * 4 + warp, g + 8, outputs)};
  uint8_t* chunk = packed + ((group * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * kChunkBytes<Format>;
  const auto first_scale = [&](int row) {
    return row < 0 ? -1 : (group * shape.scale_rows + row / shape.block_rows) * shape.scale_columns;
  };
  const ChunkScales own = {scales,       zeros,         {first_scale(rows[0]), first_scale(rows[1])},
                           first_column, shape.columns, shape.block_columns,
                           shift};
  wait_for_inputs();

  // The codes.
  uint32_t pairs[16] = {};  // two codes each, one in each half
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = rows[i % 2], column = first_column + i / 2 * 8 + 2 * t;
    if (row < 0 || column >= shape.columns) continue;
    if (kBits == 4 && Format::kRowScales && own.at<uint8_t>(scales, i % 2, i / 2 * 8) == 0) continue;  // see Nvfp4
    const uint8_t* from = weights + ((group * shape.rows + row) * shape.columns + column) * kBits / 8;
    if constexpr (kBits == 4) pairs[i] = (from[0] & 15) | from[0] >> 4 << 16;
    if constexpr (kBits == 8) pairs[i] = from[0] | from[1] << 16;
    if constexpr (kBits == 16) pairs[i] = *reinterpret_cast<const uint32_t*>(from);
  }
  uint32_t words[4 * kWords];
  Format::encode(pairs, words);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    reinterpret_cast<uint4*>(chunk)[(warp * kWords + i) * 32 + lane_id()] =
        make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  }

  // The scales.
  if constexpr (Format::kScaleBytes > 0) {
    Format::store_scales(chunk + 2048 * kWords + warp * (Format::kScaleBytes / 4) + Format::scale_offset(), own);
  }
}

}  // namespace minimoe
