// Moves whole rows, of any element type, from or to the places that an index gives.
//
// `threadIdx.y` picks the row and `threadIdx.x` the words in it, so one block takes a stretch of
// a long row or many short rows. Memory bandwidth bounds many rows; two dependent loads, of the
// index and then of the row, bound a few.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

enum class Move {
  kGather,     // dst[r] = src[index[r]], or zeros if src has no such row
  kScatter,    // dst[index[r]] = src[r], unless dst has no such row
  kLastToken,  // dst[r] = src[index[r + 1] - 1], or zeros if that lies before index[r]
};

// Moves `count` rows of `width` words, each cut into `stretches` of `blockDim.x * Parts` words.
// The side that the index points into has `limit` rows.
template <class Word, Move Kind, int Parts>
__global__ void move_rows(Rows<Word> dst, Rows<const Word> src, const int* index, int64_t count, int64_t limit,
                          int64_t width, uint32_t stretches) {
  const int64_t row = int64_t(blockIdx.x / stretches) * blockDim.y + threadIdx.y;
  const int64_t first = int64_t(blockIdx.x % stretches) * blockDim.x * Parts + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (row >= count) return;

  int other = index[row];
  if constexpr (Kind == Move::kLastToken) other = index[row + 1] > other ? index[row + 1] - 1 : -1;
  const bool found = other >= 0 && other < limit;
  if (Kind == Move::kScatter && !found) return;
  Word* to = dst[Kind == Move::kScatter ? other : row] + first;
  const Word* from = src[Kind == Move::kScatter ? row : other] + first;

  Word words[Parts] = {};
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    if (found && part * blockDim.x < width - first) words[part] = from[part * blockDim.x];
  }
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    if (part * blockDim.x < width - first) to[part * blockDim.x] = words[part];
  }
}

}  // namespace minimoe
