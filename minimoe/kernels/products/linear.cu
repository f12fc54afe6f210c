// y = x * W^T + bias for up to 16 tokens, on a plain row-major bf16 matrix.
//
// Persistent blocks take tiles of 8 rows of W in turn. The warps split the columns and keep their share of
// x in registers. Each thread streams its own 16-byte pieces of W through its own ring in shared memory,
// which fills while the kernel before this one still runs. A product sums over columns in any order, so
// a piece serves as an operand just as it lies in memory. Weight bandwidth bounds it.
#pragma once

#include "../include/mma.cuh"

namespace minimoe {

// `Halves` is 1 for up to 8 tokens, and 2 for up to 16. Dynamic shared memory: Depth * Warps * 512 bytes.
// Nothing is done if `unless` points to anything but zero.
template <class Out, int Columns, int Halves, int Warps, int Depth>
__global__ __launch_bounds__(Warps * 32, Halves == 1 ? 2 : 1) void linear(Rows<const bf16> x, Rows<const bf16> weight,
                                                                          const bf16* bias, Rows<Out> y, int tokens,
                                                                          int outputs, bool prefetch,
                                                                          const int64_t* unless = nullptr) {
  constexpr int kPieces = ceil_div(Columns, Warps * 32);  // of a row, for each thread
  constexpr bool kKeepX = kPieces <= 8, kEven = Columns == kPieces * Warps * 32;
  extern __shared__ uint4 ring[];
  __shared__ float2 partial[2][Warps][Halves * 32];
  const int warp = threadIdx.x / 32, g = lane_id() / 4, t = lane_id() % 4;
  const int first_column = warp * kPieces * 32 + t * 8;
  const uint64_t policy = l2_policy(true);

  constexpr int kSlotBytes = Warps * 512;
  const uint32_t first_slot = opaque(shared_address(ring + threadIdx.x));
  const auto request = [&](uint32_t slot, int tile, int piece) {  // `piece` may run on into later tiles
    const int row = (tile + piece / kPieces * gridDim.x) * 8 + g, column = first_column + piece % kPieces * 32;
    const bool inside = kEven || column < Columns;
    if (row < outputs) copy_async(slot, weight[row] + (inside ? column : 0), inside, policy);
    commit_copies();
  };
  const auto read_x = [&](int piece, int half) {
    const int token = half * 8 + g, column = first_column + piece * 32;
    const bool inside = token < tokens && (kEven || column < Columns);
    return inside ? __ldcg(reinterpret_cast<const uint4*>(x[token] + column)) : uint4{};
  };

  // Fill the ring.
  start_early_or_wait(prefetch);
  if (unless && *unless) return;
#pragma unroll
  for (int i = 0; i < Depth; ++i) request(first_slot + i * kSlotBytes, blockIdx.x, i);
  // The bias is cold too, and its loads would queue behind the weights', tile after tile.
  __shared__ bf16 first_biases[Warps * 32];
  const int own_output = (blockIdx.x + threadIdx.x / 8 * gridDim.x) * 8 + threadIdx.x % 8;
  if (bias && own_output < outputs) first_biases[threadIdx.x] = bias[own_output];
  wait_for_inputs();
  start_next_kernel();

  uint4 kept[kKeepX ? kPieces : 1][Halves];
  if constexpr (kKeepX) {
#pragma unroll
    for (int i = 0; i < kPieces * Halves; ++i) kept[i / Halves][i % Halves] = read_x(i / Halves, i % Halves);
  }

  // For each tile: this warp's columns of the product, and then the sum over the warps.
  uint32_t slot = first_slot;
  for (int tile = blockIdx.x, round = 0; tile * 8 < outputs; tile += gridDim.x, ++round) {
    const int token = threadIdx.x / 8, output = tile * 8 + threadIdx.x % 8;  // what this thread will store
    const bool stores = token < tokens && output < outputs;
    const int buffer = round % 2;
    // As an A operand, a piece's even words are row g and its odd words row g + 8. Each meets the
    // same words of x in a product of its own, and the other half of that product is dropped.
    float even[Halves][4] = {}, odd[Halves][4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      wait_for_copies<Depth - 1>();
      const uint4 w = load16(slot);
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        const uint4 v = kKeepX ? kept[kKeepX ? piece : 0][half] : read_x(piece, half);
        mma(even[half], w, v.x, v.z);
        mma(odd[half], w, v.y, v.w);
      }
      request(slot, tile, piece + Depth);
      slot = slot == first_slot + (Depth - 1) * kSlotBytes ? first_slot : slot + kSlotBytes;
    }
#pragma unroll
    for (int half = 0; half < Halves; ++half) {
      partial[buffer][warp][half * 32 + lane_id()] = {even[half][0] + odd[half][2], even[half][1] + odd[half][3]};
    }
    __syncthreads();
    if (stores) {
      const int at = token / 8 * 64 + output % 8 * 8 + token % 8;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < Warps; ++w) sum += reinterpret_cast<const float*>(partial[buffer][w])[at];
      if (bias) sum += float(round < Warps * 4 ? first_biases[round * 8 + output % 8] : bias[output]);
      y[token][output] = Out(sum);
    }
  }
}

}  // namespace minimoe
