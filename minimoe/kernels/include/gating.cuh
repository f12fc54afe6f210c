// Choosing a token's experts from its router logits.
#pragma once

#include "common.cuh"

namespace minimoe {

// A lane's share of one logit, eight columns at a time.
struct LogitShare {
  float low = 0, high = 0;  // a word's two bf16 widen by a shift and a mask

  __device__ void add(const uint4& row, const uint4& weights) {
    const uint32_t a[] = {row.x, row.y, row.z, row.w}, b[] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low = fmaf(__uint_as_float(a[i] << 16), __uint_as_float(b[i] << 16), low);
      high = fmaf(__uint_as_float(a[i] & 0xffff0000u), __uint_as_float(b[i] & 0xffff0000u), high);
    }
  }

  __device__ float total() const { return warp_sum(low + high); }
};

// What of a router's rule is fixed when it is compiled. Python's `Gating` explains the fields.
template <int Experts, int K, int Shared, bool Sigmoid, int Groups, int TopGroups, int GroupTop,
          bool GatedShared = false>
struct Gating {
  static constexpr int kExperts = Experts, kK = K, kChoices = K + Shared, kLogits = Experts + GatedShared;
  static constexpr int kEach = ceil_div(Experts, 32);  // lane l holds experts l, l + 32, ...

  // The best remaining expert, the lower one on a tie, which is struck out.
  __device__ static int take_best(uint32_t (&keys)[kEach], uint32_t& best) {
    uint32_t own = keys[0], expert = lane_id();
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      if (keys[i] > own) own = keys[i], expert = i * 32 + lane_id();
    }
    best = __reduce_max_sync(kAllLanes, own);
    expert = __reduce_min_sync(kAllLanes, own == best ? expert : ~0u);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = expert == i * 32 + lane_id() ? 0 : keys[i];
    return expert;
  }

  __device__ static void keep_top_groups(uint32_t (&keys)[kEach]) {
    constexpr int kSize = Experts / Groups;
    uint32_t standing = 0;  // lane g holds group g's
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      uint32_t members[kEach], best, second;
#pragma unroll
      for (int i = 0; i < kEach; ++i) members[i] = (i * 32 + lane_id()) / kSize == group ? keys[i] : 0;
      take_best(members, best);
      if constexpr (GroupTop == 2) {
        take_best(members, second);
        best = rank_key(key_value(best) + key_value(second));
      }
      if (lane_id() == group) standing = best;
    }
    int ahead = 0;
    for (int group = 0; group < Groups; ++group) {
      const uint32_t other = __shfl_sync(kAllLanes, standing, group);
      ahead += other > standing || (other == standing && group < lane_id());
    }
    const uint32_t kept = __ballot_sync(kAllLanes, ahead < TopGroups);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = kept >> (i * 32 + lane_id()) / kSize % 32 & 1 ? keys[i] : 0;
  }

  struct Options {
    const float* bias;
    const int* live;
    float scale;
    int renormalize;
    const float* expert_scales;
    const int* wanted;
  };

  // By one warp. `logit(e)` reads the token's logit. The experts are distinct and in range for any input.
  template <class F>
  __device__ static void choose(F logit, int token, const Options& options, float* weights, int* experts) {
    // The scores.
    const float shared_weight = GatedShared ? sigmoid(logit(Experts)) : 1.0f;
    const bool live = (!options.live || token < *options.live) && (!options.wanted || options.wanted[token] >= 0);
    float logits[kEach], scores[kEach], largest = -kInfinity, total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      logits[i] = i * 32 + lane_id() < Experts ? logit(i * 32 + lane_id()) : -kInfinity;
      largest = fmaxf(largest, logits[i]);
    }
    if constexpr (!Sigmoid) largest = key_value(__reduce_max_sync(kAllLanes, rank_key(largest)));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      scores[i] = Sigmoid ? 1.0f / (1.0f + expf(-logits[i])) : expf(logits[i] - largest);
      total = __fadd_rn(total, scores[i]);  // never fused, so that every kernel has the same bits
    }
    const float inverse = Sigmoid ? 1.0f : 1.0f / warp_sum(total);

    // What the experts are ranked by.
    uint32_t keys[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = i * 32 + lane_id();
      scores[i] = __fmul_rn(scores[i], inverse);
      keys[i] = expert >= Experts ? 0
                                  : rank_key(options.bias ? scores[i] + options.bias[expert]
                                             : Groups > 1 ? scores[i]
                                                          : logits[i]);
    }
    if constexpr (Groups > 1) keep_top_groups(keys);

    // Lane k takes the k-th best, and its weight.
    int expert = Experts + lane_id() - K;  // the lanes past K hold the shared experts
#pragma unroll
    for (int k = 0; k < K; ++k) {
      uint32_t key;
      const int chosen = take_best(keys, key);
      if (lane_id() == k) expert = chosen;
    }
    float weight = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float score = __shfl_sync(kAllLanes, scores[i], expert % 32);
      if (lane_id() < K && expert / 32 == i) weight = score;
    }
    if (options.renormalize) weight /= warp_sum<(K <= 4 ? 4 : K <= 8 ? 8 : 16)>(weight) + 1e-20f;
    if (options.expert_scales && lane_id() < K) weight *= options.expert_scales[expert];
    if (lane_id() < kChoices) {
      weights[token * kChoices + lane_id()] = !live ? 0.0f : lane_id() < K ? weight * options.scale : shared_weight;
      experts[token * kChoices + lane_id()] = live ? expert : -1;
    }
  }
};

}  // namespace minimoe
