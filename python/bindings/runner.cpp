// The per-call path from Python's arguments to a running Program.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "bindings.h"
#include "bound_call.h"
#include "call_outs.h"
#include "compile/recipes.h"
#include "core/error.h"
#include "core/pairs.h"
#include "pickling.h"
#include "pytorch.h"
#include "runner.h"
#include "runtime/executable.h"
#include "runtime/footprint.h"
#include "runtime/module.h"
#include "signature.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using python::Signature;

/// What follows from a call's sizes.
struct Layouts {
  std::vector<int64_t> sizes;
  std::vector<int64_t> extents;
  std::vector<nb::tuple> outputs;
  /// The inputs of the last call that was found to have no overlap.
  std::vector<void*> apart;
};

bool has(const std::vector<size_t>& indices, size_t index) { return std::ranges::count(indices, index) != 0; }

/// Strides that lead to no second element do not matter.
bool is_laid_out(nb::handle tensor, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
  const DType kind = nb::cast<bool>(tensor.attr("is_complex")()) ? DType::c64 : DType::f32;
  auto shape = nb::cast<std::vector<int64_t>>(tensor.attr("shape"));
  if (is_complex(kind)) shape.push_back(2);
  if (shape != sizes) return false;
  if (std::ranges::count(sizes, 0) != 0) return true;
  const auto actual = pair_strides(kind, nb::cast<std::vector<int64_t>>(tensor.attr("stride")()));
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] > 1 && actual[dim] != strides[dim]) return false;
  return true;
}

/// The GIL guards its members.
class Runner {
 public:
  /// `dtypes` holds PyTorch's dtype for each of ours.
  Runner(Program program, Signature signature, nb::list dtypes, Device* device, bool capture)
      : signature_(std::move(signature)),
        torch_(std::move(dtypes),
               device != nullptr && program.device == DeviceKind::cuda ? device->properties.index : -1) {
    for (const auto& [input, value] : signature_.fixed_floats)
      require(!torch_.is_cuda() || has(signature_.host_inputs, input), "a fixed float must lie in host memory");
    for (size_t output = 0; output < program.outputs.size(); ++output)
      is_on_host_.push_back(!torch_.is_cuda() || has(signature_.host_outputs, output));
    reads_numbers_ = reads_numbers(program);
    packed_count_ = program.inputs.size() - signature_.inputs.size();
    for (size_t input = 0; input < program.inputs.size(); ++input) {
      if (input >= signature_.inputs.size()) signature_.frozen.push_back(input);
      is_read_.push_back(program.inputs[input].bytes != 0);
      // Freezing has emptied the weights that the program does not read as they are.
      if (!is_read_.back() && std::erase(signature_.frozen, input) > 0) std::erase(signature_.unchecked, input);
    }
    if (!signature_.written.empty()) signature_.extents.resize(program.inputs.size());
    if (program.device != DeviceKind::opencl || device == nullptr || device->properties.shares_memory)
      signature_.frozen.clear();
    frozen_storages_.resize(signature_.frozen.size());

    const PyTorch::DeviceScope scope(torch_);
    LoadOptions options{device,
                        capture,
                        signature_.frozen,
                        signature_.host_inputs,
                        signature_.host_outputs,
                        [this](size_t bytes) {
                          const WithGil locked;
                          return torch_.allocate(bytes);
                        },
                        torch_.stream()};
    const WithoutGil unlocked;
    executable_ = std::make_unique<Executable>(std::move(program), std::move(options));
  }

  /// The outputs, and then a list of the signature's integers if it has any. None if the program does not fit.
  nb::object run(const nb::tuple& arguments, const nb::callable& call_out, int64_t capture) {
    return run_with(arguments, call_out, {}, capture);
  }

  /// Writes each output into a tensor of the caller's, from so many bytes on. The program must make no call-outs.
  void run_into(const nb::tuple& arguments, const nb::tuple& results, const std::vector<int64_t>& offsets) {
    const PyTorch::DeviceScope scope(torch_);
    std::vector<void*> outputs;
    for (size_t i = 0; i < offsets.size(); ++i)
      outputs.push_back(static_cast<std::byte*>(PyTorch::address(results[i])) + offsets[i]);
    const std::optional<Prepared> call = prepare(arguments, std::move(outputs));
    require(call.has_value(), "fusee: the program does not fit these arguments");
    const nb::callable no_call_out;
    const WithoutGil unlocked;
    execute(*call, arguments, no_call_out, {}, capture_by_sizes);
  }

  /// `ready` gives the packed weights by the stamp of the arguments at the positions `sources`.
  void find_packed_in(nb::dict ready, std::vector<size_t> sources) {
    ready_ = std::move(ready);
    packed_sources_ = std::move(sources);
  }

  nb::object run_alone(const nb::tuple& arguments) {
    if (torch_.is_profiling()) return nb::none();
    if (packed_count_ == 0) return run(arguments, {}, capture_by_sizes);
    PyObject* packed = PyDict_GetItem(ready_.ptr(), PyTorch::stamp(arguments, packed_sources_).ptr());
    return packed == nullptr ? nb::none()
                             : run(nb::borrow<nb::tuple>(arguments + nb::borrow(packed)), {}, capture_by_sizes);
  }

  /// For each kernel, the seconds and the key of each of its tasks: see `TaskProfile`.
  std::vector<std::vector<std::pair<double, int64_t>>> time_tasks(const nb::tuple& arguments,
                                                                  const nb::callable& call_out, bool forgets_keys) {
    TaskProfile profile{forgets_keys};
    std::optional<Prepared> call = prepare(arguments);
    require(call.has_value(), "fusee: the program does not fit these arguments");
    call->task_profile = &profile;
    {
      const WithoutGil unlocked;
      execute(*call, arguments, call_out, {}, capture_by_sizes);
    }
    std::vector<std::vector<std::pair<double, int64_t>>> kernels;
    for (const std::vector<TaskTime>& tasks : profile.launches) {
      kernels.emplace_back();
      for (const TaskTime& task : tasks) kernels.back().emplace_back(task.seconds, task.key);
    }
    return kernels;
  }

  /// A BoundCall, which must not outlive this, and the outputs that it writes. None if the program does not fit.
  nb::object bind(const nb::tuple& arguments, const nb::callable& call_out) {
    const PyTorch::DeviceScope scope(torch_);
    std::optional<Prepared> prepared = prepare(arguments);
    if (!prepared || reads_numbers_) return nb::none();
    const auto run = [this, prepared = *prepared, arguments, call_out] {
      execute(prepared, arguments, call_out, {}, capture_by_sizes);
    };
    return nb::make_tuple(BoundCall{run}, prepared->results);
  }

  /// The same, and the seconds that each step took on the CPU.
  nb::tuple run_timed(const nb::tuple& arguments, const nb::callable& call_out) {
    std::vector<double> seconds(step_count(executable_->program()));
    const nb::object results = run_with(arguments, call_out, seconds, capture_by_sizes);
    return nb::make_tuple(results, seconds);
  }

  /// The positions of the arguments that a call writes.
  std::vector<size_t> written() const {
    std::vector<size_t> positions;
    for (size_t input : signature_.written) positions.push_back(signature_.inputs[input]);
    return positions;
  }

  const std::string& padding_obstacle() const { return executable_->program().padding_obstacle; }
  std::vector<Note> notes() const { return notes_of(executable_->program()); }
  /// The id and the phase of each step that calls the host.
  std::vector<std::pair<int, int>> call_out_steps() const {
    std::vector<std::pair<int, int>> steps;
    for (const Program& part : parts_of(executable_->program()))
      for (const Step& step : part.steps)
        if (const auto* call = std::get_if<CallOutStep>(&step); call != nullptr && call->id >= 0)
          steps.emplace_back(call->id, static_cast<int>(call->phase));
    return steps;
  }

  Footprint footprint(const nb::tuple& arguments) const {
    return footprint_of(executable_->program(), read_sizes(arguments));
  }

  /// Whether the program was compiled for these arguments' integers, sizes and strides.
  bool fits(const nb::tuple& arguments) const {
    const std::vector<int64_t> sizes = read_sizes(arguments);
    const auto is_expected = [&](const std::pair<size_t, Sym>& integer) {
      return nb::cast<int64_t>(argument(arguments, integer.first)) == integer.second.evaluate(sizes);
    };
    const auto has_layout = [&](size_t index) {
      const Input& input = executable_->program().inputs[index];
      return is_laid_out(argument(arguments, signature_.inputs[index]), evaluate(input.type.sizes, sizes),
                         evaluate(input.strides, sizes));
    };
    return executable_->accepts(sizes) && std::ranges::all_of(signature_.expected, is_expected) &&
           std::ranges::all_of(signature_.unchecked, has_layout);
  }

 private:
  struct Prepared {
    std::shared_ptr<Layouts> layouts;
    std::vector<void*> inputs;
    std::vector<void*> outputs;
    nb::list results;
    Team team;
    void* stream = nullptr;
    TaskProfile* task_profile = nullptr;
  };

  nb::handle input_in(const nb::tuple& arguments, size_t input) const {
    const size_t named = signature_.inputs.size();
    return argument(arguments,
                    input < named ? signature_.inputs[input] : arguments.size() - packed_count_ + input - named);
  }

  /// Those that are not given.
  void allocate_outputs(const Layouts& layouts, std::vector<void*>& outputs, nb::list results) const {
    for (size_t i = outputs.size(); i < layouts.outputs.size(); ++i) {
      const nb::object tensor = torch_.empty(layouts.outputs[i], is_on_host_[i]);
      outputs.push_back(PyTorch::address(tensor));
      results.append(tensor);
    }
    if (!signature_.integers.empty()) results.append(evaluate(signature_.integers, layouts.sizes));
  }

  std::optional<Prepared> prepare(const nb::tuple& arguments, std::vector<void*> outputs = {}) {
    Prepared call{layouts_for(read_sizes(arguments)), std::vector<void*>(is_read_.size()), std::move(outputs)};
    if (!call.layouts) return std::nullopt;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (!is_read_[i]) continue;
      call.inputs[i] = PyTorch::address(input_in(arguments, i));
      if (call.inputs[i] != nullptr) continue;
      const Input& input = executable_->program().inputs[i];
      require(product(input.type.sizes).evaluate(call.layouts->sizes) == 0,
              "fusee: a tensor {} has no memory. If it is a weight that was released, load the model again.",
              input.type.str());
    }
    if (!has_fixed_floats(call.inputs) || writes_overlap(call.inputs, *call.layouts)) return std::nullopt;
    if (!reads_numbers_) allocate_outputs(*call.layouts, call.outputs, call.results);
    call.team = {launch_on_openmp, torch_.is_cuda() ? 1 : torch_.threads()};
    call.stream = torch_.stream();
    hold_frozen(arguments);
    return call;
  }

  /// Without the GIL.
  void execute(const Prepared& call, const nb::tuple& arguments, const nb::callable& call_out,
               std::span<double> step_seconds, int64_t capture) const {
    const auto run_call_out = [&](const CallOut& step) {
      const WithGil locked;
      call_out(arguments, step.id, torch_.describe(step.operands), torch_.describe(step.results), step.integers,
               static_cast<int>(step.phase));
    };
    std::vector<void*> late_outputs;
    const auto allocate_late = [&](std::span<const int64_t> sizes) {
      const WithGil locked;
      Layouts layouts{{sizes.begin(), sizes.end()}};
      lay_out_outputs(layouts);
      allocate_outputs(layouts, late_outputs, call.results);
      return std::span<void* const>(late_outputs);
    };
    executable_->run({call.layouts->sizes, call.inputs, call.outputs, call.team, std::cref(run_call_out), call.stream,
                      step_seconds, capture, call.task_profile,
                      reads_numbers_ ? decltype(Call::allocate_outputs)(std::cref(allocate_late)) : nullptr});
  }

  nb::object run_with(const nb::tuple& arguments, const nb::callable& call_out, std::span<double> step_seconds,
                      int64_t capture) {
    const PyTorch::DeviceScope scope(torch_);
    const std::optional<Prepared> call = prepare(arguments);
    if (!call) return nb::none();
    {
      const WithoutGil unlocked;
      execute(*call, arguments, call_out, step_seconds, capture);
    }
    return call->results;
  }

  static nb::handle argument(const nb::tuple& arguments, size_t position) {
    if (position >= arguments.size()) throw nb::type_error("fusee: a compiled graph was called with too few arguments");
    return PyTuple_GET_ITEM(arguments.ptr(), position);
  }

  std::vector<int64_t> read_sizes(const nb::tuple& arguments) const {
    std::vector<int64_t> sizes;
    sizes.reserve(signature_.sizes.size());
    for (size_t position : signature_.sizes) sizes.push_back(nb::cast<int64_t>(argument(arguments, position)));
    return sizes;
  }

  /// Null if the program was not compiled for these sizes.
  std::shared_ptr<Layouts> layouts_for(const std::vector<int64_t>& sizes) {
    if (last_layouts_ && last_layouts_->sizes == sizes) return last_layouts_;
    if (!executable_->accepts(sizes)) return nullptr;
    const auto layouts = std::make_shared<Layouts>(sizes, evaluate(signature_.extents, sizes));
    if (!reads_numbers_) lay_out_outputs(*layouts);
    return last_layouts_ = layouts;
  }

  void lay_out_outputs(Layouts& layouts) const {
    for (const BufferView& output : executable_->program().outputs)
      layouts.outputs.push_back(torch_.layout(output.type.dtype, evaluate(output.type.sizes, layouts.sizes),
                                              evaluate(output.strides, layouts.sizes)));
  }

  bool has_fixed_floats(const std::vector<void*>& inputs) const {
    return std::ranges::all_of(signature_.fixed_floats, [&](const std::pair<size_t, double>& fixed) {
      return std::bit_cast<uint64_t>(*static_cast<const double*>(inputs[fixed.first])) ==
             std::bit_cast<uint64_t>(fixed.second);
    });
  }

  bool writes_overlap(const std::vector<void*>& inputs, Layouts& layouts) const {
    if (signature_.written.empty()) return false;
    const auto start = [&](size_t input) { return reinterpret_cast<intptr_t>(inputs[input]); };
    const auto overlap = [&](size_t a, size_t b) {
      return a != b &&
             std::max(start(a), start(b)) < std::min(start(a) + layouts.extents[a], start(b) + layouts.extents[b]);
    };
    // Weights and caches stay where they are, and two inputs that have not moved are still apart.
    for (size_t moved = 0; moved < inputs.size(); ++moved) {
      if (!layouts.apart.empty() && layouts.apart[moved] == inputs[moved]) continue;
      for (size_t written : signature_.written) {
        if (overlap(written, moved)) return true;
        if (written != moved || layouts.apart.empty()) continue;
        for (size_t other = 0; other < inputs.size(); ++other)
          if (overlap(written, other)) return true;
      }
    }
    layouts.apart = inputs;
    return false;
  }

  /// The device knows a frozen input by its address, which another model's weight must not get in the meantime.
  void hold_frozen(const nb::tuple& arguments) {
    for (size_t i = 0; i < frozen_storages_.size(); ++i)
      frozen_storages_[i] = input_in(arguments, signature_.frozen[i]).attr("untyped_storage")();
  }

  Signature signature_;
  PyTorch torch_;
  /// Then the outputs' sizes are known only during a call.
  bool reads_numbers_ = false;
  size_t packed_count_ = 0;
  nb::dict ready_;
  std::vector<size_t> packed_sources_;
  /// For each input, and for each output.
  std::vector<bool> is_read_;
  std::vector<bool> is_on_host_;
  std::vector<nb::object> frozen_storages_;
  std::shared_ptr<Layouts> last_layouts_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace

nb::object run_alone(nb::handle runner, const nb::tuple& arguments) {
  return nb::cast<Runner&>(runner).run_alone(arguments);
}

bool run_on_tensors(const Recipe& recipe, std::span<const std::pair<nb::tuple, nb::tuple>> uses, const nb::list& dtypes,
                    Device* device) {
  // The arguments are the weights, and then a run's sizes.
  Signature signature{std::vector<size_t>(recipe.runs.at(0).sizes.size()),
                      std::vector<size_t>(recipe.program.inputs.size())};
  std::iota(signature.inputs.begin(), signature.inputs.end(), 0);
  std::iota(signature.sizes.begin(), signature.sizes.end(), signature.inputs.size());
  signature.unchecked = signature.inputs;
  Runner runner(recipe.program, std::move(signature), dtypes, device, false);
  for (const auto& [weights, results] : uses)
    for (const Recipe::Run& run : recipe.runs) {
      const auto arguments = nb::borrow<nb::tuple>(weights + nb::tuple(nb::cast(run.sizes)));
      if (!runner.fits(arguments)) return false;
      runner.run_into(arguments, results, run.offsets);
    }
  return true;
}

void bind_runner(nb::module_& module) {
  module.def("stamp", [](nb::handle tensors, const std::vector<size_t>& positions) {
    return PyTorch::stamp(tensors, positions);
  });
  python::bind_running_call_outs(module);
  python::picklable(nb::class_<Signature>(module, "Signature"))
      .def(nb::init<>())
      .def_rw("sizes", &Signature::sizes)
      .def_rw("inputs", &Signature::inputs)
      .def_rw("written", &Signature::written)
      .def_rw("extents", &Signature::extents)
      .def_rw("fixed_floats", &Signature::fixed_floats)
      .def_rw("expected", &Signature::expected)
      .def_rw("unchecked", &Signature::unchecked)
      .def_rw("integers", &Signature::integers)
      .def_rw("frozen", &Signature::frozen)
      .def_rw("host_inputs", &Signature::host_inputs)
      .def_rw("host_outputs", &Signature::host_outputs);
  const nb::class_<BoundCall> bound_call_class(module, "BoundCall");
  module.attr("CAPTURE_BY_SIZES") = int64_t{capture_by_sizes};
  module.attr("NO_CAPTURE") = int64_t{no_capture};
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<Program, Signature, nb::list, Device*, bool>(), nb::arg("program"), nb::arg("signature"),
           nb::arg("dtypes"), nb::arg("device").none() = nb::none(), nb::arg("capture") = false)
      .def("run", &Runner::run, nb::arg("arguments"), nb::arg("call_out"),
           nb::arg("capture") = int64_t{capture_by_sizes})
      .def("find_packed_in", &Runner::find_packed_in)
      .def("run_alone", &Runner::run_alone)
      .def("time_tasks", &Runner::time_tasks)
      .def("bind", &Runner::bind)
      .def("run_timed", &Runner::run_timed)
      .def("written", &Runner::written)
      .def("notes", &Runner::notes)
      .def("padding_obstacle", &Runner::padding_obstacle)
      .def("call_out_steps", &Runner::call_out_steps)
      .def("footprint", &Runner::footprint)
      .def("fits", &Runner::fits);
}

}  // namespace fusee
