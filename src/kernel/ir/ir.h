#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"
#include "graph/primitive.h"

namespace fusee::kernel {

struct ValueType {
  DType dtype = DType::i64;
  int lanes = 1;
  bool is_pointer = false;

  bool operator==(const ValueType&) const = default;
};

inline constexpr ValueType pointer_type{.is_pointer = true};

/// Operands are in brackets. A mask is optional, and inactive lanes load as zero.
enum class Op : uint8_t {
  parameter,     ///< Number `integer` of the function. A GPU counts pointers and integers apart.
  constant,      ///< `real` for floating point, else `integer`.
  lane_numbers,  ///< 0, 1, 2, ...
  arithmetic,    ///< `prim`, which is one that processors have an instruction for.
  fma,           ///< [a, b, c]
  dot_pairs,     ///< [a, b, c]: c plus the two products of the bf16 pairs in the i32 lanes of a and b. Only on a CPU.
  dot_bytes,   ///< [a, b, c]: c plus the four products of the bytes in the i32 lanes. Those of b have a sign, and those
               ///< of a have one if `integer` is set. Only on a CPU, like the next three.
  byte_pairs,  ///< [a, b]: the same products, where a has no sign, added in pairs into twice as many lanes of i16.
  sum_of_pairs,   ///< [a]: neighbouring lanes of i16 added into i32.
  byte_matrices,  ///< [a, b, c]: c plus a times the transpose of b. Both are 2 x 8 bytes with a sign, and c is 2 x 2
                  ///< i32.
  matrix,         ///< [pointer, stride], if it takes them: AMX's instruction `name`, on the registers in `picks`.
  quotient,       ///< [a, b], neither negative.
  cast,           ///< [value]
  bitcast,        ///< [value]. On a GPU it may pack pairs of 16-bit lanes into i32, the first one low.
  select,         ///< [condition, if true, if false]
  splat,          ///< [scalar]
  shuffle,        ///< [a, b]: the lanes that `picks` names, counted through both. On a GPU, any number of operands.
  lookup,         ///< [table, i32 lane numbers], each taken modulo the lanes. Only on x86, in one register of f32.
  lookup_bytes,   ///< [table, i32 words]: each byte, which is below 16, picks from the 16 bytes around it. Only on a
                  ///< CPU.
  extract,        ///< [vector, lane]
  any,            ///< [mask]
  advance,        ///< [pointer, bytes]
  load,           ///< [pointer, mask]. If `integer` is set, nothing writes there while the function runs.
  store,          ///< [pointer, value, mask]
  gather,         ///< [pointer, offsets in elements, mask]
  scatter,        ///< [pointer, offsets in elements, value, mask]. Later lanes win.
  prefetch,       ///< [pointer], into cache level `integer`.
  variable,       ///< Holds a value that changes.
  get,            ///< [variable]
  set,            ///< [variable, value]
  call,           ///< Function `name` of the same program, which returns nothing.
  libm,           ///< C's function `name`. On a CPU, only on scalars.
  intrinsic,      ///< `intrinsic`, on a GPU.
  loop,           ///< [begin, end]: gives the counter, and repeats what comes before the matching `end`.
  branch,         ///< [condition], followed by `otherwise` and `end`. If `integer` is set, it rarely holds.
  otherwise,
  end,
};

/// What only GPUs do. All threads of a block must reach a barrier together, and all of a warp a warp's operation.
// clang-format off
#define FUSEE_INTRINSICS(X) \
  X(thread)                /* Its number in the block, as i32. */ \
  X(block)                 /* Its number in the launch, as i32. */ \
  X(shared_memory)         /* A pointer to the block's own. */ \
  X(barrier)               /* Orders the block's accesses to shared and global memory. */ \
  X(multiply_high)         /* [a, b]: the upper half of their product, without sign. */ \
  X(shift_unsigned)        /* [a, count], to the right. */ \
  X(quick_exp2)            /* [x]: f32, good to 2 ulp; what is too small to be normal may be 0. */ \
  X(atomic_add)            /* [global pointer, value] */ \
  X(atomic_max)            /* [global pointer, i32] */ \
  X(exchange)              /* [value, lane]: the value that this lane of the warp gave. */ \
  X(copy_async)            /* [shared pointer, global pointer, bool]: 16 aligned bytes, or zeros and no read. */ \
  X(commit_copies)         /* Closes a batch of this thread's copies. */ \
  X(await_copies)          /* [constant]: waits until at most so many batches are under way. */ \
  X(load_fragments)        /* [shared pointer]: a warp's ldmatrix.x4, as 4 lanes of i32. */ \
  X(load_turned_fragments) /* The same with .trans. */ \
  X(multiply_f16)          /* [a: 4 i32, b: 2 i32, sums: 4 f32]: a warp's mma.m16n8k16. */ \
  X(multiply_bf16)         \
  X(cluster_barrier)       /* A barrier for all blocks of a cluster. */ \
  X(peer_memory)           /* [shared pointer, rank]: the same place in that block of the cluster. */ \
  X(await_predecessor)     /* Waits for all earlier kernels. */ \
  X(release_successor)     /* Lets the next kernel start. */
// clang-format on

enum class Intrinsic : uint8_t {
#define FUSEE_ENUMERATOR(name) name,
  FUSEE_INTRINSICS(FUSEE_ENUMERATOR)
#undef FUSEE_ENUMERATOR
};

struct Instruction {
  Op op = Op::constant;
  ValueType type;
  /// Positions of earlier instructions.
  std::vector<int> operands;
  Prim prim = Prim::add;
  int64_t integer = 0;
  double real = 0;
  std::string name;
  std::vector<int> picks;
  Intrinsic intrinsic = Intrinsic::thread;
  /// The address of a load or store is known to be a multiple of this, as well as of its element's size.
  int alignment = 1;
};

/// Structured SSA with explicit vectors. Parameters and constants may be used outside the loop or branch that has them.
struct Function {
  std::string name;
  std::vector<Instruction> body;
};

}  // namespace fusee::kernel
