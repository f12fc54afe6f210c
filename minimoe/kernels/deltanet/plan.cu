// Lists a step's rows for DeltaNet's kernels, so that the host needs no lengths.
//
// Rows that go token by token and rows that go in chunks each get a list, and the chunks a third. Chunks end at
// multiples of 64 positions, which is where snapshots are taken. One warp does it all, once a step; latency bounds it.
#pragma once

#include "../include/deltanet.cuh"

namespace minimoe {

template <int Threads = 32>
__global__ __launch_bounds__(Threads) void plan_delta(const int* starts, const int* lengths, const int* sources,
                                                      const int* targets, const int* snapshots, int rows,
                                                      DeltaWork* singles, DeltaWork* long_rows, DeltaWork* chunks,
                                                      int single_items, int row_items, int chunk_items,
                                                      const int* accepted = nullptr, bool recurrent = false) {
  wait_for_inputs();  // and no early start of the next kernel, which may then read the plan at once

  // Gives this lane the first of `count` further places in a list.
  const auto reserve = [](int& placed, int count) {
    const int first = placed + warp_prefix(count);
    placed += __reduce_add_sync(kAllLanes, count);
    return first;
  };
  int placed[3] = {};
  for (int row = lane_id(); row - lane_id() < rows; row += 32) {
    DeltaWork work = {};
    if (row < rows) {
      const int token = starts[row], count = starts[row + 1] - token, position = lengths[row] - count;
      work = {token, count, position, position ? sources[row] : -1, targets[row], token};
      work.snapshot = count == 1 ? snapshots[token] : -1;
      work.accepted = accepted ? accepted[row] : -1;
    }
    const bool is_single = work.count == 1 || (work.count > 1 && (recurrent || work.accepted >= 0));
    const bool is_long = work.count > 1 && !is_single && row_items > 0;
    const int pieces = is_long ? ceil_div(work.position % kDeltaChunk + work.count, kDeltaChunk) : 0;
    const int single_at = reserve(placed[0], is_single), row_at = reserve(placed[1], is_long);
    const int chunk_at = reserve(placed[2], pieces);
    if (is_single) singles[single_at] = work;
    if (is_long) long_rows[row_at] = work;
    for (int i = 0, left = work.count; i < pieces; ++i) {
      work.count = chunk_tokens(work.position, left);
      chunks[chunk_at + i] = work;
      work.token += work.count, work.position += work.count, left -= work.count;
    }
  }

  // The rest of each list is empty.
  for (int i = placed[0] + lane_id(); i < single_items; i += 32) singles[i] = {};
  for (int i = placed[1] + lane_id(); i < row_items; i += 32) long_rows[i] = {};
  for (int i = placed[2] + lane_id(); i < chunk_items; i += 32) chunks[i] = {};
  __threadfence();
}

}  // namespace minimoe
