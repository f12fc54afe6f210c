// One token's row, spread over a block's registers: the steps that the norms and the router share.
#pragma once

#include "common.cuh"

namespace minimoe {

// A loaded `Vector`, kept as whole words until its elements are used. The compiler splits a `Vector` of
// 16-bit elements straight after a conditional load, and so waits for that load before it issues the next.
template <class T, int N>
struct Packed {
  static constexpr int kWords = ceil_div(sizeof(T) * N, 4);
  Vector<uint32_t, kWords> words;

  __device__ void read(const T* from) {
    if constexpr (sizeof(T) * N == 2) {
      words[0] = *reinterpret_cast<const uint16_t*>(from);
    } else {
      words = load<kWords>(reinterpret_cast<const uint32_t*>(from));
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return widen(T{}, words[i / 2], i % 2);
    }
  }

 private:
  __device__ static float widen(bf16, uint32_t pair, bool high) {
    return __uint_as_float(high ? pair & 0xffff0000u : pair << 16);
  }

  __device__ static float widen(half, uint32_t pair, bool high) { return __ushort_as_half(high ? pair >> 16 : pair); }
};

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
    Packed<T, Lanes> parts[kParts] = {};

    __device__ void read(const T* row) {
      each([&](int part, int column) { parts[part].read(row + column); });
    }

    // This thread's share of the product with another row.
    __device__ float dot(const Loaded& other) const {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kParts * Lanes; ++i) sum += parts[i / Lanes][i % Lanes] * other.parts[i / Lanes][i % Lanes];
      return sum;
    }
  };

  // Of a `Loaded` row, or of another like this.
  template <class Other>
  __device__ void add(const Other& row, float factor) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) parts[part][i] += factor * row.parts[part][i];
    }
  }

  // Becomes `residual + scale * this`, rounded to T as the stored residual is.
  template <class T>
  __device__ void join(const Loaded<T>& residual, float scale) {
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) parts[part][i] = float(T(residual.parts[part][i] + scale * parts[part][i]));
    });
  }

  // One over the root mean square. Each `Use` in a kernel has its own scratch, and so needs no further barrier.
  template <int Use = 0>
  __device__ float inverse_rms(float eps) const {
    __shared__ float scratch[Threads / 32];
    float squares = 0;
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) squares += parts[part][i] * parts[part][i];
    });
    return rsqrtf(block_sum(squares, scratch) * (1.0f / Width) + eps);
  }

  template <class W>
  __device__ void scale(float inverse, const Loaded<W>& weight) {
    each([&](int part, int) {
#pragma unroll
      for (int i = 0; i < Lanes; ++i) parts[part][i] *= inverse * weight.parts[part][i];
    });
  }

  template <int Use = 0, class W>
  __device__ void normalize(const Loaded<W>& weight, float eps) {
    scale(inverse_rms<Use>(eps), weight);
  }

  template <class T>
  __device__ void write(T* row) const {
    each([&](int part, int column) { store(row + column, convert<T>(parts[part])); });
  }
};

}  // namespace minimoe
