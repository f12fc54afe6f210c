// How packed weights are stored, and how they become bf16 operands.
//
// A matrix is cut into chunks of 64 rows by 64 columns, stored along the columns first. A chunk is four
// strips of 16 rows, one for each warp, and then its scales. A strip holds each lane's share of four
// A operands (see mma.cuh) in 16-byte words, word by word, so that loads have no bank conflicts.
// Each format's `encode` is the inverse of its `decode`.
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

template <class Format>
constexpr int kChunkBytes = 64 * 64 * Format::kBits / 8 + Format::kScaleBytes;

// One lane's share of one strip of a chunk, as it is stored.
template <class Format>
struct Share {
  static constexpr int kWords = Format::kBits / 4;
  uint4 words[kWords];
  uint32_t scales[2];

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

  __device__ static void decode(const Share<Mxfp4>& share, uint4 (&a)[4]) {
    decode_block(share.words[0].x, share.words[0].y, share.scales[0] << 7, a[0], a[1]);
    decode_block(share.words[0].z, share.words[0].w, share.scales[0] >> 1, a[2], a[3]);
  }

 private:
  __device__ static void decode_block(uint32_t first, uint32_t second, uint32_t exponents, uint4& a, uint4& b) {
    const __nv_bfloat162 scales = as_pair(exponents & 0x7f807f80u);
    const auto upper = [&](uint32_t x) { return as_bits(__hmul2(as_pair(x & kCode), __low2bfloat162(scales))); };
    const auto lower = [&](uint32_t x) { return as_bits(__hmul2(as_pair(x & kCode), __high2bfloat162(scales))); };
    uint32_t shared;  // the free bits of each word, in one instruction
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(shared) : "r"(first), "r"(second), "n"(kFreeInFirst));
    a = {upper(first << 4), lower(first), upper(rotate_right(first, 6)), lower(second << 6)};
    b = {upper(second << 2), lower(rotate_right(second, 4)), upper(rotate_right(shared, 2)),
         lower(rotate_right(shared, 8))};
  }
};

// E4M3 codes. With its sign at bit 15 and the rest at bits 10..4, a code is a bf16 of 2^-120 times its
// value. A float32 scale, with 2^120 in it, is kept as the sum of two bf16, so the weight is rounded once.
// A word holds one row's two pairs, which also makes it an operand of FP8 products, given tokens in that order.
struct Fp8 {
  static constexpr int kBits = 8, kScaleBytes = 64, kScaleWords = 2;

  // A strip has two words of scales for each g / 4: row g's, and row g + 8's.
  __device__ static int scale_offset() { return lane_id() / 16 * 8; }

  __device__ static void encode(const uint32_t (&codes)[16], uint32_t* words) {
    for (int i = 0; i < 8; ++i) words[i] = __byte_perm(codes[i / 2 * 4 + i % 2], codes[i / 2 * 4 + i % 2 + 2], 0x6420);
  }

  __device__ static void decode(const Share<Fp8>& share, uint4 (&a)[4]) {
    const auto pair = [&](uint32_t word, int row, bool second) {
      uint32_t spread;  // two codes, each extended to 16 bits by its sign
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(spread) : "r"(word), "r"(second ? 0xb3a2 : 0x9180));
      const __nv_bfloat162 x = as_pair(spread << 4 & 0x87f087f0u), scale = as_pair(share.scales[row]);
      return as_bits(__hfma2(x, __low2bfloat162(scale), __hmul2(x, __high2bfloat162(scale))));
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& w = share.words[i / 2];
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

}  // namespace minimoe
