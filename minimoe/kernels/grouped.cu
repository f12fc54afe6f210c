// The grouped product: each group's rows of x times that group's packed matrix, with bias and SwiGLU.
//
// The weights are the register operand, decoded on the way, and the tokens are the N dimension, so a
// product is only as wide as its group has tokens. A work item is up to `kTokens` tokens of one group by
// `kBands` bands of 64 weight rows. Blocks are persistent, and each works out the items for itself from
// the offsets. Producer warps fill a ring with weights and gathered tokens. Each band has `kSplit`
// consumer warpgroups, which take its chunks in turn and add their sums up at the end.
//
// Weight bandwidth bounds it at few tokens a group, and the tensor cores from about 64.
#include "include/formats.cuh"

namespace minimoe {

// A stack of `Groups` matrices with `Outputs` outputs (twice as many rows if gated) and `Columns` columns.
template <class Format_, int Groups, int Outputs, int Columns, bool Gated>
struct Matrices {
  using Format = Format_;
  static constexpr int kGroups = Groups, kOutputs = Outputs, kColumns = Columns;
  static constexpr bool kGated = Gated;
  static constexpr int kBands = ceil_div(Outputs, Gated ? 32 : 64), kChunks = ceil_div(Columns, 64);
};

// A stage of the ring holds `Chunks` chunks of each band. `Blocks` blocks share a processor.
template <int Tokens, int Bands, int Split, int Chunks, int Stages, int Blocks>
struct Tiling {
  static constexpr int kTokens = Tokens, kBands = Bands, kSplit = Split;
  static constexpr int kChunks = Chunks, kStages = Stages, kBlocks = Blocks;
  static constexpr int kTokenStep = Tokens <= 32 ? 8 : 16;
  static constexpr int kConsumers = 128 * Bands * Split, kGatherers = Tokens <= 32 ? 32 : 96;
  static constexpr int kProducers = 32 + kGatherers;
  static constexpr int kThreads = kConsumers + kProducers;
};

struct Epilogue {
  float factor;  // on the sums, before the bias
  float alpha, limit, shift;  // SwiGLU's
};

template <class M, class T>
struct GroupedProduct {
  using Format = typename M::Format;
  using Stages = Ring<T::kStages>;
  static_assert(M::kChunks % T::kChunks == 0 && T::kChunks % T::kSplit == 0);
  static constexpr int kSteps = M::kChunks / T::kChunks, kRowTiles = ceil_div(M::kBands, T::kBands);
  static constexpr int kTokenBytes = T::kChunks * T::kTokens * 128, kBandBytes = T::kChunks * kChunkBytes<Format>;

  struct Item {
    int group, first_row, tokens, first_band;
  };

  // Where each group's rows and token tiles start.
  struct Table {
    int first_row[M::kGroups + 1], first_tile[M::kGroups + 1];

    // By one warp.
    __device__ void fill(const int* offsets, int rows) {
      constexpr int kEach = ceil_div(M::kGroups, 32);
      const int first = lane_id() * kEach;
      int bounds[kEach + 1], tiles = 0;
#pragma unroll
      for (int i = 0; i <= kEach; ++i) {
        bounds[i] = offsets ? __ldcg(offsets + min(first + i, M::kGroups)) : first + i > 0 ? rows : 0;
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) tiles += ceil_div(bounds[i + 1] - bounds[i], T::kTokens);
      int before = warp_prefix(tiles);
      if (lane_id() == 0) first_row[0] = bounds[0], first_tile[0] = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        before += ceil_div(bounds[i + 1] - bounds[i], T::kTokens);
        if (first + i < M::kGroups) first_row[first + i + 1] = bounds[i + 1], first_tile[first + i + 1] = before;
      }
    }

    __device__ int items() const { return first_tile[M::kGroups] * kRowTiles; }

    // By a whole warp. Neighbouring items share their tokens, and then their weights, in the L2 cache.
    __device__ Item item(int index) const {
      const int tile = index / kRowTiles;
      int passed = 0;
      for (int g = lane_id(); g < M::kGroups; g += 32) passed += first_tile[g + 1] <= tile;
      const int group = __reduce_add_sync(kAllLanes, passed);
      const int row = first_row[group] + (tile - first_tile[group]) * T::kTokens;
      return {group, row, min(T::kTokens, first_row[group + 1] - row), index % kRowTiles * T::kBands};
    }
  };

  __device__ static Tile<T::kTokens> token_tile(int stage) { return {aligned_shared() + stage * kTokenBytes}; }

  __device__ static uint32_t band_at(int stage, int band) {
    return aligned_shared() + T::kStages * kTokenBytes + (stage * T::kBands + band) * kBandBytes;
  }

  // Where an item's weights start. A band past the end repeats the last, and is not stored.
  __device__ static const uint8_t* band_source(const uint8_t* weights, const Item& item, int band) {
    return weights + int64_t(item.group * M::kBands + min(item.first_band + band, M::kBands - 1)) * (kSteps * kBandBytes);
  }

  __device__ static void load_weights(const Stages& ring, const uint8_t* weights, const Item& item, int step) {
    const uint64_t policy = l2_policy(T::kTokens <= 64);
#if MINIMOE_HOPPER
    if (elect_one()) {
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) {
        ring.copy_bulk(band_at(ring.stage, band), band_source(weights, item, band) + step * kBandBytes, kBandBytes, policy);
      }
    }
#else
    for (int band = 0; band < T::kBands; ++band) {
      for (int at = lane_id() * 16; at < kBandBytes; at += 512) {
        copy_async(band_at(ring.stage, band) + at, band_source(weights, item, band) + step * kBandBytes + at, true, policy);
      }
    }
#endif
  }

  // One warp streams the weights. They do not depend on x, so it fills the ring before it waits for that.
  __device__ static void produce_weights(Stages ring, const Table& table, const uint8_t* weights) {
    for (int index = blockIdx.x; index < table.items(); index += gridDim.x) {
      const Item item = table.item(index);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step, ring.advance()) {
        if (ring.lap == 1 && ring.stage == 0) wait_for_inputs(), start_next_kernel();
        ring.acquire();
        load_weights(ring, weights, item, step);
        ring.publish();
      }
    }
  }

  // The other producer warps gather the tokens: eight threads copy one token's 128 bytes of a chunk.
  // The loop over a stage has no branch, as one warp's serial latency would otherwise bound the product.
  __device__ static void produce_tokens(Stages ring, const Table& table, Rows<const bf16> x, const int* source) {
    constexpr int kAtOnce = T::kGatherers / 8, kPasses = ceil_div(T::kTokens, kAtOnce);
    const int thread = threadIdx.x - T::kConsumers - 32, column = thread % 8 * 8, line = thread / 8;
    for (int index = blockIdx.x; index < table.items(); index += gridDim.x) {
      const Item item = table.item(index);
      uint32_t rows[kPasses];  // where each starts, in 16-byte units
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = item.first_row + min(pass * kAtOnce + line, item.tokens - 1);
        rows[pass] = (source ? __ldcg(source + row) : row) * uint32_t(x.stride / 8);
      }
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step, ring.advance()) {
        const int first_column = step * T::kChunks * 64 + column;
        const uint4* from = reinterpret_cast<const uint4*>(x.data + first_column);
        // The swizzle repeats every 8 rows, so two addresses serve all passes.
        const uint32_t to[2] = {token_tile(ring.stage).at(line, column), token_tile(ring.stage).at(line + kAtOnce, column)};
        ring.acquire();
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
          for (int chunk = 0; chunk < T::kChunks; ++chunk) {
            const bool inside = M::kColumns % 64 == 0 || first_column + chunk * 64 < M::kColumns;
            copy_async_if(pass * kAtOnce < item.tokens - line, to[pass % 2] + (pass / 2 * 2 * kAtOnce + chunk * T::kTokens) * 128,
                          from + rows[pass] + chunk * 8, inside);
          }
        }
        ring.publish();
      }
    }
  }

  // One item's sums, by the narrowest product that holds its tokens.
  template <int N>
  __device__ __forceinline__ static void multiply(Stages& ring, float* sums, int tokens, int warp) {
    if constexpr (N < T::kTokens) {
      if (tokens > N) return multiply<N + T::kTokenStep>(ring, sums, tokens, warp);
    }
    const int band = warp / 4 % T::kBands, turn = T::kSplit > 1 ? warp / 4 / T::kBands : 0;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, ring.advance()) {
      ring.wait();
      uint4 a[T::kChunks / T::kSplit][4];
#pragma unroll
      for (int i = 0; i < T::kChunks / T::kSplit; ++i) {
        const int chunk = i * T::kSplit + turn;
        if (!(VAR & 16) && i >= 2) finish_mma<0, 1>(sums);  // two chunks' operands in registers are enough
        Format::decode(band_at(ring.stage, band) + chunk * kChunkBytes<Format>, warp % 4, a[i]);
        start_mma<N, false>(sums, a[i], Tile<T::kTokens>{token_tile(ring.stage).at(0, chunk * 64)});
      }
      finish_mma<N>(sums);
      ring.release();
    }
  }

  // Adds the other turns' sums to the first's, which alone goes on.
  __device__ __forceinline__ static bool gather_turns(float (&sums)[T::kTokens / 2]) {
    if constexpr (T::kSplit > 1) {
      constexpr int kFirst = 128 * T::kBands;
      __shared__ float others[T::kTokens / 2][T::kConsumers - kFirst];
      sync_threads(1, T::kConsumers);  // the last item's have been read
#pragma unroll
      for (int i = 0; i < T::kTokens / 2; ++i) {
        if (threadIdx.x >= kFirst) others[i][threadIdx.x - kFirst] = sums[i];
      }
      sync_threads(1, T::kConsumers);
      if (threadIdx.x >= kFirst) return false;
#pragma unroll
      for (int i = 0; i < T::kTokens / 2; ++i) {
#pragma unroll
        for (int turn = 0; turn < T::kSplit - 1; ++turn) sums[i] += others[i][turn * kFirst + threadIdx.x];
      }
    }
    return true;
  }

  __device__ static float swiglu(float gate, float up, const Epilogue& e) {
    gate = fminf(gate, e.limit);
    up = fminf(fmaxf(up, -e.limit), e.limit) + e.shift;
    return __fdividef(gate * up, 1.0f + fast_exp2(gate * (-kLog2E * e.alpha)));
  }

  __device__ __forceinline__ static void consume(Stages ring, const Table& table, const bf16* bias, Rows<bf16> out,
                                                 const Epilogue& e) {
    const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    for (int index = blockIdx.x; index < table.items(); index += gridDim.x) {
      const Item item = table.item(index);
      const int strip = (item.first_band + warp / 4 % T::kBands) * 4 + warp % 4;
      const int upper = matrix_row<M::kGated>(strip, g, M::kOutputs), lower = matrix_row<M::kGated>(strip, g + 8, M::kOutputs);
      __nv_bfloat162 biases = as_pair(0);
      if (bias && upper >= 0) {
        const bf16* own = bias + item.group * M::kOutputs * (M::kGated ? 2 : 1);
        biases = {own[upper], own[lower]};
      }

      float sums[T::kTokens / 2] = {};
      multiply<T::kTokenStep>(ring, sums, __shfl_sync(kAllLanes, item.tokens, 0), warp);
      if (!gather_turns(sums)) continue;

      // Each block of sums is transposed, so that a lane holds neighbouring outputs of token g.
      const int column = M::kGated ? strip * 8 + 2 * t : strip * 16 + 4 * t;
      const int stored = column < M::kOutputs ? item.tokens - g : 0;
      bf16* to = out[item.first_row + g] + column;
#pragma unroll
      for (int first = 0; first < T::kTokens; first += 8, to += 8 * out.stride) {
        if (first % 32 == 0 && first >= item.tokens) break;
        float v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] = sums[first / 2 + i] * e.factor + float(i < 2 ? biases.x : biases.y);
        if constexpr (M::kGated) {
          const uint32_t pair = transpose(pack_pair(swiglu(v[0], v[2], e), swiglu(v[1], v[3], e)));
          if (first < stored) *reinterpret_cast<uint32_t*>(to) = pair;
        } else {
          const uint2 four = {transpose(pack_pair(v[0], v[1])), transpose(pack_pair(v[2], v[3]))};
          if (first < stored) *reinterpret_cast<uint2*>(to) = four;
        }
      }
    }
  }
};

// Row r of `out` comes from row source[r] of x, or from row r. Without `offsets`, group 0 has all `rows`.
// With `prefetch`, the weights and offsets are read before the kernel that writes x has ended.
template <class M, class T>
__global__ __launch_bounds__(T::kThreads, T::kBlocks) void grouped_linear(Rows<const bf16> x, const uint8_t* weights,
                                                                          const bf16* bias, const int* offsets,
                                                                          const int* source, Rows<bf16> out, int rows,
                                                                          Epilogue epilogue, bool prefetch) {
  using Product = GroupedProduct<M, T>;
  __shared__ typename Product::Stages::Barriers barriers;
  __shared__ typename Product::Table table;
  if (threadIdx.x == 32) barriers.init(T::kProducers, T::kConsumers / 32);
  if (!prefetch) wait_for_inputs();
  if (threadIdx.x < 32) table.fill(offsets, rows);
  __syncthreads();

  constexpr bool kWide = T::kTokens > 128;  // the sums need the producers' registers
  if (warp_id() >= T::kConsumers / 32) {
    if constexpr (kWide) set_registers<56>();
    if (warp_id() == T::kConsumers / 32) {
      Product::produce_weights(typename Product::Stages(barriers), table, weights);
    } else {
      wait_for_inputs();
      start_next_kernel();
      Product::produce_tokens(typename Product::Stages(barriers), table, x, source);
    }
    commit_copies();
    wait_for_copies<0>();
  } else {
    if constexpr (kWide) set_registers<T::kBands == 3 ? 152 : 224>();
    wait_for_inputs();
    start_next_kernel();
    Product::consume(typename Product::Stages(barriers), table, bias, out, epilogue);
  }
}

}  // namespace minimoe
