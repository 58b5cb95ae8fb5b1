#include "runtime/executable.h"

#include <algorithm>

#include "core/error.h"
#include "core/linked_kernel.h"
#include "runtime/cpu/engine.h"
#include "runtime/module_engine.h"

namespace fusee {
namespace {

std::vector<LinkedKernel::Buffer> buffers_in(const std::vector<TensorView>& views) {
  std::vector<LinkedKernel::Buffer> buffers;
  buffers.reserve(views.size());
  for (const TensorView& view : views) buffers.push_back({view.data, view.dtype, view.sizes});
  return buffers;
}

}  // namespace

Executable::Executable(Program program, LoadOptions options)
    : program_(std::move(program)), options_(std::move(options)) {
  verify(program_);
  Device* device = options_.device;
  require(program_.device == (device != nullptr ? device->properties.kind : DeviceKind::cpu),
          "this program was compiled for another kind of device");
  const auto exist = [](const std::vector<size_t>& indices, size_t count) {
    return std::ranges::all_of(indices, [&](size_t index) { return index < count; });
  };
  require(exist(options_.frozen, program_.inputs.size()) && exist(options_.host_inputs, program_.inputs.size()) &&
              exist(options_.host_outputs, program_.outputs.size()),
          "the options name an input or an output that this program does not have");
  engine_ = program_.module     ? load_module(program_, options_)
            : device != nullptr ? device->load(program_, options_)
                                : load_on_cpu(program_, options_);
}

bool Executable::accepts(std::span<const int64_t> sizes) const {
  return std::ssize(sizes) == program_.size_count && all_hold(program_.guards, sizes);
}

void Executable::run(const Call& call) const {
  require(accepts(call.sizes), "this program was not compiled for these sizes");
  require(call.inputs.size() == program_.inputs.size() &&
              (program_.module || call.outputs.size() == program_.outputs.size()),
          "this program takes {} inputs and {} outputs", program_.inputs.size(), program_.outputs.size());
  require(call.team.threads >= 1, "a call needs at least one thread");
  if (program_.linked_kernels.empty()) return engine_->run(call);
  Call linked = call;
  linked.call_out = [&](const CallOut& step) {
    if (step.id >= 0) return call.call_out(step);
    program_.linked_kernels.at(-1 - step.id)->run(buffers_in(step.operands), buffers_in(step.results), step.integers);
  };
  engine_->run(linked);
}

}  // namespace fusee
