// All that differs between CUDA C++ and OpenCL C. It needs no headers, so that NVRTC works without a toolkit.

#include "backend/gpu/dialects.h"

namespace fusee::gpu {
namespace {

// Values in half precision and fp8 are carried as their bits.
constexpr Spelling prelude_spelling{"prelude", R"(typedef signed char i8; typedef unsigned char u8, e4m3, e5m2;
typedef short i16; typedef unsigned short u16, f16, bf16;
typedef int i32; typedef unsigned u32; typedef float f32;
typedef long long i64; typedef unsigned long long u64; typedef double f64;
#define GLOBAL
#define SHARED
#define INLINE static __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ __launch_bounds__(threads, resident) void
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#define SHARED_MEMORY(bytes) extern __shared__ __align__(128) char shared_bytes[]
#define MATH_F32(name) name##f
#define WORDS2 make_uint2
#define WORDS4 make_uint4)",
                                    R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
typedef char i8; typedef uchar u8, e4m3, e5m2;
typedef short i16; typedef ushort u16, f16, bf16;
typedef int i32; typedef uint u32; typedef float f32;
typedef long i64; typedef ulong u64;
#define GLOBAL __global
#define SHARED __local
#define INLINE static inline
#define KERNEL(threads, resident) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define SHARED_MEMORY(bytes) __local uint4 shared_bytes[bytes / 16]
#define MATH_F32(name) name
#define WORDS2 (uint2)
#define WORDS4 (uint4))"};

constexpr Spelling functions[] = {
    {"thread", "#define fusee_thread() (i32)threadIdx.x", "#define fusee_thread() (i32)get_local_id(0)"},
    {"block", "#define fusee_block() (i32)blockIdx.x", "#define fusee_block() (i32)get_group_id(0)"},
    {"shared_memory", "#define fusee_shared_memory() shared_bytes",
     "#define fusee_shared_memory() (SHARED char*)shared_bytes"},
    {"barrier", "#define fusee_barrier __syncthreads",
     "#define fusee_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"},

    {"as_f32", "#define fusee_as_f32 __uint_as_float", "#define fusee_as_f32(x) as_float((u32)(x))"},
    {"as_f64", "#define fusee_as_f64 __longlong_as_double", "#define fusee_as_f64(x) as_double((u64)(x))"},
    {"bits_of_f32", "#define fusee_bits_of_f32 __float_as_uint", "#define fusee_bits_of_f32 as_uint"},
    {"bits_of_f64", "#define fusee_bits_of_f64 (u64)__double_as_longlong", "#define fusee_bits_of_f64 as_ulong"},
    {"widen_f16",
     R"(INLINE f32 fusee_widen_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; })",
     "INLINE f32 fusee_widen_f16(f16 x) { return vload_half(0, (const __private half*)&x); }"},
    {"round_to_f16",
     R"(INLINE f16 fusee_round_to_f16(f32 x) {
#if __CUDA_ARCH__ >= 800
  u32 pair; asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x)); return pair;
#else
  f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
#endif
})",
     "INLINE f16 fusee_round_to_f16(f32 x) { f16 y; vstore_half_rte(x, 0, (__private half*)&y); return y; }"},
    {"widen_bf16", "#define fusee_widen_bf16(x) __uint_as_float((u32)(x) << 16)",
     "#define fusee_widen_bf16(x) as_float((u32)(x) << 16)"},
    {"round_to_bf16", R"(INLINE bf16 fusee_round_to_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  // The form for pairs has four times the rate, and with 0 as the other its result is already the widened value.
  u32 pair; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.f));
  __builtin_assume((pair & 0xffff) == 0); return pair >> 16;
#else
  u32 bits = __float_as_uint(x); return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
})",
     R"(INLINE bf16 fusee_round_to_bf16(f32 x) {
  u32 bits = as_uint(x); return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
})"},
    {"round_pair_to_f16", R"(INLINE u32 fusee_round_pair_to_f16(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
#else
  return fusee_round_to_f16(low) | (u32)fusee_round_to_f16(high) << 16;
#endif
})",
     "#define fusee_round_pair_to_f16(low, high) (fusee_round_to_f16(low) | (u32)fusee_round_to_f16(high) << 16)"},
    {"round_pair_to_bf16", R"(INLINE u32 fusee_round_pair_to_bf16(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
#else
  return fusee_round_to_bf16(low) | (u32)fusee_round_to_bf16(high) << 16;
#endif
})",
     "#define fusee_round_pair_to_bf16(low, high) (fusee_round_to_bf16(low) | (u32)fusee_round_to_bf16(high) << 16)"},

    {"multiply_high_i32", "#define fusee_multiply_high_i32 (i32)__umulhi",
     "#define fusee_multiply_high_i32(a, b) (i32)mul_hi((u32)(a), (u32)(b))"},
    {"multiply_high_i64", "#define fusee_multiply_high_i64 (i64)__umul64hi",
     "#define fusee_multiply_high_i64(a, b) (i64)mul_hi((u64)(a), (u64)(b))"},
    {"quick_exp2", R"(INLINE f32 fusee_quick_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; })",
     "#define fusee_quick_exp2 exp2"},
    {"exchange", "#define fusee_exchange(value, lane) __shfl_sync(~0u, value, lane)", ""},

    {"fetch",
     R"(#define fusee_fetch(place) asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(place))))",
     ""},
    // What has no instruction swaps the aligned word that holds the element, until no other thread came between.
    {"atomic_update",
     R"(#define fusee_atomic_update(T, Bits, Word, sum) INLINE void fusee_atomic_add_##T(char* place, T x) { \
  int skew = (u64)place % sizeof(Word); Word* word = (Word*)(place - skew); Word seen = *word, before; \
  do { before = seen; Bits old = before >> 8 * skew; \
    seen = atomicCAS(word, before, before ^ (Word)(Bits)(old ^ (sum)) << 8 * skew); } while (seen != before); })",
     R"(#define swap_u32 atomic_cmpxchg
#define fusee_atomic_update(T, Bits, Word, sum) INLINE void fusee_atomic_add_##T(GLOBAL char* place, T x) { \
  int skew = (size_t)place % sizeof(Word); volatile GLOBAL Word* word = (GLOBAL Word*)(place - skew); \
  Word seen = *word, before; \
  do { before = seen; Bits old = before >> 8 * skew; \
    seen = swap_##Word(word, before, before ^ (Word)(Bits)(old ^ (sum)) << 8 * skew); } while (seen != before); })"},
    {"atomic_add_bool", "#define fusee_atomic_add_bool(place, x) if (x) *(place) = 1",
     "#define fusee_atomic_add_bool(place, x) if (x) *(place) = 1"},
    {"atomic_add_u8", "fusee_atomic_update(u8, u8, u32, old + x)", "fusee_atomic_update(u8, u8, u32, old + x)"},
    {"atomic_add_i8", "fusee_atomic_update(i8, u8, u32, old + x)", "fusee_atomic_update(i8, u8, u32, old + x)"},
    {"atomic_add_i16", "fusee_atomic_update(i16, u16, u32, old + x)", "fusee_atomic_update(i16, u16, u32, old + x)"},
    {"atomic_add_i32", "#define fusee_atomic_add_i32(place, x) atomicAdd((i32*)(place), x)",
     "#define fusee_atomic_add_i32(place, x) atomic_add((GLOBAL i32*)(place), x)"},
    // In halves with a carry, it needs no extension.
    {"atomic_add_i64", "#define fusee_atomic_add_i64(place, x) atomicAdd((u64*)(place), (u64)(x))",
     R"(INLINE void fusee_atomic_add_i64(GLOBAL char* place, u64 x) {
  u64 low = (u64)atomic_add((GLOBAL u32*)place, (u32)x) + (u32)x;
  atomic_add((GLOBAL u32*)place + 1, (u32)((x >> 32) + (low >> 32)));
})"},
    {"atomic_add_f16",
     "fusee_atomic_update(f16, u16, u32, fusee_round_to_f16(fusee_widen_f16(old) + fusee_widen_f16(x)))",
     "fusee_atomic_update(f16, u16, u32, fusee_round_to_f16(fusee_widen_f16(old) + fusee_widen_f16(x)))"},
    {"atomic_add_bf16",
     "fusee_atomic_update(bf16, u16, u32, fusee_round_to_bf16(fusee_widen_bf16(old) + fusee_widen_bf16(x)))",
     "fusee_atomic_update(bf16, u16, u32, fusee_round_to_bf16(fusee_widen_bf16(old) + fusee_widen_bf16(x)))"},
    {"atomic_add_f32", "#define fusee_atomic_add_f32(place, x) atomicAdd((f32*)(place), x)",
     "fusee_atomic_update(f32, u32, u32, as_uint(as_float(old) + x))"},
    {"atomic_add_f64", "#define fusee_atomic_add_f64(place, x) atomicAdd((f64*)(place), x)",
     "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
     "#define swap_u64 atom_cmpxchg\nfusee_atomic_update(f64, u64, u64, as_ulong(as_double(old) + x))"},
    {"atomic_max", "#define fusee_atomic_max(place, x) atomicMax((i32*)(place), x)",
     "#define fusee_atomic_max(place, x) atomic_max((GLOBAL i32*)(place), x)"},

    {"copy_async", R"(INLINE void fusee_copy_async(char* to, char* from, bool reads) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0) : "memory");
#else
  *(uint4*)to = reads ? *(uint4*)from : make_uint4(0, 0, 0, 0);
#endif
})",
     R"(INLINE void fusee_copy_async(SHARED char* to, GLOBAL char* from, bool reads) {
  *(SHARED uint4*)to = reads ? *(GLOBAL uint4*)from : (uint4)(0);
})"},
    {"commit_copies", R"(#if __CUDA_ARCH__ >= 800
#define fusee_commit_copies() asm volatile("cp.async.commit_group;" ::: "memory")
#define fusee_await_copies(batches) asm volatile("cp.async.wait_group %0;" :: "n"(batches) : "memory")
#else
#define fusee_commit_copies()
#define fusee_await_copies(batches)
#endif)",
     "#define fusee_commit_copies()\n#define fusee_await_copies(batches)"},
    {"await_copies", "// With fusee_commit_copies.", "// With fusee_commit_copies."},

    {"load_fragments", R"(INLINE void fusee_load_fragments(i32& a, i32& b, i32& c, i32& d, char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
})",
     ""},
    {"load_turned_fragments", R"(INLINE void fusee_load_turned_fragments(i32& a, i32& b, i32& c, i32& d, char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
})",
     ""},
    {"multiply_f16",
     R"(#define fusee_multiply_f16(d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3) asm volatile( \
  "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
  : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3) \
  : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2), "f"(c3)))",
     ""},
    {"multiply_bf16",
     R"(#define fusee_multiply_bf16(d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3) asm volatile( \
  "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
  : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3) \
  : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2), "f"(c3)))",
     ""},

    {"cluster_barrier",
     R"(#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define fusee_cluster_barrier() asm volatile( \
  "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory")
#else
#define fusee_cluster_barrier() asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory")
#endif)",
     ""},
    {"peer_memory", R"(INLINE char* fusee_peer_memory(char* place, i32 rank) {
  char* there; asm("mapa.u64 %0, %1, %2;" : "=l"(there) : "l"(place), "r"(rank)); return there;
})",
     ""},
    {"await_predecessor", R"(#define fusee_await_predecessor() asm volatile("griddepcontrol.wait;" ::: "memory"))", ""},
    {"release_successor", R"(#define fusee_release_successor() asm volatile("griddepcontrol.launch_dependents;"))", ""},
};

}  // namespace

const Spelling& prelude() { return prelude_spelling; }
std::span<const Spelling> spellings() { return functions; }

}  // namespace fusee::gpu
