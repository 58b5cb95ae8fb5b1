// Runs an operator in PyTorch from inside a program. A "buffer" is a tuple that `PyTorch::describe` has made.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "call_outs.h"
#include "core/counters.h"
#include "core/error.h"
#include "pickling.h"
#include "runtime/program.h"

namespace fusee::python {
namespace {

using namespace nb::literals;

bool has_zero(nb::handle integers) { return is_in(nb::int_(0), integers); }

nb::object empty_strided(nb::handle sizes, nb::handle strides, nb::handle dtype, nb::handle device) {
  return torch().module.attr("empty_strided")(sizes, strides, "dtype"_a = dtype, "device"_a = device);
}

nb::object borrowing_tensor(const nb::tuple& buffer) {
  const nb::object address = buffer[0], device = buffer[1], bytes = buffer[2], layout = buffer[3];
  const nb::object sizes = layout[0], strides = layout[1], dtype = layout[2];
  if (has_zero(sizes)) return empty_strided(sizes, strides, dtype, device);
  const nb::object storage = torch().internals.attr("borrowed_storage")(address, device, bytes);
  const nb::object tensor = torch().module.attr("empty")(0, "dtype"_a = dtype, "device"_a = device);
  return tensor.attr("set_")(storage, 0, sizes, strides);
}

/// It does not own its memory. Making one takes longer than a small operator, and a program's buffers recur.
TorchTensor tensor_in(const nb::tuple& buffer) {
  constexpr size_t most_remembered = 1024;
  static const nb::handle remembered = nb::dict().release();
  if (PyObject* known = PyDict_GetItem(remembered.ptr(), buffer.ptr())) return as_tensor(known);
  nb::object made;
  within(torch().module.attr("inference_mode")(false), [&] { made = borrowing_tensor(buffer); });
  if (nb::len(remembered) >= most_remembered) PyDict_Clear(remembered.ptr());
  remembered[buffer] = made;
  return as_tensor(made);
}

/// Copies the storage, since the elements may share addresses.
nb::object copy_to_host(const TorchTensor& tensor) {
  const auto bytes = nb::cast<int64_t>(tensor.attr("untyped_storage")().attr("nbytes")());
  const nb::object whole = tensor.attr("as_strided")(nb::make_tuple(bytes / tensor.element_bytes()), nb::make_tuple(1));
  return whole.attr("cpu")().attr("as_strided")(tensor.sizes(), tensor.strides());
}

/// The argument with operands in place of its Slots.
nb::object filled(nb::handle argument, const TorchTensors& tensors, nb::handle integers) {
  if (nb::isinstance<nb::list>(argument)) {
    nb::list items;
    for (const nb::handle item : argument) items.append(filled(item, tensors, integers));
    return items;
  }
  if (!nb::isinstance<Slot>(argument)) return nb::borrow(argument);
  const auto& slot = nb::cast<const Slot&>(argument);
  if (slot.is_integer) return integers[slot.index];
  const TorchTensor& tensor = tensors.at(slot.index);
  if (slot.view.is_none()) return tensor;
  const nb::object view = filled(slot.view, tensors, integers);
  return tensor.attr("as_strided")(view[0], view[1], tensor.offset() + view[2]);
}

/// The tensors that an operator has written, and the leaves of what it has returned.
struct Given {
  TorchTensors written;
  nb::list returned;
};

Given call_operator(const RecordedCallOut& call, TorchTensors operands, const TorchTensors& destinations,
                    nb::handle integers) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (call.positions[i]) continue;
    if (call.on_host[i] && !is_true(operands[i].attr("is_cpu"))) {
      operands[i] = as_tensor(copy_to_host(operands[i]));
    } else if (call.is_custom) {
      // A user's operator may keep its operand, but the buffer is reused after the call.
      operands[i] = as_tensor(operands[i].attr("clone")());
    }
  }
  Given given;
  for (size_t i = 0; i < call.written.size(); ++i) {
    const TorchTensor& like = destinations.at(i);
    TorchTensor& target = operands.at(call.written[i]);
    target =
        as_tensor(empty_strided(like.sizes(), like.strides(), like.dtype(), target.device()).attr("copy_")(target));
    given.written.push_back(target);
  }
  const nb::object args = filled(call.args, operands, integers);
  const nb::dict kwargs;
  for (const auto [name, argument] : call.kwargs) kwargs[name] = filled(argument, operands, integers);
  given.returned = leaves_of(call.op(*args, **kwargs));
  if (call.is_collective) {
    // Its results are read at once.
    const nb::object wait = imported("fusee._core.internals.distributed", "wait_tensor");
    for (const nb::handle result : given.returned)
      if (is_tensor(result)) wait(result);
  }
  return given;
}

/// Keeps what random and users' operators gave, so that a call which starts over does not run them twice.
class Journal {
 public:
  /// Makes one attempt at the call.
  nb::object attempt(const nb::callable& run, nb::handle arguments) {
    position_ = 0;
    const Scope scope(this);
    return run(arguments);
  }

  /// What `call` gave in an earlier attempt, if this thread is in one that has come so far.
  static Given once(FunctionRef<Given()> call) {
    Journal* journal = current;
    if (journal == nullptr) return call();
    if (journal->position_ == journal->entries_.size()) {
      // The operator may call a compiled model of its own.
      const Scope scope(nullptr);
      journal->entries_.push_back(call());
    }
    return journal->entries_[journal->position_++];
  }

 private:
  struct Scope {
    explicit Scope(Journal* journal) : outer(std::exchange(current, journal)) {}
    Scope(const Scope&) = delete;
    ~Scope() { current = outer; }

    Journal* outer;
  };

  static inline thread_local Journal* current = nullptr;
  std::vector<Given> entries_;
  size_t position_ = 0;
};

/// Python's thread state holds what the last call-out with `keeps_results` returned, and so frees it under the GIL.
nb::handle thread_state() { return PyThreadState_GetDict(); }
constexpr const char* kept_key = "fusee.kept_results";

void store(const RecordedCallOut& call, const TorchTensor& destination, nb::handle given) {
  TorchTensor value = as_tensor(
      is_tensor(given) ? nb::borrow(given) : torch().module.attr("tensor")(given, "dtype"_a = destination.dtype()));
  if (const nb::object strides = destination.strides(); has_zero(strides) && value.rank() == destination.rank()) {
    nb::list without_repeats;
    for (const nb::handle stride : strides)
      without_repeats.append(is_true(stride) ? nb::slice(nb::none(), nb::none(), nb::none()) : nb::slice(0, 1));
    value = as_tensor(value[nb::tuple(without_repeats)]);
  }
  if (!value.sizes().equal(destination.sizes()) || !value.dtype().is(destination.dtype()))
    fail("fusee: {} gave a {} tensor of shape {}, but its fake kernel promised a {} tensor of shape {}.",
         call.op.is_none() ? "an operator" : str_of(call.op.attr("name")()), str_of(value.dtype()),
         str_of(nb::list(value.sizes())), str_of(destination.dtype()), str_of(nb::list(destination.sizes())));
  destination.attr("copy_")(value);
}

void run_on_buffers(const RecordedCallOut& call, nb::handle arguments, const nb::list& operand_buffers,
                    const nb::list& result_buffers, nb::handle integers) {
  const auto held_in = [&](nb::handle buffer, size_t index) {
    const TorchTensor tensor = tensor_in(nb::borrow<nb::tuple>(buffer));
    return call.is_complex.at(index) ? as_tensor(torch().module.attr("view_as_complex")(tensor)) : tensor;
  };
  TorchTensors operands, destinations;
  for (size_t i = 0; i < operand_buffers.size(); ++i) {
    const std::optional<size_t>& position = call.positions.at(i);
    operands.push_back(position ? as_tensor(arguments[*position]) : held_in(operand_buffers[i], i));
  }
  for (size_t i = 0; i < result_buffers.size(); ++i)
    destinations.push_back(held_in(result_buffers[i], operands.size() + i));

  const auto call_it = [&] { return call_operator(call, operands, destinations, integers); };
  const Given given = call.op.is_none()  ? Given{.returned = nb::list(thread_state().attr("pop")(kept_key))}
                      : call.is_fallback ? call_it()
                                         : Journal::once(call_it);
  if (call.keeps_results) thread_state()[kept_key] = given.returned;
  const size_t first = given.written.size();
  for (size_t i = 0; i < first; ++i) store(call, destinations.at(i), given.written[i]);
  for (size_t i = 0; i < call.returned.size(); ++i) {
    const nb::object value = call.returned[i] ? call.returned[i]->of(given.returned) : nb::none();
    if (!value.is_none()) store(call, destinations.at(first + i), value);
  }
}

void run(const RecordedCallOut& call, nb::handle arguments, const nb::list& operands, const nb::list& results,
         nb::handle integers) {
  if (call.is_fallback) counter("fallback_calls") += 1;
  without_gradients([&] {
    // The graph already holds autocast's casts.
    within(torch().internals.attr("without_autocast")(),
           [&] { run_on_buffers(call, arguments, operands, results, integers); });
  });
}

/// A user's kernel may refer to the compiled model that holds its call-out, so Python's collector must see it.
int visit_operator(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<RecordedCallOut>(self)->op.ptr());
  return 0;
}

int clear_operator(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<RecordedCallOut>(self)->op = nb::none();
  return 0;
}

PyType_Slot collector_slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(visit_operator)},
                                 {Py_tp_clear, reinterpret_cast<void*>(clear_operator)},
                                 {0, nullptr}};

}  // namespace

void bind_running_call_outs(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase", nb::is_arithmetic())
      .value("WHOLE", Phase::whole)
      .value("START", Phase::start)
      .value("WAIT", Phase::wait);
  picklable(nb::class_<Slot>(module, "Slot"));
  picklable(nb::class_<ReturnedPart>(module, "ReturnedPart"));
  picklable(nb::class_<RecordedCallOut>(module, "CallOut", nb::type_slots(collector_slots)))
      .def_ro("op", &RecordedCallOut::op)
      .def_ro("on_host", &RecordedCallOut::on_host)
      .def_ro("is_fallback", &RecordedCallOut::is_fallback)
      .def("run", run);
  nb::class_<Journal>(module, "Journal").def(nb::init<>()).def("attempt", &Journal::attempt);
  module.def("tensor_in", tensor_in);
}

}  // namespace fusee::python
