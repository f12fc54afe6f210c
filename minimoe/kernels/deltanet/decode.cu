// Gated DeltaNet token by token: everything between a layer's projections, around one pass over the state.
//
// A block takes one value head of one row and holds its 128 x 128 state in registers, loaded while the kernel before
// still runs. Eight lanes share a row of it. The states' bandwidth bounds many rows, and latency few.
//
// Longer rows go in tiles: a tile's convolutions and gates side by side, then the delta rule for each token in turn.
// Every rounding is spelled out, so a token gets the same bits in any instance, wherever its row began.
#pragma once

#include "../include/deltanet.cuh"
#include "../include/residual.cuh"

namespace minimoe {

using Four = Vector<float, 4>;

// A thread's share of a head's state: of every fourth row from `first_row`, four columns in each 32.
struct StateShare {
  Four values[4][4] = {};  // [row][piece]

  __device__ static int first_row() { return threadIdx.x / 32 * 16 + lane_id() / 8; }
  __device__ static int offset(int row, int piece) {
    return (first_row() + 4 * row) * kDeltaDim + 32 * piece + lane_id() % 8 * 4;
  }
  __device__ static Four columns(const Four* vector, int piece) { return vector[piece * 8 + lane_id() % 8]; }

  __device__ void read(const float* matrix) {
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i / 4][i % 4] = load<4>(matrix + offset(i / 4, i % 4));
  }

  __device__ void write(float* matrix) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) store(matrix + offset(i / 4, i % 4), values[i / 4][i % 4]);
  }

  // This thread's rows of the product with a vector.
  __device__ Four times(const Four* vector) const {
    Four sums = {};
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const Four own = columns(vector, piece);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4] = fmaf(values[i / 4][piece][i % 4], own[i % 4], sums[i / 4]);
    }
    return {warp_sum<8>(sums[0]), warp_sum<8>(sums[1]), warp_sum<8>(sums[2]), warp_sum<8>(sums[3])};
  }

  __device__ void update(float decay, const Four& change, const Four* key) {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      const Four own = columns(key, piece);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& value = values[i / 4][piece][i % 4];
        value = fmaf(change[i / 4], own[i % 4], __fmul_rn(value, decay));
      }
    }
  }
};

// What one head keeps of one draft, so that the next step can apply it. These follow a state's history.
struct alignas(16) DraftRecord {
  Four key[32];
  Four change[32];            // by `threadIdx.x / 8`
  bf16 inputs[3][kDeltaDim];  // of the convolution
  float decay, unused[63];
};

__device__ inline float sum_of_squares(const Four& x) {
  return warp_sum(fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], __fmul_rn(x[0], x[0])))));
}

// `gates` is [2 * ValueHeads, Hidden]. The grid is (ValueHeads, items or fewer). With a `Tile` of 1, so is every row.
// A row that keeps several tokens leaves its target's history to history.cu. A tile of wide tokens needs the
// registers of a whole SM.
template <int KeyHeads, int ValueHeads, int Hidden, int Tile = 1, bool Drafts = false>
__global__ __launch_bounds__(256, Tile > 1 && Hidden > 2048 ? 1 : 2) void delta_decode(const DeltaArguments a,
                                                                                       const DeltaWork* list, int items,
                                                                                       Rows<const bf16> x,
                                                                                       const bf16* gates) {
  using Shape = DeltaShape<KeyHeads, ValueHeads>;
  using Row = typename BlockRow<Hidden, 8, 256>::template Loaded<bf16>;
  using Inputs = Packed<bf16, 4>;
  constexpr int kPast = kTaps - 1;
  static_assert(Tile <= 4, "eight lanes finish each token's gates");
  __shared__ Four qkv[Tile][3][32], output[Tile][32];
  __shared__ float2 gate_parts[Tile][8];
  const int warp = warp_id(), head = blockIdx.x, key_head = head / Shape::kSharing;
  // Warps 0 to 2 convolve the query, the key and the value, four channels a lane. Warp 3 takes the output.
  const int part = warp == 0 ? Shape::query(key_head) : warp == 1 ? Shape::key(key_head) : Shape::value(head);
  const int channel = (warp == 3 ? Shape::gate(head) : part) + lane_id() * 4;
  const auto record = [&](int state, int draft) {
    return reinterpret_cast<DraftRecord*>(Shape::history(a, state, 0) + kTaps * Shape::kChannels) + draft * ValueHeads +
           head;
  };
  const auto put = [](bf16* to, const Inputs& inputs) { store(reinterpret_cast<uint32_t*>(to), inputs.words); };

  start_early_or_wait(a.prefetch);
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const DeltaWork work = list[item];
    if (work.count == 0) break;
    const int count = Tile == 1 ? 1 : work.count, accepted = Drafts ? max(work.accepted, 0) : 0;
    const int kept = Drafts && work.accepted >= 0 ? 1 : count;  // the other tokens are drafts

    // Load all that earlier steps left: the state and the history.
    StateShare state;
    if (work.source >= 0) state.read(Shape::matrix(a, work.source, head));
    Inputs inputs[kPast + Tile] = {};
    if (warp < 3) {
#pragma unroll
      for (int age = 1; age <= kPast; ++age) {
        const bf16* from = Drafts && age <= accepted ? record(work.source, accepted - age)->inputs[warp] + lane_id() * 4
                                                     : Shape::history(a, work.source, work.position - age) + channel;
        if (age <= work.position) inputs[kPast - age].read(from);
      }
    }

    // Apply the last step's drafts that were accepted.
    if constexpr (Drafts) {
      if (threadIdx.x < 16 * accepted) prefetch_line(record(work.source, threadIdx.x / 16)->key + threadIdx.x % 16 * 8);
#pragma unroll 1
      for (int draft = 0; draft < accepted; ++draft) {
        const DraftRecord* from = record(work.source, draft);
        state.update(from->decay, Four(from->change[threadIdx.x / 8]), from->key);
      }
      if constexpr (Tile > 1) __syncthreads();  // before this step's take their place
    }

#pragma unroll 1
    for (int first = 0; first < count; first += Tile) {
      // The weights are on their way too when the inputs arrive.
      const int token = work.token + first, position = work.position + first, filled = min(Tile, count - first);
      const int saved = Tile == 1 ? 0 : kDeltaChunk - 1 - position % kDeltaChunk;  // the token that may ask for it
      const int snapshot = Tile == 1 ? work.snapshot : saved < filled ? a.snapshots[token + saved] : -1;
      const auto is_draft = [&](int t) { return Drafts && Tile > 1 && first + t >= kept && work.target >= 0; };
      Inputs taps[kTaps] = {};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (warp < 3) taps[tap].read(a.conv + tap * Shape::kChannels + channel);
      }
      Row strength_row, decay_row;  // read again for each tile, which frees their registers
      strength_row.read(gates + head * Hidden);
      decay_row.read(gates + (ValueHeads + head) * Hidden);
      const float a_log = a.a_log[head], dt_bias = a.dt_bias[head];
      if (first == 0) wait_for_inputs(), start_next_kernel();

      // The two gates' products, by all warps.
      Row tokens[Tile];
#pragma unroll
      for (int t = 0; t < Tile; ++t) {
        if (warp < 4) inputs[kPast + t].read(a.qkvz[token + min(t, filled - 1)] + channel);
        tokens[t].read(x[token + min(t, filled - 1)]);
      }
#pragma unroll
      for (int t = 0; t < Tile; ++t) {
        const float2 sums = {warp_sum(tokens[t].dot(strength_row)), warp_sum(tokens[t].dot(decay_row))};
        if (lane_id() == 0) gate_parts[t][warp] = sums;
      }

      // The convolution and the L2 norms. A state other than the source needs the older history too.
      if (warp < 3) {
#pragma unroll
        for (int t = 0; t < Tile; ++t) {
          Four mixed = {};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
#pragma unroll
            for (int tap = 0; tap < kTaps; ++tap) mixed[i] = fmaf(taps[tap][i], inputs[t + tap][i], mixed[i]);
            mixed[i] = silu(mixed[i]);
          }
          const float unit = unit_factor(sum_of_squares(mixed), warp == 0), factor = warp == 2 ? 1.0f : unit;
          qkv[t][warp][lane_id()] = {mixed[0] * factor, mixed[1] * factor, mixed[2] * factor, mixed[3] * factor};
        }
#pragma unroll
        for (int age = 0; age < kPast; ++age) {
          if (first == 0 && kept == 1 && work.target >= 0 && (age <= accepted || work.target != work.source))
            put(Shape::history(a, work.target, position - age) + channel, inputs[kPast - age]);
        }
#pragma unroll
        for (int t = 0; t < Tile; ++t) {
          if (snapshot >= 0 && t == saved) {
#pragma unroll
            for (int age = 0; age < kPast; ++age)
              put(Shape::history(a, snapshot, position + t - age) + channel, inputs[kPast + t - age]);
          }
          if (t < filled && is_draft(t))
            put(record(work.target, first + t - 1)->inputs[warp] + lane_id() * 4, inputs[kPast + t]);
        }
      } else if (const int t = warp - 4; Tile > 1 && t >= 0 && first + Tile + t < count) {
        // The idle warps bring the next tile's inputs near.
        const int parts[] = {Shape::query(key_head), Shape::key(key_head), Shape::value(head), Shape::gate(head)};
#pragma unroll
        for (int own : parts) prefetch_line(a.qkvz[token + Tile + t] + own + lane_id() * 4);
        for (int column = lane_id() * 64; column < Hidden; column += 2048) prefetch_line(x[token + Tile + t] + column);
      }
      __syncthreads();

      // The delta rule.
      const float2 gate_part = gate_parts[lane_id() / 8 % Tile][lane_id() % 8];
      const float strengths = sigmoid(warp_sum<8>(gate_part.x));
      const float decays = expf(log_decay(warp_sum<8>(gate_part.y), a_log, dt_bias));
      const auto save_state = [&](int t) {
        if (first + t == kept - 1 && work.target >= 0) state.write(Shape::matrix(a, work.target, head));
        if (t == saved && snapshot >= 0) state.write(Shape::matrix(a, snapshot, head));
      };
#pragma unroll 1
      for (int t = 0; t < filled; ++t) {
        const float strength = Tile == 1 ? strengths : __shfl_sync(kAllLanes, strengths, 8 * t);
        const float decay = Tile == 1 ? decays : __shfl_sync(kAllLanes, decays, 8 * t);
        Four change = state.times(qkv[t][1]);
#pragma unroll
        for (int row = 0; row < 4; ++row) {
          const float v = reinterpret_cast<const float*>(qkv[t][2])[StateShare::first_row() + 4 * row];
          change[row] = __fmul_rn(strength, fmaf(-decay, change[row], v));
        }
        state.update(decay, change, qkv[t][1]);
        const Four read = state.times(qkv[t][0]);
        if (lane_id() % 8 == 0) {
#pragma unroll
          for (int row = 0; row < 4; ++row)
            reinterpret_cast<float*>(output[t])[StateShare::first_row() + 4 * row] = read[row];
        }
        if (is_draft(t)) {
          DraftRecord* to = record(work.target, first + t - 1);
          if (lane_id() % 8 == 0) to->change[threadIdx.x / 8] = change;
          if (warp == 0) to->key[lane_id()] = qkv[t][1][lane_id()], to->decay = decay;
        }
        if constexpr (Tile > 1) save_state(t);
      }
      const Four gain = warp == 3 ? load<4>(a.norm + lane_id() * 4) : Four{};
      __syncthreads();

      // The gated norm, and then the way back of a lone token's state.
      if (warp == 3) {
#pragma unroll
        for (int t = 0; t < Tile; ++t) {
          Four y = output[min(t, filled - 1)][lane_id()];
          const float inverse = rsqrtf(fmaf(sum_of_squares(y), 1.0f / kDeltaDim, a.eps));
#pragma unroll
          for (int i = 0; i < 4; ++i) y[i] *= inverse * gain[i] * silu(inputs[kPast + t][i]);
          bf16* to = a.out + (int64_t(token + t) * ValueHeads + head) * kDeltaDim + lane_id() * 4;
          if (t < filled) store(to, convert<bf16>(y));
        }
      }
      if constexpr (Tile == 1) save_state(0);
#pragma unroll
      for (int i = 0; i < kPast; ++i) inputs[i] = inputs[Tile + i];
    }
  }
  if (blockIdx.x + blockIdx.y == 0) wait_for_inputs();  // even with no work, end after the kernel before
}

}  // namespace minimoe
