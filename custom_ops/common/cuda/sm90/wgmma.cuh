// Hopper's warpgroup matrix product.
#pragma once

#include "common/cuda/barrier.cuh"

namespace paddle_ops {

// Shared memory holds matrices as panels: 64 rows of 64 elements, with the vectors of row r
// permuted by XOR with r mod 8. TMA calls this the 128-byte swizzle.
constexpr int kPanelSide = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = kPanelSide * kPanelRowBytes;
constexpr int kPanelAlignment = 8 * kPanelRowBytes;

constexpr int kWarpgroupSize = 128;
constexpr int kWgmmaDepth = 16;

#if PADDLE_OPS_HOPPER_CODE

// A shared-memory address or offset, as descriptors hold it.
__device__ __forceinline__ uint32_t describe_address(uint32_t address) {
  return (address & 0x3ffff) / 16;
}

// The descriptor of step `step` along the reduced axis of adjacent panels. That axis runs along
// their rows, or down their columns if kTransposed.
template <bool kTransposed>
__device__ __forceinline__ uint64_t describe_panels(uint32_t described_address, int step) {
  constexpr uint64_t kSwizzle128 = 1, kToNextPanel = kPanelBytes / 16;
  constexpr uint64_t kToNextEightRows = 8 * kPanelRowBytes / 16;
  constexpr uint32_t kStepBytes = kWgmmaDepth * (kTransposed ? kPanelRowBytes : 2);
  const uint32_t low = described_address + step * kStepBytes / 16 + (kToNextPanel << 16);
  return kSwizzle128 << 62 | kToNextEightRows << 32 | low;
}

// A thread's share of a 64 × 256 result. In warp w, lane l, sums[4j + 2h + e] is the element at
// row 16w + 8h + l / 4 and column 8j + 2(l mod 4) + e.
using Sums = float[128];
using PanelSums = float[32];  // of a 64 × 64 one

// The instruction names its registers one by one, so each width needs a text of its own.
// clang-format off
#define PADDLE_OPS_SUMS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define PADDLE_OPS_SUMS_64 PADDLE_OPS_SUMS_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PADDLE_OPS_SUMS_96 PADDLE_OPS_SUMS_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define PADDLE_OPS_SUMS_128 PADDLE_OPS_SUMS_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PADDLE_OPS_SUMS_160 PADDLE_OPS_SUMS_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define PADDLE_OPS_SUMS_192 PADDLE_OPS_SUMS_160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define PADDLE_OPS_SUMS_224 PADDLE_OPS_SUMS_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define PADDLE_OPS_SUMS_256 PADDLE_OPS_SUMS_224 \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define PADDLE_OPS_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define PADDLE_OPS_BIND_16(i) \
  PADDLE_OPS_BIND_4(i), PADDLE_OPS_BIND_4(i + 4), PADDLE_OPS_BIND_4(i + 8), PADDLE_OPS_BIND_4(i + 12)
#define PADDLE_OPS_BIND_64(i)                        \
  PADDLE_OPS_BIND_16(i), PADDLE_OPS_BIND_16(i + 16), \
  PADDLE_OPS_BIND_16(i + 32), PADDLE_OPS_BIND_16(i + 48)
#define PADDLE_OPS_WGMMA_OF(width, type)                                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;"                              \
               " wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {"  \
               PADDLE_OPS_SUMS_##width "}, %128, %129, add, 1, 1, %131, %132; }"          \
               : PADDLE_OPS_BIND_64(0), PADDLE_OPS_BIND_64(64)                            \
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
#define PADDLE_OPS_WGMMA(width)                                                                 \
  if constexpr (kWidth == width && std::is_same_v<T, Half>) PADDLE_OPS_WGMMA_OF(width, "f16");  \
  if constexpr (kWidth == width && std::is_same_v<T, BFloat16>) PADDLE_OPS_WGMMA_OF(width, "bf16")
// clang-format on

// Starts sums = a · bᵀ + (add ? sums : 0), for a of 64 × 16 and b of kWidth × 16.
template <typename T, int kWidth, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma(Sums& sums, uint64_t a, uint64_t b, bool add) {
  static_assert(kWidth % 32 == 0 && kWidth <= 256);
  PADDLE_OPS_WGMMA(32);
  PADDLE_OPS_WGMMA(64);
  PADDLE_OPS_WGMMA(96);
  PADDLE_OPS_WGMMA(128);
  PADDLE_OPS_WGMMA(160);
  PADDLE_OPS_WGMMA(192);
  PADDLE_OPS_WGMMA(224);
  PADDLE_OPS_WGMMA(256);
}

// The same for a 64 × 64 result.
template <typename T, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma(PanelSums& sums, uint64_t a, uint64_t b, bool add = true) {
#define PADDLE_OPS_PANEL_WGMMA(type)                                                       \
  asm volatile(                                                                            \
      "{ .reg .pred add; setp.ne.b32 add, %34, 0;"                                         \
      " wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" PADDLE_OPS_SUMS_64 \
      "}, %32, %33, add, 1, 1, %35, %36; }"                                                \
      : PADDLE_OPS_BIND_16(0), PADDLE_OPS_BIND_16(16)                                      \
      : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
  if constexpr (std::is_same_v<T, Half>) PADDLE_OPS_PANEL_WGMMA("f16");
  if constexpr (std::is_same_v<T, BFloat16>) PADDLE_OPS_PANEL_WGMMA("bf16");
}

// The same with a in registers: four words, which hold 16 columns of a result, rounded in pairs.
template <typename T, bool kTransposeB>
__device__ __forceinline__ void wgmma(PanelSums& sums, const uint32_t* a, uint64_t b, bool add) {
#define PADDLE_OPS_REGISTER_WGMMA(type)                                                    \
  asm volatile(                                                                            \
      "{ .reg .pred add; setp.ne.b32 add, %37, 0;"                                         \
      " wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" PADDLE_OPS_SUMS_64 \
      "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"                                    \
      : PADDLE_OPS_BIND_16(0), PADDLE_OPS_BIND_16(16)                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kTransposeB}))
  if constexpr (std::is_same_v<T, Half>) PADDLE_OPS_REGISTER_WGMMA("f16");
  if constexpr (std::is_same_v<T, BFloat16>) PADDLE_OPS_REGISTER_WGMMA("bf16");
}

// For e4m3fn operands, a of 64 × 32 and b of 128 × 32. Its sums are less exact than float32's.
__device__ __forceinline__ void wgmma_fp8(float (&sums)[64], uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;"
      " wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
      " {" PADDLE_OPS_SUMS_128 "}, %64, %65, add, 1, 1; }"
      : PADDLE_OPS_BIND_64(0)
      : "l"(a), "l"(b), "r"(int{add}));
}

__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_wgmmas(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : PADDLE_OPS_BIND_64(0), PADDLE_OPS_BIND_64(64)
               :
               : "memory");
}

__device__ __forceinline__ void wait_for_wgmmas(PanelSums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : PADDLE_OPS_BIND_16(0), PADDLE_OPS_BIND_16(16)
               :
               : "memory");
}

// Keeps the compiler from moving the uses of registers across this point.
template <int N>
__device__ __forceinline__ void fence_registers(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Until at most kPending committed groups are left. Those before them wrote these results.
template <int kPending, typename... Results>
__device__ __forceinline__ void wait_for_results(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (fence_registers(results), ...);
}

__device__ __forceinline__ void sync_warpgroup(int warpgroup) {
  sync_named_barrier(warpgroup + 1, kWarpgroupSize);
}

// A warpgroup gives up registers, or takes those that another gave up.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#endif  // PADDLE_OPS_HOPPER_CODE

}  // namespace paddle_ops
