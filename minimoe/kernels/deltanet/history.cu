// Stores the convolution's history of the rows that keep several tokens in decode.cu.
//
// That kernel cannot: value heads share their key head's history, and one's block may end before another's begins.
// A block takes one row, and latency bounds it.
#pragma once

#include "../include/deltanet.cuh"

namespace minimoe {

template <int KeyHeads, int ValueHeads>
__global__ __launch_bounds__(256, 1) void delta_history(const DeltaArguments a, const DeltaWork* list, int items) {
  using Shape = DeltaShape<KeyHeads, ValueHeads>;
  wait_for_inputs();
  start_next_kernel();
  const DeltaWork work = list[blockIdx.x];
  if (work.count < 2 || work.accepted >= 0 || work.target < 0) return;
  for (int offset = work.count - (kTaps - 1); offset < work.count; ++offset) {
    const uint4* from = reinterpret_cast<const uint4*>(Shape::inputs(a, work, offset));
    uint4* to = reinterpret_cast<uint4*>(Shape::history(a, work.target, work.position + offset));
    for (int i = threadIdx.x; i < Shape::kChannels / 8; i += 256) to[i] = from ? from[i] : uint4{};
  }
}

}  // namespace minimoe
