// What Gated DeltaNet's kernels share: work items, the layout of a state, the convolution and the gates.
//
// For each value head, with a unit key k and query q, a value v, a decay d and a write strength b:
//   S = d * S;  S += b * (v - S k) k^T;  output = S q.
// A state is each head's S as float32 [value, key], and then the convolution's history as bf16 [kTaps, channels].
// Position p's inputs lie in row p % kTaps of that, so a token overwrites nothing that its own step reads.
// Records of drafts may follow (decode.cu).
#pragma once

#include "mma.cuh"

namespace minimoe {

constexpr int kDeltaDim = 128, kTaps = 4, kDeltaChunk = 64;

// Some neighbouring tokens of one row. A list ends at `count` = 0.
struct alignas(16) DeltaWork {
  int token, count, position;  // the first token's place in the step, their number, its place in the row
  int source, target;          // the row's states; no source at position 0
  int row_token;               // the row's first token in the step
  int snapshot;                // of a row of one token
  int accepted;                // of the last step's drafts, if all but its first token are drafts; or else -1
};

struct DeltaArguments {
  Rows<const bf16> qkvz;
  Rows<float> states;
  const bf16* conv;  // [kTaps, channels]
  const float *a_log, *dt_bias, *norm;
  const int* snapshots;
  bf16* out;  // [tokens, value heads, kDeltaDim]
  float eps;
  int prefetch;
};

// What prepare.cu leaves for scan.cu, for each token. `g` is the log of a chunk's decay up to a token.
struct Prepared {
  bf16* mixed;      // [channels]: unit queries and keys, and values
  bf16* triangles;  // [value heads, 2, kDeltaChunk]: its rows of the solved system, and of the decayed q k^T
  float4* decays;   // [value heads]: exp of g, of the chunk's last g less its own, and of that last g
};

template <int KeyHeads, int ValueHeads>
struct DeltaShape {
  static constexpr int kSharing = ValueHeads / KeyHeads, kChannels = (2 * KeyHeads + ValueHeads) * kDeltaDim;

  // The first channel of a key head's query, of its key, and of a value head. Each output gate follows those.
  __device__ static int query(int key_head) { return key_head * kDeltaDim; }
  __device__ static int key(int key_head) { return (KeyHeads + key_head) * kDeltaDim; }
  __device__ static int value(int head) { return (2 * KeyHeads + head) * kDeltaDim; }
  __device__ static int gate(int head) { return kChannels + head * kDeltaDim; }

  __device__ static float* matrix(const DeltaArguments& a, int state, int head) {
    return a.states[state] + head * kDeltaDim * kDeltaDim;
  }

  __device__ static bf16* history(const DeltaArguments& a, int state, int position) {
    return reinterpret_cast<bf16*>(matrix(a, state, ValueHeads)) + (position & (kTaps - 1)) * kChannels;
  }

  // The inputs of the token `offset` after the work's first: in the step, in the history, or null before the start.
  __device__ static const bf16* inputs(const DeltaArguments& a, const DeltaWork& work, int offset) {
    if (work.token + offset >= work.row_token) return a.qkvz[work.token + offset];
    return work.position + offset < 0 ? nullptr : history(a, work.source, work.position + offset);
  }
};

// The tokens from `position` to the end of its chunk, if the row has that many left.
__device__ inline int chunk_tokens(int position, int left) { return min(left, kDeltaChunk - position % kDeltaChunk); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float log_decay(float a, float a_log, float dt_bias) {
  const float x = a + dt_bias;
  return -expf(a_log) * (fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))));
}

// What makes a unit key of a head with that sum of squares. A query is also divided by the root of its size.
__device__ inline float unit_factor(float squares, bool is_query) {
  return rsqrtf((squares + 1e-6f) * (is_query ? kDeltaDim : 1));
}

}  // namespace minimoe
