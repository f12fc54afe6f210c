// Rewrites logits as the sampler sees them: divided by the temperature, and -inf where a filter drops them.
//
// One block takes a row. `choose_tokens` only asks whether the filters keep its winner; this finds their
// floor, by bisection with the same test, so a drawn token is always kept. Latency bounds it.
#pragma once

#include "sampling.cu"

namespace minimoe {

template <int Threads = kRowThreads>
__global__ __launch_bounds__(Threads) void process_logits(Rows<float> logits, Rows<const float> source, int vocab,
                                                          Draws draws, const Summary* summaries) {
  const int row = blockIdx.x;
  wait_for_inputs();
  start_next_kernel();
  const Contest contest(draws, row);
  if (!contest.noisy) return;
  const RowSearch search(source, summaries, vocab);
  const int top_k = draws.top_k[row] < vocab ? draws.top_k[row] : 0;
  const float top_p = draws.top_p[row], min_p = draws.min_p[row], temperature = draws.temperature[row];

  // The floor of top-k and min-p.
  const float largest = search.largest();
  uint32_t floor = top_k > 0 ? search.kth_largest(top_k) : 0;
  const float budget = top_p < 1 ? top_p * search.mass_from(floor, contest, largest) : 0;
  if (min_p > 0) floor = max(floor, rank_key(largest + fminf(log2f(min_p), 0.0f) / contest.scale));

  // Raise it to the least key above which there is less mass than top-p's budget.
  for (uint32_t kept = rank_key(largest); top_p < 1 && floor < kept;) {
    const uint32_t middle = floor + (kept - floor) / 2;
    if (search.mass_from(middle + 1, contest, largest) < budget) {
      kept = middle;
    } else {
      floor = middle + 1;
    }
  }

  // Every search ends in a barrier, so nobody reads the row any more.
  for (int token = threadIdx.x; token < vocab; token += Threads) {
    const float logit = fmaxf(logits[row][token], -kInfinity);
    logits[row][token] = rank_key(logit) >= floor ? logit / temperature : -kInfinity;
  }
}

}  // namespace minimoe
