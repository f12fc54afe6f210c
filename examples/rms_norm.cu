// Calls a minimoe kernel from C++, with no Python or torch, and checks it against the host.
//
//   nvcc -std=c++20 -arch=native examples/rms_norm.cu -o rms_norm && ./rms_norm
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "../minimoe/kernels/norms/norm.cu"

using minimoe::bf16;

constexpr int kTokens = 300, kWidth = 2880;
constexpr int kLanes = 8, kThreads = 192;  // elements in one access, and threads on one row
constexpr float kEps = 1e-5f;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  std::exit(EXIT_FAILURE);
}

// Random values that both the host and the device can reach.
bf16* random_values(int count) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal;
  bf16* values;
  check(cudaMallocHost(&values, count * sizeof(bf16)));
  for (int i = 0; i < count; ++i) values[i] = normal(generator);
  return values;
}

int main() {
  bf16 *x = random_values(kTokens * kWidth), *y = random_values(kTokens * kWidth);
  bf16* weight = random_values(kWidth);

  // One block a token. The residual and the sum, which only the adding form uses, are left empty.
  minimoe::rms_norm<bf16, bf16, kWidth, kLanes, kThreads, false>
      <<<kTokens, kThreads>>>({x, kWidth}, {}, weight, {y, kWidth}, {}, 1.0f, kEps);
  check(cudaGetLastError());
  check(cudaDeviceSynchronize());

  int wrong = 0;
  for (int first = 0; first < kTokens * kWidth; first += kWidth) {
    double squares = 0;
    for (int i = 0; i < kWidth; ++i) squares += std::pow(float(x[first + i]), 2);
    for (int i = 0; i < kWidth; ++i) {
      const double want = float(x[first + i]) * float(weight[i]) / std::sqrt(squares / kWidth + kEps);
      wrong += !(std::abs(float(y[first + i]) - want) <= std::abs(want) / 128);  // one bf16 step
    }
  }
  std::printf("%d of %d values are wrong\n", wrong, kTokens * kWidth);

  for (bf16* values : {x, y, weight}) check(cudaFreeHost(values));
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
