// A `.fusee` file. Checksums would stop nearly every change, so the bytes are also tried as each of its tables.

#include "format/model_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "core/cancellation.h"
#include "core/error.h"
#include "format/encoding.h"
#include "model/arguments.h"
#include "runtime/footprint.h"
#include "runtime/module_runner.h"

using namespace fusee;

namespace {

void attempt(FunctionRef<void()> work) try { work(); } catch (const Error&) {
}

void as_file(const std::string& bytes) {
  static const int descriptor = memfd_create("fuzzed", 0);
  if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, bytes.data(), bytes.size(), 0) < 0) std::abort();
  const ModelFile file(fmt::format("/proc/self/fd/{}", descriptor));
  attempt([&] { file.initial_state(Placement::mapped); });
  for (const TargetCode& target : file.description().targets) {
    attempt([&] { file.weights(target, Placement::copied); });
    for (const Variant& variant : target.variants) file.program(variant);
  }
}

void as_description(const std::string& bytes) {
  const Interface interface = decode_description(bytes).interface;
  int64_t element = 3;
  std::vector<std::optional<TensorView>> inputs;
  for (const Port& port : interface.inputs) {
    TensorView view{reinterpret_cast<std::byte*>(&element), port.type.dtype};
    for (const Sym& size : port.type.sizes) view.sizes.push_back(size.hint());
    view.strides.resize(view.sizes.size());
    inputs.emplace_back(view);
  }
  sizes_for(interface, inputs);
}

/// With parts that compute nothing, and give the number 3.
void follow_steps(const Program& program, std::span<const int64_t> sizes) try {
  const std::vector<ModuleStep>& steps = program.module->steps;
  // Only a call can end a long loop here.
  std::atomic<bool> is_cancelled = std::ranges::adjacent_find(steps, [](const auto& step, const auto& next) {
                                     const auto* loop = std::get_if<LoopStep>(&step);
                                     return loop && (loop->body_steps == 0 || !std::holds_alternative<CallStep>(next));
                                   }) != steps.end();
  const CancellationScope scope(is_cancelled);
  const std::vector<void*> inputs(program.inputs.size());
  const std::vector<void*> outputs(program.outputs.size());
  const LoadOptions options;
  int calls = 0;
  const auto run_part = [&](const CallStep& step, const Call& call) {
    if (!step.reads.empty()) std::fill_n(static_cast<int64_t*>(call.outputs.back()), step.reads.size(), 3);
    is_cancelled = is_cancelled || ++calls > 100;
  };
  ModuleRunner(program, options).run({sizes, inputs, outputs}, run_part);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): callers get that as an error.
}

void as_program(const std::string& bytes) {
  const Program program = decode_program(bytes);
  verify(program);
  if (std::ranges::any_of(parts_of(program), [](const Program& it) { return it.size_count > 100; }) ||
      program.size_count > 100)
    return;
  const std::vector<int64_t> sizes(program.size_count, 3);
  footprint_of(program, sizes);
  if (program.module && program.device == DeviceKind::cpu) follow_steps(program, sizes);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  for (const auto parse : {as_file, as_description, as_program}) attempt([&] { parse(bytes); });
  return 0;
}
