#include "compile/gpu/library_matmuls.h"

#include <algorithm>
#include <array>

#include "backend/gpu/cutlass.h"
#include "backend/gpu/cutlass_compiler.h"
#include "core/counters.h"
#include "core/environment.h"
#include "core/error.h"
#include "core/join.h"

namespace fusee {
namespace {

constexpr std::array<std::string_view, 3> kind_names{"generated", "cublaslt", "cutlass"};

/// From here on cuBLASLt's better main loops outweigh what generated kernels gain by fusing and by starting early.
constexpr double library_flops_for_halves = 2e9;
constexpr double library_flops_for_others = 0.5e9;
/// What cuBLASLt's manual asks for on Hopper, which asks for most.
constexpr int64_t workspace_bytes = int64_t{32} << 20;

std::optional<MatmulKind> kind_from_environment() {
  const std::string name = read_environment().matmul;
  if (name.empty()) return std::nullopt;
  const auto found = std::ranges::find(kind_names, name);
  require(found != kind_names.end(), "fusee: FUSEE_MATMUL is '{}', but must be one of: {}", name, join(kind_names));
  return static_cast<MatmulKind>(found - kind_names.begin());
}

bool is_large(const MatmulStep& step) {
  double flops = 2;
  for (const Sym& size : {step.batches, step.rows, step.columns, step.depth}) flops *= static_cast<double>(size.hint());
  return flops >= (is_narrow_float(step.left.dtype) ? library_flops_for_halves : library_flops_for_others);
}

bool covers(const MatmulForm& form, const kernel::Group& group) {
  const auto is_buffer = [](const Node* node) { return node == nullptr || node->op == Prim::input; };
  return form.result == &group.root() && is_buffer(form.left) && is_buffer(form.right) && is_buffer(form.bias) &&
         std::ranges::all_of(form.scales, is_buffer);
}

}  // namespace

LibraryMatmuls::LibraryMatmuls(const GpuLimits& gpu, bool is_cuda, bool allows_tf32)
    : gpu_(gpu),
      forced_(is_cuda ? kind_from_environment() : MatmulKind::generated),
      allows_tf32_(allows_tf32 && gpu.has_tensor_cores) {}

bool LibraryMatmuls::has_library_for(DType dtype) const {
  // Before Ampere, cuBLASLt lacks bf16 epilogues.
  return is_fp8(dtype) ? gpu_.has_fp8_cores : dtype != DType::bf16 || gpu_.has_tensor_cores;
}

bool LibraryMatmuls::has_cutlass_for(const MatmulStep& step) const {
  // Its instance needs Ampere's asynchronous copies.
  return gpu_.has_tensor_cores && gpu::cutlass_serves(step);
}

MatmulKind LibraryMatmuls::kind_for(const MatmulStep& step) const {
  const MatmulKind wanted = forced_.value_or(is_large(step) ? MatmulKind::cublaslt : MatmulKind::generated);
  if (!has_library_for(step.left.dtype)) return MatmulKind::generated;
  return wanted == MatmulKind::cutlass && !has_cutlass_for(step) ? MatmulKind::generated : wanted;
}

MatmulKind LibraryMatmuls::pick_kind(const MatmulStep& step, const Knobs& knobs) const {
  if (forced_ || !knobs.has_site() || !has_library_for(step.left.dtype)) return kind_for(step);
  std::vector<MatmulKind> kinds{MatmulKind::generated, MatmulKind::cublaslt};
  if (kinds[1] == kind_for(step)) std::swap(kinds[0], kinds[1]);
  if (has_cutlass_for(step) && gpu::has_cutlass()) kinds.push_back(MatmulKind::cutlass);
  std::vector<std::string> names;
  for (const MatmulKind kind : kinds) names.emplace_back(kind_names[static_cast<size_t>(kind)]);
  return kinds[knobs.pick("algorithm", names)];
}

std::unordered_set<const Node*> LibraryMatmuls::required(const Graph& graph) const {
  std::unordered_set<const Node*> nodes;
  if (forced_ == MatmulKind::generated) return nodes;
  const Users users = users_of(graph);
  for (const auto& node : graph.nodes) {
    if (node->op != Prim::matmul) continue;
    const std::optional<MatmulForm> form = longest_form(*node, users);
    if (!form || kind_for(form->step) == MatmulKind::generated) continue;
    nodes.insert({form->left, form->right, form->bias, form->result});
    nodes.insert(form->scales.begin(), form->scales.end());
  }
  nodes.erase(nullptr);
  return nodes;
}

bool LibraryMatmuls::add_step(const kernel::Group& group, const std::vector<BufferId>& buffers,
                              StepPlanner& planner) const {
  if (group.anchor == nullptr || group.anchor->op != Prim::matmul) return false;
  std::optional<MatmulForm> form;
  if (forced_ != MatmulKind::generated) form = longest_form(*group.anchor, users_of(group.graph));
  const MatmulKind kind = form && covers(*form, group) ? pick_kind(form->step, group.knobs) : MatmulKind::generated;
  counter(fmt::format("matmuls.{}", kind_names[static_cast<size_t>(kind)])) += 1;
  if (!form || kind == MatmulKind::generated) return false;

  Program& program = planner.program;
  if (kind == MatmulKind::cutlass) std::ranges::copy(gpu::cutlass_guards(form->step), std::back_inserter(form->guards));
  for (const Guard& guard : form->guards)
    if (std::ranges::count(program.guards, guard) == 0) program.guards.push_back(guard);
  const std::vector<Node*> inputs = group.graph.inputs();
  const auto buffer_of = [&](const Node* input) { return buffers[std::ranges::find(inputs, input) - inputs.begin()]; };
  MatmulStep& step = form->step;
  step.workspace_bytes = kind == MatmulKind::cublaslt ? workspace_bytes : 0;
  const BufferId workspace = step.workspace_bytes > 0 ? planner.add_temporary(step.workspace_bytes) : BufferId{};
  step.buffers = {buffer_of(form->left), buffer_of(form->right), buffers.back(), workspace};
  if (form->bias != nullptr) step.buffers.push_back(buffer_of(form->bias));
  for (const Node* scale : form->scales) step.buffers.push_back(buffer_of(scale));
  step.scale_count = static_cast<uint8_t>(form->scales.size());
  if (kind == MatmulKind::cutlass) {
    program.steps.emplace_back(gpu::cutlass_launch(step, program.device_functions));
  } else {
    step.allows_tf32 = allows_tf32_ && step.left.dtype == DType::f32;
    step.suggestion = static_cast<uint8_t>(group.knobs.pick("suggestion", 0, {1, 2, 3, 4, 5, 6, 7}));
    program.steps.emplace_back(std::move(step));
  }
  return true;
}

}  // namespace fusee
