// Cuts a step's rows into work items for the attention kernels, so that the host needs no lengths.
//
// A row of one token is cut along its pages, into parts small enough to occupy the card. A longer row is cut
// along its queries, the costliest tile first. One block does it all, once a step; latency bounds it.
#pragma once

#include <cub/block/block_scan.cuh>

#include "../include/attention.cuh"

namespace minimoe {

struct PlanShape {
  int rows, window;
  int decode_items, prefill_items, merge_items;  // the lengths of the outputs
  int wanted_parts, least_pages, tile_queries;
};

// `prefixes` is what prefixes.cu found, or null.
template <int Threads>
__global__ __launch_bounds__(Threads) void plan_attention(const int* starts, const int* lengths, const int* slots,
                                                          PlanShape shape, Work* decode, Work* prefill, Work* merge,
                                                          const Prefix* prefixes = nullptr) {
  using Scan = cub::BlockScan<int64_t, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ int scratch[Threads / 32], cut_rows;
  if (threadIdx.x == 0) cut_rows = 0;
  wait_for_inputs();  // and no early start of the next kernel, which may then read the plan at once

  const auto first_page = [&](int position) { return max(0, position - shape.window + 1) / kPageSize; };
  const auto whole_row = [&](int row) -> Work {
    if (row >= shape.rows) return {};
    const int token = starts[row], queries = starts[row + 1] - token, length = lengths[row];
    const Prefix prefix = prefixes ? prefixes[row] : Prefix{};
    const int first = max(first_page(length - queries), prefix.pages);
    return {token, queries, length - queries, slots[row], first, ceil_div(length, kPageSize), 0, 0, prefix};
  };

  // The decode rows' pages in all give the length of a part.
  int pages = 0;
  for (int row = threadIdx.x; row < shape.rows; row += Threads) {
    const Work work = whole_row(row);
    pages += work.queries == 1 ? work.end_page - work.first_page : 0;
  }
  const int part_pages = max(shape.least_pages, ceil_div(block_sum(pages, scratch), shape.wanted_parts));

  // Each thread lists one row's items, at the places that a scan gives it.
  int64_t placed = 0;  // decode items in the low half, prefill items in the high
  for (int first = 0; first < shape.rows; first += Threads) {
    const Work row = whole_row(first + threadIdx.x);
    const int span = row.end_page - row.first_page;
    const int parts = row.queries == 1 ? ceil_div(span, part_pages) : 0;
    const int tiles = row.queries > 1 && prefill ? ceil_div(row.queries, shape.tile_queries) : 0;
    int64_t before, all;
    Scan(scan).ExclusiveSum(int64_t(tiles) << 32 | parts, before, all);
    before += placed, placed += all;
    for (int i = 0; i < parts; ++i) {
      const int begin = row.first_page + span * i / parts, end = row.first_page + span * (i + 1) / parts;
      decode[int(before) + i] = {
          row.token, 1, row.position, row.slot, begin, end, int(before), parts, i ? Prefix{} : row.prefix};
    }
    if (parts > 1) merge[atomicAdd(&cut_rows, 1)] = {row.token, 1, row.position, row.slot, 0, 0, int(before), parts};
    for (int i = 0; i < tiles; ++i) {
      const int skipped = (tiles - 1 - i) * shape.tile_queries, position = row.position + skipped;
      const int queries = min(shape.tile_queries, row.queries - skipped);
      prefill[(before >> 32) + i] = {row.token + skipped,
                                     queries,
                                     position,
                                     row.slot,
                                     first_page(position),
                                     ceil_div(position + queries, kPageSize),
                                     0,
                                     1};
    }
    __syncthreads();
  }

  // The rest of each list is empty.
  for (int i = int(placed) + threadIdx.x; i < shape.decode_items; i += Threads) decode[i] = {};
  for (int i = (placed >> 32) + threadIdx.x; i < shape.prefill_items; i += Threads) prefill[i] = {};
  for (int i = cut_rows + threadIdx.x; i < shape.merge_items; i += Threads) merge[i] = {};
  __threadfence();
}

}  // namespace minimoe
