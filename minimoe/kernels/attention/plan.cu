// Cuts a step's rows into work items for the attention kernels, so that the host needs no lengths.
//
// A decode row is cut along its pages, into parts small enough to occupy the card. A longer row is cut only
// along its queries, the costliest tile first. One block does it all, once a step; latency bounds it.
#pragma once

#include <cub/block/block_scan.cuh>

#include "../include/attention.cuh"

namespace minimoe {

struct PlanShape {
  int rows, window;
  int decode_items, prefill_items, merge_items;  // the lengths of the outputs
  int wanted_parts, least_pages, tile_queries;
  int row_tokens = 1, decode_queries = 1;  // the most in a decode row, and in one of its items
  int segment_pages = 0;                   // if there are `Segments`: a row is then cut at every one, or not at all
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

  // A row's tiles of queries, the last first.
  const auto decodes = [&](const Work& row) { return row.queries <= shape.row_tokens; };
  const auto tile_size = [&](const Work& row) { return decodes(row) ? shape.decode_queries : shape.tile_queries; };
  const auto tiles_of = [&](const Work& row) { return ceil_div(row.queries, tile_size(row)); };
  const auto tile_of = [&](const Work& row, int i) -> Work {
    const int skipped = (tiles_of(row) - 1 - i) * tile_size(row), position = row.position + skipped;
    const int queries = min(tile_size(row), row.queries - skipped), first = max(first_page(position), row.first_page);
    return {row.token + skipped, queries, position, row.slot, first, ceil_div(position + queries, kPageSize), 0, 1};
  };

  // How a decode row's tiles are cut, given the length of a part. With no length, each page counts as one.
  const int segment = shape.segment_pages;
  int part_pages = 0;
  const auto parts_of = [&](const Work& tile) {
    const int span = tile.end_page - tile.first_page;
    if (part_pages == 0) return span;
    if (segment && span > part_pages) return ceil_div(tile.end_page, segment) - tile.first_page / segment;
    return ceil_div(span, part_pages);
  };
  const auto cut_at = [&](const Work& tile, int part, int parts) {
    if (segment && part < parts) return (tile.first_page / segment + part) * segment;
    return tile.first_page + (tile.end_page - tile.first_page) * part / parts;
  };
  const auto parts_in = [&](const Work& row) {
    int parts = 0;
    for (int i = 0; decodes(row) && i < tiles_of(row); ++i) parts += parts_of(tile_of(row, i));
    return parts;
  };
  const auto all_parts = [&] {
    int parts = 0;
    for (int row = threadIdx.x; row < shape.rows; row += Threads) parts += parts_in(whole_row(row));
    __syncthreads();
    return block_sum(parts, scratch);
  };

  // The pages in all give that length. Segments must also fit the list.
  part_pages = max(shape.least_pages, ceil_div(all_parts(), shape.wanted_parts));
  while (segment && part_pages < 1 << 24 && all_parts() > shape.decode_items) part_pages *= 2;

  // Each thread lists one row's items, at the places that a scan gives it.
  int64_t placed = 0;  // decode items in the low half, prefill items in the high
  for (int first = 0; first < shape.rows; first += Threads) {
    const Work row = whole_row(first + threadIdx.x);
    const int long_tiles = !decodes(row) && prefill ? tiles_of(row) : 0;
    int64_t before, all;
    Scan(scan).ExclusiveSum(int64_t(long_tiles) << 32 | parts_in(row), before, all);
    before += placed, placed += all;
    for (int i = 0; i < long_tiles; ++i) prefill[(before >> 32) + i] = tile_of(row, i);
    for (int i = 0, item = int(before); decodes(row) && i < tiles_of(row); ++i) {
      const Work tile = tile_of(row, i);
      const int parts = parts_of(tile), partial = item * shape.decode_queries;
      Work work = tile;
      work.end_page = tile.first_page, work.parts = parts, work.prefix = row.prefix;
      for (int part = 0; part < parts; ++part, work.prefix = {}) {
        work.first_page = work.end_page, work.end_page = cut_at(tile, part + 1, parts),
        work.first_part = partial + part;
        decode[item++] = work;
      }
      for (int query = 0; parts > 1 && query < tile.queries; ++query) {
        merge[atomicAdd(&cut_rows, 1)] = {tile.token + query, 1, 0, 0, 0, 0, partial + query * parts, parts};
      }
    }
    __syncthreads();
  }

  // The rest of each list is empty.
  for (int i = 3 * int(placed) + threadIdx.x; i < 3 * shape.decode_items; i += Threads) {
    reinterpret_cast<uint4*>(decode)[i] = {};  // the longest list, so neighbours store side by side
  }
  for (int i = (placed >> 32) + threadIdx.x; i < shape.prefill_items; i += Threads) prefill[i] = {};
  for (int i = cut_rows + threadIdx.x; i < shape.merge_items; i += Threads) merge[i] = {};
  __threadfence();
}

}  // namespace minimoe
