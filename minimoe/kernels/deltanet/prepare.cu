// The first of three kernels of DeltaNet's prefill: all of the chunked delta rule that does not need the state.
//
// Within a chunk, token i's correction is u_i = b_i (v_i - exp(g_i) S k_i) - sum over j < i of A_ij u_j, where S is the
// state before the chunk and A_ij = b_i exp(g_i - g_j) k_i . k_j. So U = T (V - exp(g) K S^T), with T = (I + A)^-1 b.
// A block takes one chunk of one key head and its value heads. Memory bandwidth bounds it.
#pragma once

#include "../include/deltanet.cuh"
#include "../include/residual.cuh"

namespace minimoe {

template <int KeyHeads, int ValueHeads>
struct DeltaPrepare {
  using Shape = DeltaShape<KeyHeads, ValueHeads>;
  using Triangle = float[kDeltaChunk][kDeltaChunk + 4];  // the padding spares bank conflicts
  static constexpr int kSharing = Shape::kSharing, kRun = 8;

  struct alignas(8) Gates {
    float g[kSharing][kDeltaChunk], strength[kSharing][kDeltaChunk];  // g in units of log2
  };

  // Queries in rows 0 to 63, and keys below them.
  __device__ static Tile<2 * kDeltaChunk> tile() { return {aligned_shared()}; }

  // By one warp, two tokens a lane. Tokens past the chunk's end neither decay nor write.
  __device__ static void find_gates(const DeltaArguments& a, const DeltaWork& work, const float* logits, int head,
                                    Gates& gates, float4* decays) {
    float g[2] = {}, strength[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * lane_id() + i >= work.count) continue;
      const float* own = logits + int64_t(work.token + 2 * lane_id() + i) * 2 * ValueHeads + head;
      strength[i] = sigmoid(own[0]), g[i] = log_decay(own[ValueHeads], a.a_log[head], a.dt_bias[head]);
    }
    const float through = warp_running_sum(g[0] + g[1]), before = __shfl_up_sync(kAllLanes, through, 1);
    g[0] += lane_id() ? before : 0.0f, g[1] = through;
    const int end = work.count - 1;
    const float last = __shfl_sync(kAllLanes, end % 2 ? g[1] : g[0], end / 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      gates.g[head % kSharing][token] = g[i] * kLog2E, gates.strength[head % kSharing][token] = strength[i];
      if (token < work.count)
        decays[int64_t(work.token + token) * ValueHeads + head] = {expf(g[i]), expf(last - g[i]), expf(last), 0};
    }
  }

  // Sixteen lanes convolve one head over a run of tokens. Part 0 is the query, 1 the key, and the others are values.
  __device__ static void convolve(const DeltaArguments& a, const DeltaWork& work, int part, int first, bf16* mixed) {
    const int column = lane_id() % 16 * 8, key_head = blockIdx.x;
    const int channel = column + (part == 0   ? Shape::query(key_head)
                                  : part == 1 ? Shape::key(key_head)
                                              : Shape::value(key_head * kSharing + part - 2));
    Packed<bf16, 8> inputs[kRun + kTaps - 1] = {}, taps[kTaps];
#pragma unroll
    for (int i = 0; i < kRun + kTaps - 1; ++i) {
      const int offset = min(first + i + 1 - kTaps, work.count - 1);
      const bf16* from = i < kTaps - 1 ? Shape::inputs(a, work, offset) : a.qkvz[work.token + offset];
      if (i >= kTaps - 1 || from) inputs[i].read(from + channel);
    }
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) taps[tap].read(a.conv + tap * Shape::kChannels + channel);
    bf16* to = mixed + int64_t(work.token + first) * Shape::kChannels + channel;
    uint4 packed[kRun];
#pragma unroll
    for (int token = 0; token < kRun; ++token) {
      float y[8] = {}, squares = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) y[i] += taps[tap][i] * inputs[token + tap][i];
        y[i] = silu(y[i]), squares += y[i] * y[i];
      }
      const float factor = unit_factor(warp_sum<16>(squares), part == 0);
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] *= part < 2 ? factor : 1.0f;
      packed[token] = as_operand(y);

      // Two tokens are stored at a time, so that no branch parts their work.
#pragma unroll
      for (int done = token - 1; token % 2 && done <= token; ++done) {
        if (part < 2) store16(tile().at(part * kDeltaChunk + first + done, column), packed[done]);
        if (first + done < work.count) *reinterpret_cast<uint4*>(to + done * Shape::kChannels) = packed[done];
      }
    }
  }

  // Two threads find a column of T by forward substitution, in float32, each holding four of every eight rows.
  // `transposed[j][i]` is A_ij.
  __device__ static void solve(const Triangle& transposed, int column, float strength, bf16* to, int rows) {
    // On other cards, the compiler would hold all that follows from this through the whole kernel, and spill.
    const int first = kHopper ? lane_id() % 2 * 4 : opaque(lane_id() % 2 * 4);
    const auto row_of = [&](int i) { return i / 4 * 8 + first + i % 4; };
    float x[kDeltaChunk / 2];
#pragma unroll
    for (int i = 0; i < kDeltaChunk / 2; ++i) x[i] = row_of(i) == column ? strength : 0.0f;
#pragma unroll
    for (int j = 0; j < kDeltaChunk - 1; ++j) {
      const float known = __shfl_sync(kAllLanes, x[j / 8 * 4 + j % 4], j / 4 % 2, 2);
#pragma unroll
      for (int eight = (j + 1) / 8; eight < 8; ++eight) {
        const auto entries = load<4>(&transposed[j][8 * eight + first]);
#pragma unroll
        for (int i = 0; i < 4; ++i) x[4 * eight + i] -= entries[i] * known;
      }
    }
#pragma unroll
    for (int i = 0; i < kDeltaChunk / 2; ++i) {
      if (row_of(i) < rows) to[row_of(i) * ValueHeads * 2 * kDeltaChunk] = bf16(x[i]);
    }
  }
};

// `logits` is [tokens, 2 * ValueHeads]. The grid is (KeyHeads, items or fewer). Shared memory: the tile or the
// triangles, whichever is larger, and 1,024 bytes.
template <int KeyHeads, int ValueHeads>
__global__ __launch_bounds__(256, kHopper ? 2 : 1) void delta_prepare(const DeltaArguments a, const DeltaWork* list,
                                                                      int items, const float* logits,
                                                                      const Prepared out) {
  using Prepare = DeltaPrepare<KeyHeads, ValueHeads>;
  constexpr int kSharing = Prepare::kSharing, kRuns = kDeltaChunk / Prepare::kRun;
  __shared__ typename Prepare::Gates gates;
  auto* triangles = shared_pointer<typename Prepare::Triangle>(aligned_shared());
  const int warp = warp_id(), first_head = blockIdx.x * kSharing;
  wait_for_inputs();
  start_next_kernel();

  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const DeltaWork work = list[item];
    if (work.count == 0) break;
    const auto rows_of = [&](int shared_head, int token) {
      return out.triangles + (int64_t(work.token + token) * ValueHeads + first_head + shared_head) * 2 * kDeltaChunk;
    };

    // The gates, and the convolution with its norms.
    if (warp < kSharing) Prepare::find_gates(a, work, logits, first_head + warp, gates, out.decays);
#pragma unroll 1
    for (int task = threadIdx.x / 16; task < (2 + kSharing) * kRuns; task += 16) {
      Prepare::convolve(a, work, task / kRuns, task % kRuns * Prepare::kRun, out.mixed);
    }
    __syncthreads();

    // Warps 0 to 3 each take 16 rows of q k^T, and the others of k k^T.
    float products[kDeltaChunk / 2] = {};
    const Tile<2 * kDeltaChunk> keys{Prepare::tile().at(kDeltaChunk, 0)};
#pragma unroll
    for (int k = 0; k < kDeltaDim; k += 16) {
      const uint4 rows = load_matrices(Prepare::tile().at(warp * 16 + lane_id() % 16, k + lane_id() / 16 * 8));
      warp_mma<kDeltaChunk, false>(products, rows, keys, k);
    }
    __syncthreads();  // the triangles take the tile's place

    // Each value head decays them by its own gates, and keeps what is causal.
#pragma unroll 1
    for (int head = 0; head < kSharing; ++head) {
      const int first_i = warp % 4 * 16 + lane_id() / 4, first_j = lane_id() % 4 * 2;
      const int reach = warp < 4;  // an output sees its own token's correction, and a correction does not
      float entries[kDeltaChunk / 2];
#pragma unroll
      for (int at = 0; at < kDeltaChunk / 2; ++at) {
        const int i = first_i + at / 2 % 2 * 8, j = first_j + at / 4 * 8 + at % 2;
        const float exponent = gates.g[head][i] - gates.g[head][j];
        entries[at] = products[at] * fast_exp2(j < i + reach ? exponent : -kInfinity);
      }
      if (warp >= 4) {
        const float strengths[2] = {gates.strength[head][first_i], gates.strength[head][first_i + 8]};
#pragma unroll
        for (int at = 0; at < kDeltaChunk / 2; ++at) {
          triangles[head][first_j + at / 4 * 8 + at % 2][first_i + at / 2 % 2 * 8] =
              entries[at] * strengths[at / 2 % 2];
        }
      } else {
#pragma unroll
        for (int at = 0; at < kDeltaChunk / 2; at += 2) {
          const int i = first_i + at / 2 % 2 * 8;
          uint32_t* to = reinterpret_cast<uint32_t*>(rows_of(head, i) + kDeltaChunk + first_j) + at / 4 * 4;
          if (i < work.count) *to = pack_pair(entries[at], entries[at + 1]);
        }
      }
    }
    __syncthreads();

    // The triangular solve.
#pragma unroll 1
    for (int head = warp / 4, column = threadIdx.x % 128 / 2; head < kSharing; head += 2) {
      Prepare::solve(triangles[head], column, gates.strength[head][column], rows_of(head, 0) + column, work.count);
    }
    __syncthreads();
  }
}

}  // namespace minimoe
