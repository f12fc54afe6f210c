// Copies between two strided views of one shape, with an optional cast.
//
// `copy` gives each thread a few vectors, a block's width apart, and finds their places by
// division. `transpose` serves views that are contiguous along different dimensions: a block
// passes one square tile through shared memory, so that both sides move whole cache lines.
// Memory bandwidth bounds both. Neither lets the next kernel start early, since it may be
// writing weights that one would prefetch.
#pragma once

#include "../include/common.cuh"

namespace minimoe {

struct Dimension {
  int64_t size, dst_stride, src_stride;
};

// A shape of fewer than 2^31 places, innermost dimension first.
template <int Rank>
struct Layout {
  Dimension dimensions[Rank];

  // Moves both pointers from the first place to the given one.
  template <class To, class From>
  __device__ void seek(uint32_t place, To*& dst, From*& src) const {
#pragma unroll
    for (int d = 0; d < Rank; ++d) {
      const auto [size, dst_stride, src_stride] = dimensions[d];
      const uint32_t outer = d == Rank - 1 ? 0 : place / uint32_t(size);
      const uint32_t index = place - outer * uint32_t(size);
      dst += index * dst_stride;
      src += index * src_stride;
      place = outer;
    }
  }
};

template <class To, class From, int Lanes>
__device__ void assign(Vector<To, Lanes>& to, const Vector<From, Lanes>& from) {
  to = convert<To>(from);
}

template <class To, class From>
__device__ void assign(To& to, const From& from) {
  to = To(from);
}

// Copies the layout's `count` places. `To` and `From` are one type of word, or `Vector`s to cast between.
template <class To, class From, int Rank, int Threads, int Parts>
__global__ __launch_bounds__(Threads) void copy(To* dst, const From* src, Layout<Rank> layout, uint32_t count) {
  const uint32_t first = blockIdx.x * (Threads * Parts) + threadIdx.x;
  To* to[Parts];
  From loaded[Parts];
  wait_for_inputs();

#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    const From* from = src;
    to[part] = dst;
    layout.seek(first + part * Threads, to[part], from);
    if (first + part * Threads < count) loaded[part] = *from;
  }
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    if (first + part * Threads < count) assign(*to[part], loaded[part]);
  }
}

// dst[y][x] = src[x][y] for x < width and y < height, in each matrix of `batch`. `Lanes` divides both.
template <class To, class From, int Lanes, int Rank, int Threads, int Tile>
__global__ __launch_bounds__(Threads) void transpose(Rows<To> dst, Rows<const From> src, Layout<Rank> batch, int width,
                                                     int height) {
  constexpr int kAcross = Tile / Lanes, kDown = Threads / kAcross, kParts = Tile / kDown;
  __shared__ To tile[Tile][Tile + ceil_div(4, sizeof(To))];  // padded by a bank, for reading columns

  const uint32_t across = ceil_div(width, Tile), down = ceil_div(height, Tile);
  const int x = blockIdx.x % across * Tile, y = blockIdx.x / across % down * Tile;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * Lanes;
  batch.seek(blockIdx.x / across / down, dst.data, src.data);
  wait_for_inputs();

  Vector<From, Lanes> loaded[kParts] = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int line = x + row + part * kDown;
    if (line < width && y + column < height) loaded[part] = load<Lanes>(src[line] + y + column);
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) assign(tile[row + part * kDown][column + lane], loaded[part][lane]);
  }
  __syncthreads();

#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    Vector<To, Lanes> turned;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) turned[lane] = tile[column + lane][row + part * kDown];
    const int line = y + row + part * kDown;
    if (line < height && x + column < width) store(dst[line] + x + column, turned);
  }
}

}  // namespace minimoe
