// The grouped product: each group's rows of x times that group's packed matrix, with bias and SwiGLU.
//
// The weights are the register operand, decoded on the way, and the tokens are the N dimension, so a
// product is only as wide as its group has tokens. A work item is up to `kTokens` tokens of one group by
// `kBands` bands of 64 weight rows. Blocks are persistent, and each works out the items for itself from
// the offsets. Producer warps fill a ring with weights and gathered tokens. Each band has `kSplit`
// consumer warpgroups, which take its chunks in turn and add their sums up at the end.
//
// Weight bandwidth bounds it at few tokens a group, and the tensor cores from about 64.
#pragma once

#include "../include/product.cuh"

namespace minimoe {

// A stage of the ring holds `Chunks` chunks of each band. `Blocks` blocks share an SM.
template <int Tokens, int Bands, int Split, int Chunks, int Stages, int Blocks>
struct Tiling {
  static constexpr int kTokens = Tokens, kBands = Bands, kSplit = Split;
  static constexpr int kChunks = Chunks, kStages = Stages, kBlocks = Blocks;
  // Up to here an item takes mma.sync, which gives wgmma's bits and waits less. The other tilings measure no gain.
  static constexpr int kWarpTokens = Tokens == 8 || Tokens == 64 ? 16 : 0;
  static constexpr int kTokenStep = Tokens <= 48 ? 8 : 16;
  static constexpr int kConsumers = 128 * Bands * Split, kGatherers = Tokens <= 32 ? 32 : 96;
  static constexpr int kProducers = 32 + kGatherers;
  static constexpr int kThreads = kConsumers + kProducers;
};

// With `InFp8`, x holds the codes of `quantize_tokens`, two to an element, and the products are in FP8.
template <class M, class T, bool InFp8>
struct GroupedProduct {
  using Format = typename M::Format;
  using Stages = Ring<T::kStages>;
  static_assert(M::kChunks % T::kChunks == 0 && T::kChunks % T::kSplit == 0);
  static constexpr int kSteps = M::kChunks / T::kChunks, kRowTiles = ceil_div(M::kBands, T::kBands);
  static_assert(!InFp8 || (T::kChunks == 2 && T::kSplit == 1 && M::kColumns % 128 == 0));
  static constexpr int kPanels = InFp8 ? 1 : T::kChunks;  // of tokens, in a stage
  static constexpr int kTokenBytes = kPanels * T::kTokens * 128, kBandBytes = T::kChunks * kChunkBytes<Format>;

  struct Item {
    int group, first_row, tokens, first_band;
  };

  // Where each group's rows and token tiles start.
  struct Table {
    int first_row[M::kGroups + 1], first_tile[M::kGroups + 1];

    __device__ int middle_row() const { return first_row[0] + (first_row[M::kGroups] - first_row[0]) / 2; }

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

    // Calls f(item) for each of this block's. A few blocks alone cannot use all the bandwidth, so up to an
    // eighth of them stay idle if that fills the last round, unless a relay does.
    template <class F>
    __device__ __forceinline__ void each_item(const Relay& relay, F f) const {
      const int items = first_tile[M::kGroups] * kRowTiles;
      const int enough = ceil_div(items, max(1, ceil_div(items, gridDim.x)));
      const int blocks = !relay.pending && 8 * enough >= 7 * gridDim.x ? enough : gridDim.x;
      if (blockIdx.x >= blocks) return;
      for (int index = blockIdx.x; index < items; index += blocks) f(item(index, blocks));
    }

    // By a whole warp. Neighbouring items share their tokens, and then their weights, in the L2 cache. If the last
    // bands of a matrix make a smaller item, each round deals that to other blocks.
    __device__ Item item(int index, int blocks) const {
      const int tile = index / kRowTiles, turned = M::kBands % T::kBands ? tile * kRowTiles / blocks : 0;
      int passed = 0;
      for (int g = lane_id(); g < M::kGroups; g += 32) passed += first_tile[g + 1] <= tile;
      const int group = __reduce_add_sync(kAllLanes, passed);
      // A group's tiles are of about one size, as a small remainder would cost nearly as much as a larger one.
      const int steps = (first_tile[group + 1] - first_tile[group]) * T::kTokenStep;
      const int size =
          T::kTokens <= 32 ? T::kTokens : ceil_div(first_row[group + 1] - first_row[group], steps) * T::kTokenStep;
      const int row = first_row[group] + (tile - first_tile[group]) * size;
      return {group, row, min(size, first_row[group + 1] - row), (index + turned) % kRowTiles * T::kBands};
    }
  };

  __device__ static Tile<T::kTokens> token_tile(int stage) { return {aligned_shared() + stage * kTokenBytes}; }

  __device__ static uint32_t band_at(int stage, int band) {
    return aligned_shared() + T::kStages * kTokenBytes + (stage * T::kBands + band) * kBandBytes;
  }

  __device__ static void load_weights(const Stages& ring, const uint8_t* first_band, const Item& item, int step) {
    const uint64_t policy = l2_policy(T::kTokens <= 64);
#pragma unroll
    for (int band = 0; band < T::kBands; ++band) {
      if (M::kBands % T::kBands && item.first_band + band >= M::kBands) break;
      const uint8_t* from = first_band + band * M::kBandBytes + step * kBandBytes;
      ring.copy_by_warp(band_at(ring.stage, band), from, kBandBytes, policy);
    }
  }

  // One warp streams the weights. They do not depend on x, so it fills the ring before it waits for that.
  __device__ static void produce_weights(Stages ring, const Table& table, const ProductArguments& a) {
    table.each_item(a.relay, [&](const Item& item) {
      const uint8_t* first_band = M::band(a.weights, a.places, item.group, item.first_band);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step, ring.advance()) {
        if (ring.lap == 1 && ring.stage == 0 && !a.relay.follows()) wait_for_inputs(), start_next_kernel();
        ring.acquire();
        load_weights(ring, first_band, item, step);
        ring.publish_copied();
      }
    });
  }

  // The other producer warps gather the tokens: eight threads copy one token's 128 bytes of a chunk.
  // The loop over a stage has no branch, as one warp's serial latency would otherwise bound the product.
  __device__ static void produce_tokens(Stages ring, const Table& table, const ProductArguments& a) {
    constexpr int kAtOnce = T::kGatherers / 8, kPasses = ceil_div(T::kTokens, kAtOnce);
    const int thread = threadIdx.x - T::kConsumers - 32, column = thread % 8 * 8, line = thread / 8;
    const bool ahead = a.relay.follows() && a.relay.has_passed();
    if (!ahead) wait_for_inputs();
    start_next_kernel();
    table.each_item(a.relay, [&](const Item& item) {
      if (ahead && item.first_row + item.tokens > table.middle_row()) wait_for_inputs();
      uint32_t rows[kPasses];  // where each starts, in 16-byte units
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = item.first_row + min(pass * kAtOnce + line, item.tokens - 1);
        rows[pass] = (a.source ? __ldcg(a.source + row) : row) * uint32_t(a.x.stride / 8);
      }
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step, ring.advance()) {
        const int first_column = step * kPanels * 64 + column;
        const uint4* from = reinterpret_cast<const uint4*>(a.x.data + first_column);
        asm volatile("" : "+l"(from));  // or newer compilers hold a pointer for each copy, and spill
        // The swizzle repeats every 8 rows, so two addresses serve all passes.
        const auto tile = token_tile(ring.stage);
        const uint32_t to[2] = {tile.at(line, column), tile.at(line + kAtOnce, column)};
        ring.acquire();
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            const bool inside = M::kColumns % 64 == 0 || first_column + panel * 64 < M::kColumns;
            const int offset = (pass / 2 * 2 * kAtOnce + panel * T::kTokens) * 128;
            copy_async_if(pass * kAtOnce < item.tokens - line, to[pass % 2] + offset, from + rows[pass] + panel * 8,
                          inside);
          }
        }
        ring.publish();
      }
    });
    wait_for_inputs();  // even when ahead, end after the kernel before
  }

  // Adds one stage to the sums of N tokens.
  template <int N>
  __device__ __forceinline__ static void add_stage(int stage, float* sums, int warp) {
    const int band = warp / 4 % T::kBands, turn = T::kSplit > 1 ? warp / 4 / T::kBands : 0;
    constexpr int kOwn = T::kChunks / T::kSplit, kAhead = Format::kBits == 4;  // so few registers are read early
    const Tile<T::kTokens> tokens{token_tile(stage).at(0, turn * 64)};
    Share<Format> shares[kOwn];
    uint4 a[kOwn][4];
    const auto read = [&](int i) {
      shares[i].read(band_at(stage, band) + (i * T::kSplit + turn) * kChunkBytes<Format>, warp % 4);
    };
    fence_async_reads();
    if (kAhead) read(0);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (kAhead && i + 1 < kOwn) read(i + 1);
      if (i >= 2) finish_mma<0, 1>(sums);  // two chunks' operands in registers are enough
      if (!kAhead) read(i);
      Format::decode(shares[i], a[i]);
      start_mma<N, false>(sums, a[i], tokens, i * T::kSplit * 64);
    }
    finish_mma<N>(sums);
  }

  // The same with mma.sync.
  template <int N>
  __device__ __forceinline__ static void add_stage_by_warp(int stage, float* sums, int warp) {
    const int band = warp / 4 % T::kBands, turn = T::kSplit > 1 ? warp / 4 / T::kBands : 0;
#pragma unroll
    for (int i = 0; i < T::kChunks / T::kSplit; ++i) {
      const int chunk = i * T::kSplit + turn;
      Share<Format> share;
      share.read(band_at(stage, band) + chunk * kChunkBytes<Format>, warp % 4);
      uint4 tokens[2][N / 8], a[4];
#pragma unroll
      for (int j = 0; j < N / 4; ++j) {
        const int column = chunk * 64 + j % 2 * 32 + lane_id() / 8 * 8;
        tokens[j % 2][j / 2] = load_matrices(token_tile(stage).at(j / 2 * 8 + lane_id() % 8, column));
      }
      Format::decode(share, a);
#pragma unroll
      for (int j = 0; j < N / 2; ++j) {
        const int k = j / (N / 8), n = j % (N / 8);
        const uint4& b = tokens[k / 2][n];
        mma(sums + 4 * n, a[k], k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
      }
    }
    fence_async_reads();  // nothing else keeps the release, and so TMA's next weights, behind the last loads
  }

  // The same in FP8. The sums are kept in `units`, the latest weights' scales, so no second set is needed.
  template <int N>
  __device__ __forceinline__ static void add_fp8_stage(int stage, float* sums, float (&units)[2], int warp) {
    Share<Fp8> first, second;
    first.read(band_at(stage, warp / 4), warp % 4);
    second.read(band_at(stage, warp / 4) + kChunkBytes<Fp8>, warp % 4);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = Fp8::scale(first, row), ratio = __fdividef(units[row], scale * 0x1p-120f);
      units[row] = scale * 0x1p-120f;
#pragma unroll
      for (int i = 0; i < N / 4; ++i) sums[i / 2 * 4 + 2 * row + i % 2] *= ratio;
    }
    uint4 a[4] = {first.words[0], first.words[1], second.words[0], second.words[1]};
    fence_async_reads();
    start_mma<N, false, true>(sums, a, token_tile(stage));
    finish_mma<N>(sums);
  }

  // One item's sums, by the narrowest product that holds its tokens.
  template <int N>
  __device__ __forceinline__ static void multiply(Stages& ring, float* sums, float (&units)[2], int tokens, int warp) {
    if constexpr (N < T::kTokens) {
      if (tokens > N) return multiply<N + T::kTokenStep>(ring, sums, units, tokens, warp);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sums[i] = 0;  // only these: ptxas would clear the others again in every step
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, ring.advance()) {
      ring.wait();
      if constexpr (InFp8) {
        add_fp8_stage<N>(ring.stage, sums, units, warp);
      } else if constexpr (N <= T::kWarpTokens) {
        add_stage_by_warp<N>(ring.stage, sums, warp);
      } else {
        add_stage<N>(ring.stage, sums, warp);
      }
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

  __device__ __forceinline__ static void consume(Stages ring, const Table& table, const ProductArguments& a) {
    const int warp = warp_id(), g = lane_id() / 4;
    float sums[T::kTokens / 2] = {};
    bool pending = a.relay.leads();
    table.each_item(a.relay, [&](const Item& item) __attribute__((always_inline)) {  // a call would serialise wgmma
      if (__any_sync(kAllLanes, pending && item.first_row >= table.middle_row())) a.relay.pass(), pending = false;
      const int band = __shfl_sync(kAllLanes, item.first_band, 0) + warp / 4 % T::kBands;
      if (M::kBands % T::kBands && T::kSplit == 1 && band >= M::kBands) {
        for (int step = 0; step < kSteps; ++step, ring.advance()) ring.wait(), ring.release();
        return;
      }
      const StripWriter<M> writer(a, item.group, band * 4 + warp % 4);
      float token_scales[ceil_div(T::kTokens, 32)];  // lane l has those of tokens l, l + 32, ...
#pragma unroll
      for (int i = 0; InFp8 && i < T::kTokens; i += 32) {
        const int row = item.first_row + min(i + lane_id(), item.tokens - 1);
        token_scales[i / 32] = a.x_scales[a.source ? a.source[row] : row];
      }

      // The product.
      float units[2] = {};
      multiply<T::kTokenStep>(ring, sums, units, __shfl_sync(kAllLanes, item.tokens, 0), warp);
      if (!gather_turns(sums)) return;

      // The epilogue, eight tokens at a time.
      const int stored = writer.column < M::kOutputs ? item.tokens - g : 0;
      auto* to = writer.place(a, item.first_row + g);
#pragma unroll
      for (int first = 0; first < T::kTokens; first += 8, to += 8 * a.out.stride) {
        if (first % 32 == 0 && first >= item.tokens) break;
        float* block = sums + first / 2;
#pragma unroll
        for (int i = 0; InFp8 && i < 2; ++i) {
          const float scale = __shfl_sync(kAllLanes, token_scales[first / 32], first % 32 + lane_id() % 4 * 2 + i);
          block[i] *= units[0] * scale, block[i + 2] *= units[1] * scale;
        }
        writer.write(block, a, to, first < stored);
      }
    });
    if (pending) a.relay.pass();
  }
};

// Shared memory: the stages, and 1,024 bytes.
template <class M, class T, bool InFp8>
__global__ __launch_bounds__(T::kThreads, T::kBlocks) void grouped_linear(const __grid_constant__ ProductArguments a) {
  using Product = GroupedProduct<M, T, InFp8>;
  __shared__ typename Product::Stages::Barriers barriers;
  __shared__ typename Product::Table table;
  if (threadIdx.x == 32) barriers.init(T::kProducers, T::kConsumers);
  if (!a.prefetch) wait_for_inputs();
  if (threadIdx.x < 32) table.fill(a.offsets, a.rows);
  if (threadIdx.x == 32 && a.relay.leads()) a.relay.open(T::kConsumers / 32);
  __syncthreads();
  if (a.relay.follows()) start_next_kernel();

  // Each warp takes its role.
  constexpr bool kWide = T::kTokens > 128;  // the sums need the producers' registers
  if (warp_id() >= T::kConsumers / 32) {
    if constexpr (kWide) set_registers<56>();
    if (warp_id() == T::kConsumers / 32) {
      Product::produce_weights(typename Product::Stages(barriers), table, a);
    } else {
      Product::produce_tokens(typename Product::Stages(barriers), table, a);
    }
    commit_copies();
    wait_for_copies<0>();
  } else {
    if constexpr (kWide) set_registers<T::kBands == 3 ? 152 : 224>();
    if (!a.relay.follows()) wait_for_inputs(), start_next_kernel();
    Product::consume(typename Product::Stages(barriers), table, a);
  }
}

}  // namespace minimoe
