// One token's row, spread over a block's registers: the steps that the norms and the router share.
#pragma once

#include "common.cuh"

namespace minimoe {

// Thread t holds vectors t, t + Threads, ... of the row, each of `Lanes` elements, in float32.
template <int Width, int Lanes, int Threads>
struct BlockRow {
  static constexpr int kParts = ceil_div(Width / Lanes, Threads);
  Vector<float, Lanes> parts[kParts] = {};

  // Calls f(part, first column) for each of this thread's vectors.
  template <class F>
  __device__ static void each(F f) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int column = (part * Threads + threadIdx.x) * Lanes;
      if ((part + 1) * Threads * Lanes <= Width || column < Width) f(part, column);
    }
  }

  // A row in its stored type, so that its loads can be issued long before they are needed.
  template <class T>
  struct Loaded {
    Vector<T, Lanes> parts[kParts] = {};

    __device__ void read(const T* row) {
      each([&](int part, int column) { parts[part] = load<Lanes>(row + column); });
    }
  };

  template <class T>
  __device__ void add(const Loaded<T>& row, float factor) {
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) parts[part][i] += factor * float(row.parts[part][i]);
    });
  }

  // Becomes `residual + scale * this`, rounded to T as the stored residual is.
  template <class T>
  __device__ void join(const Loaded<T>& residual, float scale) {
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) {
        parts[part][i] = float(T(float(residual.parts[part][i]) + scale * parts[part][i]));
      }
    });
  }

  template <class W>
  __device__ void normalize(const Loaded<W>& weight, float eps) {
    __shared__ float scratch[Threads / 32];
    float squares = 0;
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) squares += parts[part][i] * parts[part][i];
    });
    const float inverse = rsqrtf(block_sum(squares, scratch) * (1.0f / Width) + eps);
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) parts[part][i] *= inverse * float(weight.parts[part][i]);
    });
  }

  template <class T>
  __device__ void write(T* row) const {
    each([&](int part, int column) { store(row + column, convert<T>(parts[part])); });
  }
};

}  // namespace minimoe
