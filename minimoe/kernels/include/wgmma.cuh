// The wgmma instruction at each width in use. Inline PTX must name every register, hence the lists.
#pragma once

#include "common.cuh"

#define MINIMOE_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MINIMOE_D8 "%0,%1,%2,%3"
#define MINIMOE_D16 MINIMOE_D8 ",%4,%5,%6,%7"
#define MINIMOE_D24 MINIMOE_D16 ",%8,%9,%10,%11"
#define MINIMOE_D32 MINIMOE_D24 ",%12,%13,%14,%15"
#define MINIMOE_D40 MINIMOE_D32 ",%16,%17,%18,%19"
#define MINIMOE_D48 MINIMOE_D40 ",%20,%21,%22,%23"
#define MINIMOE_D64 MINIMOE_D48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MINIMOE_D80 MINIMOE_D64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MINIMOE_D96 MINIMOE_D80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MINIMOE_D112 MINIMOE_D96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MINIMOE_D128 MINIMOE_D112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MINIMOE_D144 MINIMOE_D128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MINIMOE_D160 MINIMOE_D144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MINIMOE_D176 MINIMOE_D160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MINIMOE_D192 MINIMOE_D176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MINIMOE_D208 MINIMOE_D192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define MINIMOE_D224 MINIMOE_D208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define MINIMOE_D240 MINIMOE_D224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define MINIMOE_D256 MINIMOE_D240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define MINIMOE_F8 MINIMOE_FOUR(0)
#define MINIMOE_F16 MINIMOE_F8, MINIMOE_FOUR(4)
#define MINIMOE_F24 MINIMOE_F16, MINIMOE_FOUR(8)
#define MINIMOE_F32 MINIMOE_F24, MINIMOE_FOUR(12)
#define MINIMOE_F40 MINIMOE_F32, MINIMOE_FOUR(16)
#define MINIMOE_F48 MINIMOE_F40, MINIMOE_FOUR(20)
#define MINIMOE_F64 MINIMOE_F48, MINIMOE_FOUR(24), MINIMOE_FOUR(28)
#define MINIMOE_F80 MINIMOE_F64, MINIMOE_FOUR(32), MINIMOE_FOUR(36)
#define MINIMOE_F96 MINIMOE_F80, MINIMOE_FOUR(40), MINIMOE_FOUR(44)
#define MINIMOE_F112 MINIMOE_F96, MINIMOE_FOUR(48), MINIMOE_FOUR(52)
#define MINIMOE_F128 MINIMOE_F112, MINIMOE_FOUR(56), MINIMOE_FOUR(60)
#define MINIMOE_F144 MINIMOE_F128, MINIMOE_FOUR(64), MINIMOE_FOUR(68)
#define MINIMOE_F160 MINIMOE_F144, MINIMOE_FOUR(72), MINIMOE_FOUR(76)
#define MINIMOE_F176 MINIMOE_F160, MINIMOE_FOUR(80), MINIMOE_FOUR(84)
#define MINIMOE_F192 MINIMOE_F176, MINIMOE_FOUR(88), MINIMOE_FOUR(92)
#define MINIMOE_F208 MINIMOE_F192, MINIMOE_FOUR(96), MINIMOE_FOUR(100)
#define MINIMOE_F224 MINIMOE_F208, MINIMOE_FOUR(104), MINIMOE_FOUR(108)
#define MINIMOE_F240 MINIMOE_F224, MINIMOE_FOUR(112), MINIMOE_FOUR(116)
#define MINIMOE_F256 MINIMOE_F240, MINIMOE_FOUR(120), MINIMOE_FOUR(124)

// clang-format off
#define MINIMOE_ISSUE(width, types, operands, accumulate_operand, last)                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " accumulate_operand ", 0;\n"        \
               "wgmma.mma_async.sync.aligned.m64n" #width types                         \
               " {" MINIMOE_D##width "}, " operands ", add, 1, 1" last "; }"            \
               : MINIMOE_F##width                                                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(accumulate)), "n"(int(Transposed)))
// clang-format on

#define MINIMOE_WGMMA(width, operands, accumulate_operand, transposed_operand)                        \
  if constexpr (N == width && InFp8) {                                                                \
    MINIMOE_ISSUE(width, "k32.f32.e4m3.e4m3", operands, accumulate_operand, "");                      \
  } else if constexpr (N == width) {                                                                  \
    MINIMOE_ISSUE(width, "k16.f32.bf16.bf16", operands, accumulate_operand, ", " transposed_operand); \
  }

namespace minimoe {

// d[64 x N] = a[64 x 16] * b[16 x N], plus d if `accumulate`. `b` is a shared-memory descriptor.
// With `InFp8`, the same bytes are 32 E4M3 values along K.
template <int N, bool Transposed, bool InFp8>
__device__ __forceinline__ void wgmma(float* d, const uint4& a, uint64_t b, bool accumulate) {
  static_assert(N <= 256 && N % (N <= 48 ? 8 : 16) == 0);
  MINIMOE_WGMMA(8, "{%4,%5,%6,%7}, %8", "%9", "%10")
  MINIMOE_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13", "%14")
  MINIMOE_WGMMA(24, "{%12,%13,%14,%15}, %16", "%17", "%18")
  MINIMOE_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21", "%22")
  MINIMOE_WGMMA(40, "{%20,%21,%22,%23}, %24", "%25", "%26")
  MINIMOE_WGMMA(48, "{%24,%25,%26,%27}, %28", "%29", "%30")
  MINIMOE_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37", "%38")
  MINIMOE_WGMMA(80, "{%40,%41,%42,%43}, %44", "%45", "%46")
  MINIMOE_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53", "%54")
  MINIMOE_WGMMA(112, "{%56,%57,%58,%59}, %60", "%61", "%62")
  MINIMOE_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69", "%70")
  MINIMOE_WGMMA(144, "{%72,%73,%74,%75}, %76", "%77", "%78")
  MINIMOE_WGMMA(160, "{%80,%81,%82,%83}, %84", "%85", "%86")
  MINIMOE_WGMMA(176, "{%88,%89,%90,%91}, %92", "%93", "%94")
  MINIMOE_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101", "%102")
  MINIMOE_WGMMA(208, "{%104,%105,%106,%107}, %108", "%109", "%110")
  MINIMOE_WGMMA(224, "{%112,%113,%114,%115}, %116", "%117", "%118")
  MINIMOE_WGMMA(240, "{%120,%121,%122,%123}, %124", "%125", "%126")
  MINIMOE_WGMMA(256, "{%128,%129,%130,%131}, %132", "%133", "%134")
}

}  // namespace minimoe
