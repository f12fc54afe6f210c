// Finds the pages that neighbouring decode rows have in common, so that attention reads them once.
//
// Such rows form tiles. A tile attends to its common pages as prefill's queries do, and leaves partial results that
// each row's own decoding then starts from. One block does it all, once a step; latency bounds it.
#pragma once

#include "../include/attention.cuh"

namespace minimoe {

struct PrefixShape {
  int rows, items;  // the lengths of the outputs
  int wanted_parts, least_pages, tile_queries;
};

// Calls f(first row, rows, pages) for each tile, in the thread that holds the first row of its run. A row joins the one
// before it, unless either has markedly more in common with its other neighbour.
template <int Threads, class F>
__device__ void each_tile(const int* common, const PrefixShape& shape, F f) {
  const auto joins = [&](int row) {
    if (row >= shape.rows || common[row] == 0) return false;
    return common[row] + common[row] / 8 >= max(common[row - 1], row + 1 < shape.rows ? common[row + 1] : 0);
  };
  for (int start = threadIdx.x; start < shape.rows; start += Threads) {
    for (int first = start, count = 0; first == start ? !joins(start) : joins(first); first += count) {
      int pages = 0x7fffffff;
      for (count = 1; count < shape.tile_queries && joins(first + count); ++count)
        pages = min(pages, common[first + count]);
      if (count > 1) f(first, count, pages);
    }
  }
}

// Two rows that hold one page at the same place have the same tokens up to it. `common` is scratch, one for each row.
template <int Threads>
__global__ __launch_bounds__(Threads, 1) void find_prefixes(const int* starts, const int* lengths, const int* slots,
                                                            Rows<const int> page_table, PrefixShape shape, int* common,
                                                            Prefix* prefixes, Work* list) {
  __shared__ int scratch[Threads / 32], placed_items, placed_parts;
  if (threadIdx.x == 0) placed_items = placed_parts = 0;
  wait_for_inputs();  // and no early start of the next kernel

  // How many full pages each row has in common with the one before it, by bisection. Most rows need one look.
  for (int row = threadIdx.x; row < shape.rows; row += Threads) {
    int low = 0;
    if (row > 0 && starts[row + 1] - starts[row] == 1 && starts[row] - starts[row - 1] == 1) {
      const int *own = page_table[slots[row]], *other = page_table[slots[row - 1]];
      int high = (min(lengths[row], lengths[row - 1]) - 1) / kPageSize;
      for (int probe = shape.least_pages; low < probe && probe <= high; probe = low ? (low + high + 1) / 2 : 0) {
        own[probe - 1] == other[probe - 1] ? low = probe : high = probe - 1;
      }
    }
    common[row] = low, prefixes[row] = {};
  }
  __syncthreads();

  // The tiles' pages in all give the length of a part.
  int total = 0;
  each_tile<Threads>(common, shape, [&](int, int, int pages) { total += pages; });
  const int part_pages = max(shape.least_pages, ceil_div(block_sum(total, scratch), shape.wanted_parts));

  // List the parts. Their order decides who computes them, and no result.
  each_tile<Threads>(common, shape, [&](int first, int count, int pages) {
    const int parts = ceil_div(pages, part_pages);
    const int item = atomicAdd(&placed_items, parts), partial = atomicAdd(&placed_parts, count * parts);
    for (int i = 0; i < parts; ++i) {
      const int begin = pages * i / parts, end = pages * (i + 1) / parts;
      list[item + i] = {starts[first], count, end * kPageSize - 1, slots[first], begin, end, partial + i, parts};
    }
    for (int i = 0; i < count; ++i) prefixes[first + i] = {pages, partial + i * parts, parts};
  });
  __syncthreads();
  for (int i = placed_items + threadIdx.x; i < shape.items; i += Threads) list[i] = {};
  __threadfence();
}

}  // namespace minimoe
