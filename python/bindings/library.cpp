// The operator registry, for `fusee.Library`.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "core/linked_kernel.h"
#include "dispatch/alias.h"
#include "dispatch/device_kernels.h"
#include "dispatch/functionalize.h"
#include "dispatch/recording.h"
#include "dispatch/trace.h"
#include "fusee/kernel.h"
#include "held_object.h"
#include "ops/operators.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using Name = std::optional<std::string>;
using Memory = std::tuple<uintptr_t, DType, std::vector<int64_t>>;

Handle add_function(const Name& op, Key key, nb::object function, const std::string& place, const nb::callable& warn) {
  return operators().add(op ? &operators().at(*op) : nullptr, key, {{}, Place(place), hold(std::move(function))},
                         [&](const std::string& warning) { warn(warning); });
}

/// The Python function or None, the key that it was registered for, and the operator unless it is a fallback.
nb::object choose(const std::string& name, Key key) {
  const Operator* op = operators().find(name);
  Choice choice = op != nullptr ? op->choose(key, key, true) : operators().fallback_of(key, true);
  if (op == nullptr && !choice.registration && key == Key::opencl) choice = operators().fallback_of(Key::cpu, true);
  if (!choice.registration) return nb::none();
  const std::shared_ptr<void>& function = choice.registration->python_function;
  return nb::make_tuple(function ? held(function) : nb::handle(Py_None), choice.key,
                        choice.op != nullptr ? Name(choice.op->schema().name) : std::nullopt);
}

std::vector<FuseeTensor> in_c(LinkedKernel::Buffers buffers) {
  std::vector<FuseeTensor> tensors;
  tensors.reserve(buffers.size());
  for (const auto& [data, dtype, sizes] : buffers)
    tensors.push_back({data, name_of(dtype).data(), std::ssize(sizes), sizes.data()});
  return tensors;
}

/// `owner` keeps the code at `address` loaded.
LinkedKernel link(const std::string& name, uintptr_t address, nb::object owner) {
  return {[name, address, owner = hold(std::move(owner))](LinkedKernel::Buffers operands, LinkedKernel::Buffers results,
                                                          std::span<const int64_t>) {
    auto* const kernel = reinterpret_cast<FuseeKernel*>(address);  // NOLINT(performance-no-int-to-ptr)
    if (const char* error = kernel(in_c(operands).data(), in_c(results).data())) fail("fusee: {}: {}", name, error);
  }};
}

std::vector<LinkedKernel::Buffer> buffers_at(const std::vector<Memory>& memory) {
  std::vector<LinkedKernel::Buffer> buffers;
  buffers.reserve(memory.size());
  for (const auto& [address, dtype, sizes] : memory)
    buffers.push_back({reinterpret_cast<void*>(address), dtype, sizes});  // NOLINT(performance-no-int-to-ptr)
  return buffers;
}

void run(const LinkedKernel& kernel, const std::vector<Memory>& operands, const std::vector<Memory>& results) {
  const WithoutGil unlocked;
  kernel.run(buffers_at(operands), buffers_at(results), {});
}

Tensors record(const LinkedKernel& kernel, Recording& recording, const std::string& name, const Tensors& operands,
               const std::vector<std::pair<DType, Shape>>& results) {
  const TraceScope trace(recording.graph());
  std::vector<Node*> nodes(operands.size());
  const auto has_complex = [](const auto& all, auto dtype_of) {
    return std::ranges::any_of(all, is_complex, dtype_of);
  };
  require<Unsupported>(!has_complex(operands, &Tensor::dtype) && !has_complex(results, &std::pair<DType, Shape>::first),
                       "a C kernel takes and gives complex numbers only as pairs of reals");
  std::ranges::transform(operands, nodes.begin(), [](const Tensor& operand) { return read(operand); });
  std::vector<Type> types;
  types.reserve(results.size());
  for (const auto& [dtype, sizes] : results) types.push_back({dtype, sizes});
  Tensors values;
  for (Node* result : trace_linked_kernel(kernel, name, std::move(nodes), {}, types))
    values.push_back(with_new_storage(result));
  return values;
}

}  // namespace

void bind_library(nb::module_& module) {
  nb::enum_<Key> keys(module, "Key");
  for (size_t i = 0; i < key_count; ++i) keys.value(name_of(static_cast<Key>(i)).data(), static_cast<Key>(i));
  nb::class_<Handle>(module, "Handle").def("remove", &Handle::remove);
  nb::class_<LinkedKernel>(module, "LinkedKernel").def("run", run).def("record", record);

  module.def("link_kernel", link);
  module.def("define", [](const std::string& schema, const std::string& place) {
    return operators().define(schema, Place(place)).schema().name;
  });
  module.def("place_of", [](const std::string& name) {
    const Operator* op = operators().find(name);
    return op != nullptr ? Name(op->place().text) : std::nullopt;
  });
  module.def("add_function", add_function, nb::arg("op").none(), nb::arg("key"), nb::arg("function"), nb::arg("place"),
             nb::arg("warn"));
  module.def("choose", choose);
  module.def("table", [](const std::string& name) { return operators().at(name).table(); });
  module.def("fail_for_lack_of", [](const std::string& name, Key key) { operators().at(name).fail_for_lack_of(key); });
}

}  // namespace fusee
