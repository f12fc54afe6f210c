// How packed weights are stored, and how they become bf16 operands.
//
// A matrix is cut into chunks of 64 rows by 64 columns, stored along the columns first. A chunk is four
// strips of 16 rows, one for each warp, and then its scales. A strip holds each lane's share of four
// A operands (see mma.cuh) in 16-byte words, word by word, so that loads have no bank conflicts.
// Each format's `encode` is the inverse of its `decode`, and its `store_scales` writes a chunk's scales.
#pragma once

#include "mma.cuh"

namespace minimoe {

// The matrix row that strip `strip` holds as its operand row `row`. A lane then ends up with a gate and
// its up value, or, after the sums are transposed, with four neighbouring outputs.
template <bool Gated>
__device__ int matrix_row(int strip, int row, int outputs) {
  const int g = row % 8, lower = row / 8;
  const int output = Gated ? strip * 8 + g : strip * 16 + g / 2 * 4 + lower * 2 + g % 2;
  return output >= outputs ? -1 : Gated ? output + lower * outputs : output;
}

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return *reinterpret_cast<__nv_bfloat162*>(&bits); }
__device__ inline uint32_t as_bits(__nv_bfloat162 pair) { return *reinterpret_cast<uint32_t*>(&pair); }
__device__ inline uint32_t rotate_left(uint32_t x, int n) { return __funnelshift_l(x, x, n); }
__device__ inline uint32_t rotate_right(uint32_t x, int n) { return __funnelshift_r(x, x, n); }

// An operand times a pair of bf16 scales: row g's, and row g + 8's.
__device__ inline uint4 scale_operand(const uint4& a, uint32_t scales) {
  const auto upper = [&](uint32_t x) { return as_bits(__hmul2(as_pair(x), __low2bfloat162(as_pair(scales)))); };
  const auto lower = [&](uint32_t x) { return as_bits(__hmul2(as_pair(x), __high2bfloat162(as_pair(scales)))); };
  return {upper(a.x), lower(a.y), upper(a.z), lower(a.w)};
}

template <class Format>
constexpr int kChunkBytes = 64 * 64 * Format::kBits / 8 + Format::kScaleBytes;

// The scales of the matrix rows that a lane holds as its operand rows g and g + 8, in one chunk's columns.
struct ChunkScales {
  const void* scales;
  const uint8_t* zeros;
  int64_t first[2];  // each row's first scale, or -1 past the matrix
  int column, columns, block_columns;
  int shift;  // the power of two that is taken out of every scale, so that none overflows

  __device__ bool has(int row, int offset) const {
    return (row ? first[1] : first[0]) >= 0 && column + offset < columns;
  }

  template <class T>
  __device__ T at(const void* values, int row, int offset) const {
    return has(row, offset)
               ? static_cast<const T*>(values)[(row ? first[1] : first[0]) + (column + offset) / block_columns]
               : T(0);
  }
};

// One lane's share of one strip of a chunk, as it is stored.
template <class Format>
struct Share {
  static constexpr int kWords = Format::kBits / 4;
  uint4 words[kWords];
  uint32_t scales[3];

  // `chunk` is a shared address or a global pointer.
  template <class Address>
  __device__ __forceinline__ void read(Address chunk, int strip) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = load16(chunk + (strip * kWords + i) * 512 + lane_id() * 16);
    if constexpr (Format::kScaleBytes > 0) {
      const Address own = chunk + 2048 * kWords + strip * (Format::kScaleBytes / 4) + Format::scale_offset();
#pragma unroll
      for (int i = 0; i < Format::kScaleWords; ++i) scales[i] = load4(own + 4 * i);
    }
  }
};

struct Plain {
  static constexpr int kBits = 16, kScaleBytes = 0;
  static constexpr bool kRowScales = false;

  __device__ static void encode(const uint32_t (&pairs)[16], uint32_t* words) {
    for (int i = 0; i < 16; ++i) words[i] = pairs[i];
  }

  __device__ static void decode(const Share<Plain>& share, uint4 (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = share.words[i];
  }
};

// E2M1 codes. With its sign at bit 15 and its magnitude at bits 8..6, a code is a bf16 of 2^-126 times its
// value. Two words hold eight such pairs, each at its own rotation: three in each word, and two in the
// bits that those leave free. A scale byte is the exponent field of a bf16 that includes 2^126.
struct Mxfp4 {
  static constexpr int kBits = 4, kScaleBytes = 128, kScaleWords = 1;
  static constexpr bool kRowScales = false;
  static constexpr uint32_t kCode = 0x81c081c0u, kFreeInFirst = 0x06030603u;

  // A strip has a word of scales for each g: [row g + 8?][second block?].
  __device__ static int scale_offset() { return lane_id() / 4 * 4; }

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) {
    for (int block = 0; block < 2; ++block) {
      uint32_t p[8];
      for (int i = 0; i < 8; ++i) {
        const uint32_t pair = codes[block * 8 + i];
        p[i] = (pair & 0x00080008u) << 12 | (pair & 0x00070007u) << 6;
      }
      const uint32_t shared = rotate_left(p[6], 2) | rotate_left(p[7], 8);
      words[2 * block] = p[0] >> 4 | p[1] | rotate_left(p[2], 6) | (shared & kFreeInFirst);
      words[2 * block + 1] = p[3] >> 6 | p[4] >> 2 | rotate_left(p[5], 4) | (shared & ~kFreeInFirst);
    }
  }

  // `to` is where this lane's `scale_offset` points.
  __device__ static void store_scales(uint8_t* to, const ChunkScales& from) {
    const int t = lane_id() % 4, exponent = from.at<uint8_t>(from.scales, t / 2, t % 2 * 32) + 126 - from.shift;
    to[t] = from.has(t / 2, t % 2 * 32) ? max(exponent, 0) : 0;
  }

  __device__ static void decode(const Share<Mxfp4>& share, uint4 (&a)[4]) {
    const uint32_t first = share.scales[0] << 7 & 0x7f807f80u, second = share.scales[0] >> 1 & 0x7f807f80u;
    decode_block(share.words[0].x, share.words[0].y, first, first, a[0], a[1]);
    decode_block(share.words[0].z, share.words[0].w, second, second, a[2], a[3]);
  }

  // Two operands, each with a pair of scales: row g's, and row g + 8's.
  __device__ static void decode_block(uint32_t first, uint32_t second, uint32_t of_a, uint32_t of_b, uint4& a,
                                      uint4& b) {
    uint32_t shared;  // the free bits of each word, in one instruction
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(shared) : "r"(first), "r"(second), "n"(kFreeInFirst));
    const auto scaled = [](uint4 x, uint32_t scales) -> uint4 {
      return scale_operand({x.x & kCode, x.y & kCode, x.z & kCode, x.w & kCode}, scales);
    };
    a = scaled({first << 4, first, rotate_right(first, 6), second << 6}, of_a);
    b = scaled({second << 2, rotate_right(second, 4), rotate_right(shared, 2), rotate_right(shared, 8)}, of_b);
  }
};

// The same codes, with an E4M3 scale for each 16, and a float32 one for each row. A scale is stored as the 8 bits that
// a bf16 of 2^119 times it does not share with 0x7000, so a weight comes out exact, and 2^-7 times its value.
struct Nvfp4 {
  static constexpr int kBits = 4, kScaleBytes = 256, kScaleWords = 2;
  static constexpr bool kRowScales = true;

  // A strip has two words of scales for each g: [second two operands?][row g + 8?][odd operand?].
  __device__ static int scale_offset() { return lane_id() / 4 * 8; }

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) { Mxfp4::encode(codes, words); }

  // A zero scale has no such bits, so `pack_weights` clears its codes instead.
  __device__ static void store_scales(uint8_t* to, const ChunkScales& from) {
    const int t = lane_id() % 4;
    for (int row = 0; row < 2; ++row) {
      const float scale = __uint_as_float(from.at<uint8_t>(from.scales, row, 16 * t) << 20) * 0x1p120f;
      to[t / 2 * 4 + row * 2 + t % 2] = __float_as_uint(scale * 0x1p119f) >> 20;
    }
  }

  __device__ static void decode(const Share<Nvfp4>& share, uint4 (&a)[4]) {
    const auto pair = [&](int i) {
      return ((i % 2 ? share.scales[i / 2] >> 4 : share.scales[i / 2] << 4) & 0x0ff00ff0u) | 0x70007000u;
    };
    Mxfp4::decode_block(share.words[0].x, share.words[0].y, pair(0), pair(1), a[0], a[1]);
    Mxfp4::decode_block(share.words[0].z, share.words[0].w, pair(2), pair(3), a[2], a[3]);
  }
};

// Unsigned codes less a zero point, or less 8, with a bf16 scale for each 32. Within 0x4300, a code is a bf16 of 128
// more than itself. A word holds one operand's four pairs.
template <bool Zeros>
struct Int4 {
  static constexpr int kBits = 4, kScaleWords = Zeros ? 3 : 2, kScaleBytes = 128 * kScaleWords;
  static constexpr bool kRowScales = false;

  // A strip has, for each g, a word of scales for each block, and then one of zero points: [row g + 8?][second block?].
  __device__ static int scale_offset() { return lane_id() / 4 * 4 * kScaleWords; }

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) {
    for (int i = 0; i < 4; ++i)
      words[i] = codes[4 * i] | codes[4 * i + 1] << 4 | codes[4 * i + 2] << 8 | codes[4 * i + 3] << 12;
  }

  __device__ static void store_scales(uint8_t* to, const ChunkScales& from) {
    const int row = lane_id() % 4 / 2, block = lane_id() % 2;
    reinterpret_cast<bf16*>(to)[2 * block + row] = bf16(from.at<float>(from.scales, row, 32 * block));
    if constexpr (Zeros) to[8 + 2 * row + block] = from.at<uint8_t>(from.zeros, row, 32 * block);
  }

  __device__ static void decode(const Share<Int4>& share, uint4 (&a)[4]) {
    const uint32_t words[4] = {share.words[0].x, share.words[0].y, share.words[0].z, share.words[0].w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto zeros = as_pair(Zeros ? (share.scales[2] >> i / 2 * 8 & 0x001f001fu) | 0x43004300u : 0x43084308u);
      const auto pair = [&](int n) {
        uint32_t biased;  // (codes & mask) | 0x4300, in one instruction
        asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(words[i] >> 4 * n), "r"(0x43004300u));
        return as_bits(__hsub2(as_pair(biased), n % 2 ? __high2bfloat162(zeros) : __low2bfloat162(zeros)));
      };
      a[i] = scale_operand({pair(0), pair(1), pair(2), pair(3)}, share.scales[i / 2]);
    }
  }
};

// E4M3 codes. With its sign at bit 15 and the rest at bits 10..4, a code is a bf16 of 2^-120 times its
// value. A float32 scale, with 2^120 in it, is kept as the sum of two bf16, so the weight is rounded once.
// A word holds one row's two pairs, which also makes it an operand of FP8 products, given tokens in that order.
struct Fp8 {
  static constexpr int kBits = 8, kScaleBytes = 64, kScaleWords = 2;
  static constexpr bool kRowScales = false;

  // A strip has two words of scales for each g / 4: row g's, and row g + 8's.
  __device__ static int scale_offset() { return lane_id() / 16 * 8; }

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) {
    for (int i = 0; i < 8; ++i) words[i] = __byte_perm(codes[i / 2 * 4 + i % 2], codes[i / 2 * 4 + i % 2 + 2], 0x6420);
  }

  __device__ static void store_scales(uint8_t* to, const ChunkScales& from) {
    const int row = lane_id() % 2;
    const float value = ldexpf(from.at<float>(from.scales, row, 0), 120 - from.shift), head = float(bf16(value));
    if (lane_id() % 16 < 2) reinterpret_cast<uint32_t*>(to)[row] = pack_pair(head, value - head);
  }

  __device__ static void decode(const Share<Fp8>& share, uint4 (&a)[4]) {
    decode_with(share.words, a, [&](__nv_bfloat162 x, int row) {
      const __nv_bfloat162 scale = as_pair(share.scales[row]);
      return __hfma2(x, __low2bfloat162(scale), __hmul2(x, __high2bfloat162(scale)));
    });
  }

  // `scaled(x, row)` makes weights of a pair of codes.
  template <class F>
  __device__ static void decode_with(const uint4 (&words)[2], uint4 (&a)[4], F scaled) {
    const auto pair = [&](uint32_t word, int row, bool second) {
      uint32_t spread;  // two codes, each extended to 16 bits by its sign
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(spread) : "r"(word), "r"(second ? 0xb3a2 : 0x9180));
      return as_bits(scaled(as_pair(spread << 4 & 0x87f087f0u), row));
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& w = words[i / 2];
      const uint32_t upper = i % 2 ? w.z : w.x, lower = i % 2 ? w.w : w.y;
      a[i] = {pair(upper, 0, false), pair(lower, 1, false), pair(upper, 0, true), pair(lower, 1, true)};
    }
  }

  // Row g's scale or row g + 8's, with 2^120 in it. It is kept clear of zero, so that it can be divided by.
  __device__ static float scale(const Share<Fp8>& share, int row) {
    const float value = __uint_as_float(share.scales[row] << 16) + __uint_as_float(share.scales[row] & 0xffff0000u);
    return copysignf(fmaxf(fabsf(value), 0x1p40f), value);
  }
};

// The same codes with a float32 scale for each row, which waits for the epilogue.
struct Fp8Rows {
  static constexpr int kBits = 8, kScaleBytes = 0;
  static constexpr bool kRowScales = true;

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) { Fp8::encode(codes, words); }

  __device__ static void decode(const Share<Fp8Rows>& share, uint4 (&a)[4]) {
    constexpr uint32_t kTwoTo120 = 0x7b807b80u;
    Fp8::decode_with(share.words, a, [](__nv_bfloat162 x, int) { return __hmul2(x, as_pair(kTwoTo120)); });
  }
};

}  // namespace minimoe
