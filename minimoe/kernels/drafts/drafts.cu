// The bookkeeping of speculative decoding, which the host cannot do: it plans a step before it hears how many of the
// last step's drafts were accepted. drafts.py describes the tables.
//
// A thread takes one row. A few dependent loads bound both kernels.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

// Each slot's last token, drafts, samples and counts, as lines of one table.
struct Progress {
  Rows<int> lines;
  int drafts, slots;

  __device__ int& input(int slot, int i) const { return lines[i][slot]; }
  __device__ int& sample(int slot, int i) const { return lines[i ? drafts + i : 0][slot]; }
  __device__ int& accepted(int slot) const { return lines[2 * drafts + 1][slot]; }
  __device__ int& cached(int slot) const { return lines[2 * drafts + 2][slot]; }
};

// A row's sampled tokens: the first one's row of logits, their number, and the first one's position.
struct alignas(16) Sampled {
  int slot, pick, count, position;
};

struct StepRows {
  const int *starts, *slots, *sources, *picks;
  int *lengths, *positions, *snapshots;
  Rows<int> locations;  // [tables, tokens]
  int rows, tables;
};

__device__ inline int location(const int* pages, int position) {
  return pages[position / kPageSize] * kPageSize + position % kPageSize;
}

// `page_tables` is [tables * slots, pages]. There is a thread for each slot.
template <int Threads, int SnapshotSize>
__global__ __launch_bounds__(Threads) void place_rows(Progress progress, StepRows step, Rows<const int> page_tables,
                                                      Sampled* sampled, int* draws, int* accepted) {
  const int row = blockIdx.x * Threads + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (row >= progress.slots) return;
  sampled[row] = {-1, -1, 0, 0};
  if (row >= step.rows) return;
  accepted[row] = -1;
  const int start = step.starts[row], count = step.starts[row + 1] - start, slot = step.slots[row];
  if (count == 0) return;

  // A prompt's row is where the host put it.
  if (step.sources[start] != slot) {
    const int pick = step.picks[start + count - 1], length = step.lengths[row];
    if (pick >= 0) sampled[row] = {slot, pick, 1, length - 1}, draws[pick] = length;
    return;
  }

  const int first = progress.cached(slot), pick = step.picks[start];
  const int snapshot = step.snapshots ? step.snapshots[start] : -1;
  accepted[row] = progress.accepted(slot);
  sampled[row] = {slot, pick, count, first};
  step.lengths[row] = first + count;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    step.positions[start + i] = first + i;
    draws[pick + i] = first + i + 1;
    if (step.snapshots) step.snapshots[start + i] = (first + i + 1) % SnapshotSize ? -1 : snapshot;
  }
#pragma unroll 1
  for (int table = 0; table < step.tables; ++table) {
    const int* pages = page_tables[table * progress.slots + slot];
    const int page = first / kPageSize, here = pages[page], next = pages[(first + count - 1) / kPageSize];
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int position = first + i;
      step.locations[table][start + i] =
          (position / kPageSize == page ? here : next) * kPageSize + position % kPageSize;
    }
  }
}

// There is a thread for each row of `sampled`.
template <int Threads>
__global__ __launch_bounds__(Threads) void accept_drafts(Progress progress, const Sampled* sampled, int rows,
                                                         Rows<const int> page_table, int ahead, int limit,
                                                         Rows<int> out) {
  const int row = blockIdx.x * Threads + threadIdx.x;
  wait_for_inputs();
  start_next_kernel();
  if (row >= rows) return;
  const Sampled own = sampled[row];
  const bool real = own.count > 0;
  int accepted = 0;
  while (accepted + 1 < own.count && progress.sample(own.slot, accepted) == progress.input(own.slot, accepted + 1))
    ++accepted;
  const int token = real ? progress.sample(own.slot, accepted) : -1, position = own.position + accepted;
  if (real) {
    progress.input(own.slot, 0) = token;
    progress.accepted(own.slot) = accepted;
    progress.cached(own.slot) = position + 1;
  }

  out[0][row] = own.slot, out[1][row] = own.pick + accepted, out[2][row] = token;
#pragma unroll 1
  for (int i = 0; i < ahead; ++i)
    out[3 + i][row] = real && position + i < limit ? location(page_table[own.slot], position + i) : -1;
#pragma unroll 1
  for (int i = 0; i < ahead + 2; ++i) out[3 + ahead + i][row] = real ? min(position + i, limit - 1) : 0;
}

}  // namespace minimoe
