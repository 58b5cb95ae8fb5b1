#include "runtime/cuda/cublaslt.h"

#include <map>
#include <memory>
#include <mutex>
#include <numeric>

#include "core/counters.h"
#include "core/error.h"
#include "runtime/cuda/cublaslt_api.h"
#include "runtime/shared_library.h"

namespace fusee::cublaslt {
namespace {

/// With sizes that keep changing, the plans are dropped when there are this many.
constexpr size_t most_plans = 4096;

struct Precision {
  DType dtype;
  int storage;
  /// Neither lets the library round operands to TF32, or sum in fewer bits.
  int compute;
  int scale;
};

constexpr Precision precisions[] = {
    {DType::e4m3, type_e4m3, compute_f32, type_f32}, {DType::e5m2, type_e5m2, compute_f32, type_f32},
    {DType::f16, type_f16, compute_f32, type_f32},   {DType::bf16, type_bf16, compute_f32, type_f32},
    {DType::f32, type_f32, compute_f32, type_f32},   {DType::f64, type_f64, compute_f64, type_f64}};

/// By activation, without a bias and with one.
constexpr int epilogues[][2] = {
    {epilogue_none, epilogue_bias}, {epilogue_relu, epilogue_relu_bias}, {epilogue_gelu, epilogue_gelu_bias}};

const Precision& precision_of(DType dtype) {
  for (const Precision& precision : precisions)
    if (precision.dtype == dtype) return precision;
  fail("fusee: cuBLASLt cannot multiply {}", name_of(dtype));
}

/// A driver runs no library of a later major release than its own.
SharedLibrary open_library() {
  if (cuda::driver_version() < 13000)
    return {{"libcublasLt.so.12"},
            "cuBLASLt 12, which this driver needs, is not installed. `pip install nvidia-cublas-cu12` brings it; "
            "compiling with FUSEE_MATMUL=generated does without it"};
  return {{"libcublasLt.so.13", "libcublasLt.so.12"},
          "cuBLASLt is not installed. `pip install nvidia-cublas` brings it, as PyTorch's wheels for CUDA do; "
          "compiling with FUSEE_MATMUL=generated does without it"};
}

const Functions& library() {
  static const Functions loaded = [] {
    const SharedLibrary file = open_library();
    Functions functions;
#define FUSEE_BIND(name, symbol, ...) file.bind(functions.name, #symbol);
    FUSEE_CUBLASLT_FUNCTIONS(FUSEE_BIND)
#undef FUSEE_BIND
    return functions;
  }();
  return loaded;
}

void check(int status, const char* action) {
  if (status != 0)
    fail("fusee: cuBLASLt could not {}: {}. FUSEE_MATMUL=generated does without it.", action,
         library().status_text(status));
}

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, int (*)(Pointer)>;

template <class Pointer, class... Parameters>
Owned<Pointer> make(int (*create)(Pointer*, Parameters...), int (*destroy)(Pointer),
                    std::type_identity_t<Parameters>... arguments) {
  Pointer made = nullptr;
  check(create(&made, arguments...), "describe a matmul");
  return {made, destroy};
}

/// The library checks that a value has exactly its attribute's size, so `Value` is always spelled out.
template <class Value, class Pointer>
void set(int (*setter)(Pointer, int, const void*, size_t), const Owned<Pointer>& owner, int attribute,
         std::type_identity_t<Value> value) {
  check(setter(owner.get(), attribute, static_cast<const void*>(&value), sizeof(Value)), "describe a matmul");
}

/// As the library sees a buffer: column-major, and so our row-major matrices are transposed.
struct Stored {
  Stored(const MatmulStep::Matrices& matrices, int64_t our_rows, int64_t our_columns, std::span<const int64_t> sizes)
      : dtype(matrices.dtype),
        turn(matrices.is_column_major ? transposed : as_is),
        rows(matrices.is_column_major ? our_rows : our_columns),
        columns(matrices.is_column_major ? our_columns : our_rows),
        leading(matrices.leading.evaluate(sizes)),
        batch_stride(matrices.batch_stride.evaluate(sizes)) {
    // Buffers are aligned to 16 bytes. The address itself is not asked, so that it cannot change the result's bits.
    const int64_t step = std::gcd(matrices.offset.evaluate(sizes), std::gcd(leading, batch_stride));
    alignment = static_cast<uint32_t>(std::gcd(step * byte_size(dtype), int64_t{16}));
  }

  Owned<Layout> layout(int64_t batches) const {
    Owned<Layout> layout =
        make(library().create_layout, library().destroy_layout, precision_of(dtype).storage, rows, columns, leading);
    if (batches == 1) return layout;
    set<int32_t>(library().set_layout, layout, layout_batches, static_cast<int32_t>(batches));
    set<int64_t>(library().set_layout, layout, layout_batch_stride, batch_stride);
    return layout;
  }

  auto operator<=>(const Stored&) const = default;

  DType dtype;
  int turn;
  int64_t rows, columns, leading, batch_stride;
  uint32_t alignment = 0;
};

/// D = A B, column-major, is the transpose of our result: A is our right operand, and B our left.
struct Problem {
  Stored a, b, d;
  int64_t batches;
  int epilogue;
  int64_t workspace_bytes;
  int suggestion;
  int scale_count;
  int compute;

  auto operator<=>(const Problem&) const = default;
};

/// The addresses that belong to an operation's description. Those that it lacks are null.
struct Sides {
  const void* bias = nullptr;
  const void* scales[MatmulStep::most_scales] = {};
};

class Plan {
 public:
  Plan(Handle handle, const Problem& problem, const Sides& sides)
      : operation_(make(library().create_operation, library().destroy_operation, problem.compute,
                        precision_of(problem.a.dtype).scale)),
        a_(problem.a.layout(problem.batches)),
        b_(problem.b.layout(problem.batches)),
        d_(problem.d.layout(problem.batches)) {
    const Functions& lt = library();
    set<int32_t>(lt.set_operation, operation_, operation_turn_a, problem.a.turn);
    set<int32_t>(lt.set_operation, operation_, operation_turn_b, problem.b.turn);
    set<uint32_t>(lt.set_operation, operation_, operation_epilogue, problem.epilogue);
    set_sides(sides);
    const Owned<Preference> preference = make(lt.create_preference, lt.destroy_preference);
    set<uint64_t>(lt.set_preference, preference, prefer_workspace, problem.workspace_bytes);
    set<uint32_t>(lt.set_preference, preference, prefer_reductions, reduce_in_compute_type);
    set<uint32_t>(lt.set_preference, preference, prefer_alignment_a, problem.a.alignment);
    set<uint32_t>(lt.set_preference, preference, prefer_alignment_b, problem.b.alignment);
    set<uint32_t>(lt.set_preference, preference, prefer_alignment_c, problem.d.alignment);
    set<uint32_t>(lt.set_preference, preference, prefer_alignment_d, problem.d.alignment);
    int found = 0;
    std::vector<Choice> choices(problem.suggestion + 1);
    check(lt.choose(handle, operation_.get(), a_.get(), b_.get(), d_.get(), d_.get(), preference.get(),
                    problem.suggestion + 1, choices.data(), &found),
          "choose a kernel");
    require(found > 0, "fusee: cuBLASLt has no kernel for this matmul. FUSEE_MATMUL=generated does without it.");
    choice_ = choices[found - 1];
  }

  void set_sides(const Sides& sides) {
    for (const auto& [attribute, address] :
         {std::pair(operation_bias, sides.bias), std::pair(operation_scale_a, sides.scales[0]),
          std::pair(operation_scale_b, sides.scales[1])})
      if (address != nullptr) set<const void*>(library().set_operation, operation_, attribute, address);
  }

  template <class Scale>
  void launch(Handle handle, const void* a, const void* b, void* d, std::span<std::byte> workspace,
              cuda::Stream stream) const {
    const Scale one = 1, zero = 0;
    check(library().multiply(handle, operation_.get(), &one, a, a_.get(), b, b_.get(), &zero, d, d_.get(), d, d_.get(),
                             &choice_.algorithm, workspace.data(), workspace.size(), stream),
          "launch a matmul");
  }

 private:
  Owned<Operation> operation_;
  Owned<Layout> a_, b_, d_;
  Choice choice_{};
};

struct Session {
  Handle handle = nullptr;
  std::map<Problem, Plan> plans;
};

std::mutex sessions_mutex;

/// The caller holds `sessions_mutex`.
Session& session_for(cuda::Context context) {
  // Handles are never destroyed, since that would wait for the device.
  static auto& sessions = *new std::map<cuda::Context, Session>;
  Session& session = sessions[context];
  if (session.handle == nullptr) check(library().create(&session.handle), "start");
  return session;
}

}  // namespace

void start(cuda::Context context) {
  const std::lock_guard lock(sessions_mutex);
  session_for(context);
}

void run(const MatmulStep& step, std::span<const int64_t> sizes, FunctionRef<void*(BufferId)> address_of,
         cuda::Context context, cuda::Stream stream) {
  const int64_t rows = step.rows.evaluate(sizes), columns = step.columns.evaluate(sizes);
  const int64_t depth = step.depth.evaluate(sizes), batches = step.batches.evaluate(sizes);
  if (rows == 0 || columns == 0 || batches == 0) return;
  const Problem problem{.a = {step.right, depth, columns, sizes},
                        .b = {step.left, rows, depth, sizes},
                        .d = {step.result, rows, columns, sizes},
                        .batches = batches,
                        .epilogue = epilogues[static_cast<size_t>(step.activation)][step.has_bias() ? 1 : 0],
                        .workspace_bytes = step.workspace_bytes,
                        .suggestion = step.suggestion,
                        .scale_count = step.scale_count,
                        .compute = step.allows_tf32 ? compute_tf32 : precision_of(step.right.dtype).compute};
  const auto address = [&](MatmulStep::Buffer buffer, const Sym& offset, DType dtype) {
    return static_cast<std::byte*>(address_of(step.buffers[buffer])) + offset.evaluate(sizes) * byte_size(dtype);
  };
  const void* a = address(MatmulStep::right_buffer, step.right.offset, step.right.dtype);
  const void* b = address(MatmulStep::left_buffer, step.left.offset, step.left.dtype);
  void* d = address(MatmulStep::result_buffer, step.result.offset, step.result.dtype);
  Sides sides;
  if (step.has_bias()) sides.bias = address(MatmulStep::bias_buffer, step.bias_offset, step.result.dtype);
  for (size_t i = 0; i < step.scale_count; ++i) sides.scales[i] = address_of(step.buffers[step.first_scale() + i]);
  const std::span workspace(address(MatmulStep::workspace_buffer, 0, DType::u8), step.workspace_bytes);

  const std::lock_guard lock(sessions_mutex);
  Session& session = session_for(context);
  if (session.plans.size() >= most_plans) session.plans.clear();
  Plan& plan = session.plans.try_emplace(problem, session.handle, problem, sides).first->second;
  plan.set_sides(sides);
  if (step.left.dtype == DType::f64) {
    plan.launch<double>(session.handle, a, b, d, workspace, stream);
  } else {
    plan.launch<float>(session.handle, a, b, d, workspace, stream);
  }
  static std::atomic<double>& launches = counter("kernel_launches");
  launches += 1;
}

}  // namespace fusee::cublaslt
