// The second kernel of DeltaNet's prefill: it carries each state through its row's chunks, on the tensor cores.
//
// The rows of S, one for each column of the values, are independent. So a consumer warpgroup keeps 64 of them in
// registers as float32 sums, and every product of a chunk takes the last one's sums as its register operand:
//   [X | O] = S [K | Q]^T;  U = (V^T - X exp(g)) T^T;  O = O exp(g) + U P^T;  S = S exp(last g) + U exp(last g - g) K.
// A producer warpgroup fills a ring with what prepare.cu left. Blocks are persistent. A long row is bound by the
// latency of that chain of products, and many rows by memory bandwidth.
#pragma once

#include "../include/deltanet.cuh"

namespace minimoe {

template <int KeyHeads, int ValueHeads, int StageCount>
struct DeltaScan {
  using Shape = DeltaShape<KeyHeads, ValueHeads>;
  using Stages = Ring<StageCount>;
  static constexpr int kSlices = 2 * ValueHeads, kStageBytes = 57 * 1024;

  struct Stage {
    Tile<2 * kDeltaChunk> keys_queries;
    Tile<kDeltaChunk> values, solved, scores;
    uint32_t decays;

    __device__ explicit Stage(int index) {
      const uint32_t base = aligned_shared() + index * kStageBytes;
      keys_queries = {base}, values = {base + 32768}, solved = {base + 40960}, scores = {base + 49152};
      decays = base + 57344;
    }
  };

  // Calls f(row, slice) for this block's items. A slice is half of a head.
  template <class F>
  __device__ __forceinline__ static void each_item(const DeltaWork* list, int items, F f) {
    for (int index = blockIdx.x; index / kSlices < items; index += gridDim.x) {
      const DeltaWork row = list[index / kSlices];
      if (row.count == 0) return;
      f(row, index % kSlices);
    }
  }

  // Calls f(first token, count) for a row's chunks, and keep(state, last token) for each state that one ends with.
  template <class F, class Keep>
  __device__ __forceinline__ static void each_chunk(const DeltaArguments& a, const DeltaWork& row, F f, Keep keep) {
    const int total = __shfl_sync(kAllLanes, row.count, 0), position = __shfl_sync(kAllLanes, row.position, 0);
#pragma unroll 1
    for (int done = 0; done < total;) {
      const int count = chunk_tokens(position + done, total - done);
      const int snapshot = a.snapshots[row.token + done + count - 1];
      f(row.token + done, count);
      done += count;
#pragma unroll 1
      for (int copy = 0; copy < 2; ++copy) {
        const int state = copy == 0 ? snapshot : done == total ? row.target : -1;
        if (state >= 0) keep(state, done - 1);
      }
    }
  }

  // Eight threads copy 64 columns of one token. Tokens past the chunk's end become zeros, which change nothing.
  __device__ static void load_chunk(const Stage& to, const Prepared& from, int slice, int first, int count) {
    const int thread = threadIdx.x % 128, column = thread % 8 * 8, head = slice / 2, key_head = head / Shape::kSharing;
#pragma unroll
    for (int pass = 0; pass < kDeltaChunk; pass += 16) {
      const int line = pass + thread / 8;
      const bool real = line < count;
      const int64_t token = first + (real ? line : 0);
      const bf16* mixed = from.mixed + token * Shape::kChannels + column;
      const bf16* triangles = from.triangles + (token * ValueHeads + head) * 2 * kDeltaChunk + column;
#pragma unroll
      for (int panel = 0; panel < kDeltaDim; panel += 64) {
        copy_async(to.keys_queries.at(line, panel + column), mixed + Shape::key(key_head) + panel, real);
        copy_async(to.keys_queries.at(kDeltaChunk + line, panel + column), mixed + Shape::query(key_head) + panel,
                   real);
      }
      copy_async(to.values.at(line, column), mixed + Shape::value(0) + slice * 64, real);
      copy_async(to.solved.at(line, column), triangles, real);
      copy_async(to.scores.at(line, column), triangles + kDeltaChunk, real);
    }
    if (thread < kDeltaChunk) {
      const int64_t token = first + min(thread, count - 1);
      copy_async(to.decays + 16 * thread, from.decays + token * ValueHeads + head, thread < count);
    }
  }

  // The producer also keeps the convolution's history. Each thread has channels of its own for a whole row, so a
  // snapshot reads the source's before the target overwrites them.
  __device__ static void produce(Stages ring, const DeltaArguments& a, const DeltaWork* list, int items,
                                 const Prepared& prepared) {
    each_item(list, items, [&](const DeltaWork& row, int slice) {
      const auto request = [&](int first, int count) {
        ring.acquire();
        load_chunk(Stage(ring.stage), prepared, slice, first, count);
        ring.publish();
        ring.advance();
      };
      const auto keep = [&](int state, int last) {
        const int channel = (slice * 128 + threadIdx.x % 128) * 8;
        for (int offset = last + 2 - kTaps; offset <= last && channel < Shape::kChannels; ++offset) {
          const bf16* from = Shape::inputs(a, row, offset);
          store(Shape::history(a, state, row.position + offset) + channel,
                from ? load<8>(from + channel) : Vector<bf16, 8>{});
        }
      };
      each_chunk(a, row, request, keep);
    });
    commit_copies();
    wait_for_copies<0>();
  }

  // Advances `state` by one chunk, and leaves the chunk's outputs in the second half of `sums`.
  __device__ __forceinline__ static void advance(const Stage& stage, float (&state)[64], float (&sums)[64], int warp) {
    const float4* decays = shared_pointer<float4>(stage.decays) + lane_id() % 4 * 2;  // of this lane's first token
    float* outputs = sums + 32;

    // What the state holds for each key and each query.
    uint4 held[8], errors[4], corrections[4], decayed[4];
#pragma unroll
    for (int i = 0; i < 8; ++i) held[i] = as_operand(state + 8 * i);
    start_mma<2 * kDeltaChunk, false>(sums, held, stage.keys_queries, 0, false);
    const float whole = shared_pointer<float4>(stage.decays)->z;
#pragma unroll
    for (int i = 0; i < 64; ++i) state[i] *= whole;
    float grown[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) grown[i] = decays[i / 2 * 8 + i % 2].x;
    finish_mma<2 * kDeltaChunk>(sums);

    // Each value's error, and from those the corrections.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int token = 16 * step + lane_id() / 16 * 8 + lane_id() % 8;
      const uint4 v = load_matrices<true>(stage.values.at(token, warp * 16 + lane_id() / 8 % 2 * 8));
      const uint32_t pairs[4] = {v.x, v.y, v.z, v.w};
      float error[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
        error[i] = value - grown[4 * step + i / 4 * 2 + i % 2] * sums[8 * step + i];
      }
      errors[step] = as_operand(error);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) outputs[i] *= grown[i / 4 * 2 + i % 2];
    float u[32], left[16];
    start_mma<kDeltaChunk, false>(u, errors, stage.solved, 0, false);
#pragma unroll
    for (int i = 0; i < 16; ++i) left[i] = decays[i / 2 * 8 + i % 2].y;
    finish_mma<kDeltaChunk>(u);

    // The corrections join the state, and the outputs of the tokens from their own on.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      corrections[step] = as_operand(u + 8 * step);
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; ++i) u[i] *= left[i / 4 * 2 + i % 2];
      decayed[step] = as_operand(u + 8 * step);
    }
    pin_sums<kDeltaChunk>(outputs), pin_sums<kDeltaDim>(state);
    start_mma<kDeltaChunk, false>(outputs, corrections, stage.scores);
    start_mma<kDeltaDim, true>(state, decayed, stage.keys_queries);
    finish_mma<kDeltaChunk, 1>(outputs);
  }

  __device__ __forceinline__ static void consume(Stages ring, const DeltaArguments& a, const DeltaWork* list,
                                                 int items) {
    const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    each_item(list, items, [&](const DeltaWork& row, int slice) {
      const auto pair_in = [&](int state, int i) {
        const int line = slice % 2 * 64 + warp * 16 + g + i % 2 * 8;
        return reinterpret_cast<float2*>(Shape::matrix(a, state, slice / 2) + line * kDeltaDim + i / 2 * 8) + t;
      };
      float state[64];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float2 pair = row.source >= 0 ? *pair_in(row.source, i) : float2{};
        state[2 * i] = pair.x, state[2 * i + 1] = pair.y;
      }

      const auto compute = [&](int first, int count) {
        float sums[64];
        ring.wait();
        fence_async_reads();
        advance(Stage(ring.stage), state, sums, warp);
        // The outputs are transposed, so that a lane holds neighbouring columns of token g.
        bf16* to = a.out + (int64_t(first + g) * kSlices + slice) * 64 + warp * 16 + 2 * t;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const uint32_t pair = transpose(pack_pair(sums[32 + 2 * i], sums[33 + 2 * i]));
          if (i / 2 * 8 + g < count) *reinterpret_cast<uint32_t*>(to + i / 2 * 8 * kSlices * 64 + i % 2 * 8) = pair;
        }
        finish_mma<kDeltaDim>(state);
        ring.release();
        ring.advance();
      };
      const auto keep = [&](int index, int) {
#pragma unroll
        for (int i = 0; i < 32; ++i) *pair_in(index, i) = {state[2 * i], state[2 * i + 1]};
      };
      each_chunk(a, row, compute, keep);
    });
  }
};

// Shared memory: the stages, and 1,024 bytes.
template <int KeyHeads, int ValueHeads, int Stages>
__global__ __launch_bounds__(256, 1) void delta_scan(const __grid_constant__ DeltaArguments a, const DeltaWork* list,
                                                     int items, const __grid_constant__ Prepared prepared) {
  using Scan = DeltaScan<KeyHeads, ValueHeads, Stages>;
  __shared__ typename Ring<Stages>::Barriers barriers;
  if (threadIdx.x == 0) barriers.init(128, 128);
  __syncthreads();
  wait_for_inputs();
  start_next_kernel();
  if (warp_id() >= 4) {
    Scan::produce(Ring<Stages>(barriers), a, list, items, prepared);
  } else {
    Scan::consume(Ring<Stages>(barriers), a, list, items);
  }
}

}  // namespace minimoe
