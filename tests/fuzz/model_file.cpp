// A `.fusee` file. Checksums would stop nearly every change, so the bytes are also tried as each of its tables.

#include "format/model_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "format/encoding.h"
#include "model/arguments.h"
#include "runtime/places.h"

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

void as_program(const std::string& bytes) {
  const Program program = decode_program(bytes);
  verify(program);
  if (program.size_count < 100) slot_offsets(program, std::vector<int64_t>(program.size_count, 3), 64);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  for (const auto parse : {as_file, as_description, as_program}) attempt([&] { parse(bytes); });
  return 0;
}
