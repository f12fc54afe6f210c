// The last kernel of DeltaNet's prefill: each head's RMSNorm and output gate, in place.
//
// A block takes one chunk of one value head, and sixteen lanes one token at a time. Memory bandwidth bounds it.
#pragma once

#include "../include/deltanet.cuh"
#include "../include/residual.cuh"

namespace minimoe {

// The grid is (ValueHeads, items or fewer).
template <int KeyHeads, int ValueHeads>
__global__ __launch_bounds__(256, 4) void delta_finish(const DeltaArguments a, const DeltaWork* list, int items) {
  constexpr int kPasses = kDeltaChunk / 16;
  const int head = blockIdx.x, column = threadIdx.x % 16 * 8, line = threadIdx.x / 16;
  wait_for_inputs();
  start_next_kernel();
  const auto gain = load<8>(a.norm + column);
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const DeltaWork work = list[item];
    if (work.count == 0) break;

    // All loads are issued before the first is used.
    bf16* own = a.out + (int64_t(work.token + line) * ValueHeads + head) * kDeltaDim + column;
    Packed<bf16, 8> outputs[kPasses] = {}, gates[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (16 * pass + line >= work.count) continue;
      outputs[pass].read(own + 16 * pass * ValueHeads * kDeltaDim);
      gates[pass].read(a.qkvz[work.token + 16 * pass + line] + DeltaShape<KeyHeads, ValueHeads>::gate(head) + column);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float y[8], squares = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += outputs[pass][i] * outputs[pass][i];
      const float inverse = rsqrtf(warp_sum<16>(squares) / kDeltaDim + a.eps);
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] = outputs[pass][i] * inverse * gain[i] * silu(gates[pass][i]);
      if (16 * pass + line < work.count)
        *reinterpret_cast<uint4*>(own + 16 * pass * ValueHeads * kDeltaDim) = as_operand(y);
    }
  }
}

}  // namespace minimoe
