// An exact shortcut through the output matrix, for up to four tokens.
//
// A 6-bit copy of the matrix gives each logit an upper bound: its estimate, plus the norm of the token times the norm
// of that row's rounding error. The best bound is a guess at the winner. Only rows whose bound reaches the guess's true
// score can still win, so only those are read in bf16: about one in 500. Sampling with a temperature is an argmax under
// noise, and is screened alike. The copy's bandwidth bounds the first kernel, and latency the second.
#pragma once

#include "../include/mma.cuh"
#include "../include/contest.cuh"

namespace minimoe {

// The copy comes in units of 16 rows by 64 columns. Lane (g, t) has 16 columns of row g, and then of row g + 8, each as
// three words: their bytes are four times 12 of the codes, and the bits that this leaves free hold the other four.
constexpr int kUnitBytes = 768, kLargestCode = 31;
constexpr int kLargestDigits = 127 * 128;  // a token is rounded to two signed bytes
constexpr int kPausedSteps = 64;           // after a step in which screening did not pay

struct CoarseRow {
  float scale, error;  // of four times a code; and what bounds a logit's error, for a token of norm one
};

// A warp takes a row, and chooses the clipping that leaves the least error.
template <int Columns>
__global__ __launch_bounds__(256) void coarsen(Rows<const bf16> weight, int rows, uint32_t* codes, CoarseRow* facts) {
  const int row = blockIdx.x * 8 + warp_id();
  wait_for_inputs();
  const bf16* from = weight[min(row, rows - 1)];
  const auto code_of = [](float x, float step) { return fminf(fmaxf(rintf(x / step), -kLargestCode), kLargestCode); };
  float largest = 1e-30f, squares = 0;
  for (int i = lane_id(); i < Columns; i += 32) {
    largest = fmaxf(largest, fabsf(from[i])), squares += float(from[i]) * float(from[i]);
  }
  largest = warp_max(largest);
  float step = 0, least = 0;
  for (int clip = 0; clip < 4; ++clip) {
    const float tried = largest * (1 - 0.15f * clip) / kLargestCode;
    float error = 0;
    for (int i = lane_id(); i < Columns; i += 32) {
      const float miss = float(from[i]) - tried * code_of(from[i], tried);
      error += miss * miss;
    }
    error = warp_sum(error);
    if (clip == 0 || error < least) step = tried, least = error;
  }

  // The bound also covers the token's rounding, and float32's in both products.
  const float rounding = sqrtf(Columns) / (2 * kLargestDigits) + Columns * 0x1p-22f;
  const float error = sqrtf(least) + rounding * (sqrtf(warp_sum(squares)) + sqrtf(least));
  if (lane_id() == 0) facts[row] = {step / 4, error};

  for (int piece = lane_id(); piece < Columns / 16; piece += 32) {
    uint32_t* unit = codes + (int64_t(row / 16) * (Columns / 64) + piece / 4) * (kUnitBytes / 4);
    const int lane = row % 8 * 4 + piece % 4;
    for (int word = 0; word < 3; ++word) {
      uint32_t bits = 0;
      for (int i = 0; i < 4; ++i) {
        const int own = code_of(from[16 * piece + 4 * word + i], step),
                  spread = code_of(from[16 * piece + 12 + i], step);
        bits |= ((own & 63) << 2 | (spread >> 2 * word & 3)) << 8 * i;
      }
      const int at = row % 16 / 8 * 3 + word;  // a lane's first four words lie together, and so do its last two
      unit[at < 4 ? 4 * lane + at : 128 + 2 * lane + at - 4] = bits;
    }
  }
}

struct ScreenArguments {
  Rows<const bf16> x, weight;
  const uint8_t* codes;
  const CoarseRow* facts;
  Draws draws;
  Rows<float> logits;
  Entry* guesses;  // [blocks of `bound_logits`, 4]; zero if the step is not screened
  int* pause;      // the steps that remain unscreened
  int tokens, vocab, guess_count;
  float cap;  // or zero

  __device__ float capped(float logit) const { return cap ? cap * tanhf(logit / cap) : logit; }
};

// The best of `entry` among the lanes that share a t, and then among the eight warps.
__device__ inline Entry best_for_token(Entry entry) {
  __shared__ Entry bests[8][4];
#pragma unroll
  for (int step = 4; step < 32; step *= 2) entry = max(entry, __shfl_xor_sync(kAllLanes, entry, step));
  if (lane_id() < 4) bests[threadIdx.x / 32][lane_id()] = entry;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) entry = max(entry, bests[warp][lane_id() % 4]);
  return entry;
}

// Blocks are persistent, and a warp takes 16 rows at a time. Lane (g, t) ends up with token t's logits.
template <int Columns>
__global__ __launch_bounds__(256, 3) void bound_logits(const __grid_constant__ ScreenArguments a) {
  constexpr int kUnits = Columns / 64, kBatch = kUnits % 5 ? 4 : 5, kStride = Columns / 128 * 128 + 64;
  __shared__ uint4 digits[8][kStride / 16];  // [token, high or low]
  __shared__ float2 sizes[4];                // a token's unit, and its norm
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, first_tile = warp * gridDim.x + blockIdx.x;
  const int tiles = ceil_div(a.vocab, 16);
  const auto tile_at = [&](int tile) { return a.codes + int64_t(tile) * (kUnits * kUnitBytes); };
  if (first_tile < tiles && lane_id() * 128 < kUnits * kUnitBytes) prefetch_line(tile_at(first_tile) + lane_id() * 128);
  wait_for_inputs();
  start_next_kernel();

  // Filters need every logit.
  const int token = min(t, a.tokens - 1);
  const Contest contest(a.draws, token);
  const bool filters = a.draws.top_k[token] > 0 || a.draws.top_p[token] < 1 || a.draws.min_p[token] > 0;
  if (__any_sync(kAllLanes, contest.noisy && filters) || *a.pause > 0) {
    if (threadIdx.x < 4) a.guesses[4 * blockIdx.x + t] = 0;
    return;
  }

  // A warp rounds each token.
  if (warp < 4) {
    const bf16* x = a.x[min(warp, a.tokens - 1)];
    float largest = 1e-30f, squares = 0;
#pragma unroll 12
    for (int at = lane_id() * 8; at < Columns; at += 256) {
      for (float v : convert<float>(load<8>(x + at)).values) largest = fmaxf(largest, fabsf(v)), squares += v * v;
    }
    const float unit = warp_max(largest) / kLargestDigits, inverse = 1 / unit;
    sizes[warp] = {unit, sqrtf(warp_sum(squares))};
#pragma unroll 4
    for (int at = lane_id() * 8; at < Columns; at += 256) {
      const auto values = convert<float>(load<8>(x + at));
      Vector<uint8_t, 8> high, low;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int whole = __float2int_rn(values[i] * inverse), upper = (whole + 64) >> 7;
        high[i] = upper, low[i] = whole - 128 * upper;
      }
      store(reinterpret_cast<uint8_t*>(digits[2 * warp]) + at, high);
      store(reinterpret_cast<uint8_t*>(digits[2 * warp + 1]) + at, low);
    }
  }
  __syncthreads();

  Entry best = 0;
  for (int tile = first_tile; tile < tiles; tile += 8 * gridDim.x) {
    // The product in whole numbers, with the next batch of units on its way.
    const uint8_t* from = tile_at(tile);
    const CoarseRow facts[2] = {a.facts[16 * tile + g], a.facts[16 * tile + g + 8]};
    uint4 fours[kBatch];
    uint2 twos[kBatch];
    const auto request = [&](int unit, int slot) {
      if (unit >= kUnits) return;
      fours[slot] = load16(from + unit * kUnitBytes + lane_id() * 16);
      twos[slot] = __ldcs(reinterpret_cast<const uint2*>(from + unit * kUnitBytes + 512) + lane_id());
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) request(i, i);
    int sums[4] = {};
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const auto unpack = [](uint32_t x, uint32_t y, uint32_t z) -> uint4 {
        constexpr uint32_t kFree = 0x03030303u;
        return {x & ~kFree, y & ~kFree, z & ~kFree, (x & kFree) << 2 | (y & kFree) << 4 | (z & kFree) << 6};
      };
      const uint4 w = fours[unit % kBatch], x = digits[g][4 * unit + t];
      const uint4 upper = unpack(w.x, w.y, w.z), lower = unpack(w.w, twos[unit % kBatch].x, twos[unit % kBatch].y);
      request(unit + kBatch, unit % kBatch);
      mma_bytes(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
      mma_bytes(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
    }

    // The bounds, and the best of them.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * tile + g + 8 * half;
      const float estimate = (128.0f * sums[2 * half] + sums[2 * half + 1]) * sizes[t].x * facts[half].scale;
      const float bound = a.capped(estimate + sizes[t].y * facts[half].error);
      if (row >= a.vocab) continue;
      if (t < a.tokens) a.logits[t][row] = bound;
      best = max(best, entry_of(contest.score(bound, row), row));
    }
  }
  best = best_for_token(best);
  if (threadIdx.x < 4) a.guesses[4 * blockIdx.x + t] = best;
}

// Leaves each logit exact, or -inf if it cannot win. A block takes up to `Most` rows, and multiplies eight at a time
// as linear.cu does: its warps split the columns. In a step that is not screened, that kernel has made all of them.
template <int Columns, int Most>
__global__ __launch_bounds__(256, 1) void rescore_logits(const __grid_constant__ ScreenArguments a) {
  constexpr int kPieces = ceil_div(Columns, 256);
  __shared__ uint4 x[4][kPieces * 32 + 4];
  __shared__ float2 partial[2][8][32];
  __shared__ int listed[Most + 8], count;
  __shared__ Entry floors[4];
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, token = min(t, a.tokens - 1);
  const int each = ceil_div(a.vocab, gridDim.x), first = blockIdx.x * each, end = min(first + each, a.vocab);
  uint4 w[kPieces];
  const auto read = [&](const bf16* row) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = (warp * kPieces + i) * 32 + t * 8;
      w[i] = column < Columns ? load16(reinterpret_cast<const uint8_t*>(row + column)) : uint4{};
    }
  };
  if (threadIdx.x == 0) count = 0;
  wait_for_inputs();
  start_next_kernel();
  const bool reports = blockIdx.x == gridDim.x / 2 && threadIdx.x == 0;
  if (a.guesses[0] == 0) {
    if (reports) *a.pause = max(*a.pause - 1, 0);
    for (int row = first + threadIdx.x / 4; a.cap && t < a.tokens && row < end; row += 64) {
      a.logits[t][row] = a.capped(a.logits[t][row]);
    }
    return;
  }

  // All that does not depend on the guess is requested first.
  const Contest contest(a.draws, token);
  float bounds[Most / 64];
#pragma unroll
  for (int i = 0; i < Most / 64; ++i) bounds[i] = a.logits[token][min(first + threadIdx.x / 4 + 64 * i, a.vocab - 1)];
  for (int at = threadIdx.x / 4; at < kPieces * 32; at += 64) {
    copy_async(shared_address(&x[t][at]), a.x[token] + min(8 * at, Columns - 8), 8 * at < Columns);
  }
  commit_copies();

  // Multiplies `w`, and requests the next rows. Lane (g, t) of the first warp gets row g's logit for token t.
  int turn = 0;
  const auto multiply = [&](const bf16* next) {
    float even[4] = {}, odd[4] = {}, sum = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 v = x[g % 4][(warp * kPieces + i) * 4 + t];
      mma(even, w[i], v.x, v.z), mma(odd, w[i], v.y, v.w);
    }
    if (next) read(next);
    partial[++turn % 2][warp][lane_id()] = {even[0] + odd[2], even[1] + odd[3]};
    __syncthreads();
    for (int i = 0; warp == 0 && i < 8; ++i) sum += reinterpret_cast<const float*>(partial[turn % 2][i])[8 * g + t];
    return a.capped(sum);
  };

  // Each token's guess, and its true score.
  Entry guess = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < 4 * a.guess_count; i += 256) guess = max(guess, a.guesses[i]);
  wait_for_copies<0>();
  guess = best_for_token(guess);
  read(a.weight[token_of(__shfl_sync(kAllLanes, guess, g % 4))]);
  const float guessed = multiply(nullptr);
  if (warp == 0 && g == t) floors[t] = entry_of(contest.score(guessed, token_of(guess)), token_of(guess));
  __syncthreads();

  // List the rows that may reach it for any token. A NaN may too.
#pragma unroll
  for (int i = 0, row = first + threadIdx.x / 4; i < Most / 64; ++i, row += 64) {
    const bool may_win = !(bounds[i] < kInfinity) || entry_of(contest.score(bounds[i], row), row) >= floors[t];
    const bool wanted = __ballot_sync(kAllLanes, may_win) >> 4 * g & 15;
    if (row < end && wanted && t == 0) listed[atomicAdd(&count, 1)] = row;
    if (row < end && !wanted && t < a.tokens) a.logits[t][row] = -kInfinity;
  }
  __syncthreads();
  if (reports && 4 * count > each) *a.pause = kPausedSteps;

  const auto row_at = [&](int at) { return at < count ? a.weight[listed[min(at + g, count - 1)]] : nullptr; };
  if (count > 0) read(row_at(0));
  for (int at = 0; at < count; at += 8) {
    const float logit = multiply(row_at(at + 8));
    if (warp == 0 && at + g < count && t < a.tokens) a.logits[t][listed[at + g]] = logit;
  }
}

}  // namespace minimoe
