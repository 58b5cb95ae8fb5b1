#include "model/model.h"

#include <algorithm>

#include "core/error.h"
#include "core/join.h"
#include "core/log.h"
#include "model/arguments.h"
#include "model/conversion.h"
#include "runtime/module.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

/// From the lowest address to past the highest, also with negative strides.
std::pair<const std::byte*, const std::byte*> extent_of(const TensorView& view) {
  if (std::ranges::count(view.sizes, 0) != 0) return {};
  int64_t below = 0;
  int64_t above = 1;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    (view.strides[dim] < 0 ? below : above) += (view.sizes[dim] - 1) * view.strides[dim];
  return {view.data + below * byte_size(view.dtype), view.data + above * byte_size(view.dtype)};
}

void check_written(const std::vector<Port>& ports, const std::vector<TensorView>& inputs) {
  for (size_t written = 0; written < ports.size(); ++written) {
    if (!ports[written].is_written) continue;
    const TensorView& view = inputs[written];
    for (size_t dim = 0; dim < view.sizes.size(); ++dim)
      require<BadInput>(view.sizes[dim] <= 1 || view.strides[dim] != 0 || view.bytes() == 0,
                        "fusee: the model writes input '{}', whose elements share addresses. Pass a copy.",
                        ports[written].name);
    const auto [start, end] = extent_of(view);
    for (size_t other = 0; other < ports.size(); ++other) {
      const auto [other_start, other_end] = extent_of(inputs[other]);
      require<BadInput>(other == written || std::max(start, other_start) >= std::min(end, other_end),
                        "fusee: the model writes input '{}', which overlaps input '{}'. Pass a copy.",
                        ports[written].name, ports[other].name);
    }
  }
}

}  // namespace

Model::Model(const std::filesystem::path& path, const ModelOptions& options) {
  Stopwatch watch;
  const ModelFile file(path);
  description_ = file.description();
  attachments_ = file.attachments();
  choose_target(description_.targets, options.target, [&](const ChosenTarget& target) {
    variants_.clear();
    target_ = target;
    allocate_ = is_cuda(target.device) ? cuda_allocator(*target.device) : nullptr;
    for (const Variant& variant : target.code->variants) variants_.push_back(load(variant, file.program(variant)));
  });
  kernels_ = options.kernels.find_all(description_.custom_operators);
  const double for_code = watch.lap();

  const Placement placement = options.share ? Placement::mapped : Placement::copied;
  initial_state_ = file.initial_state(placement);
  weights_ = file.weights(*target_.code, placement);
  for (Loaded& loaded : variants_)
    for (const Source& source : loaded.variant.sources)
      loaded.addresses.push_back(source.kind == Source::Kind::blob ? address_of_blob(source.index) : nullptr);
  if (is_cuda(target_.device)) weights_ = {};
  log_line(fmt::format("{} for {}: code loaded in {:.1f} ms, weights in {:.1f} ms", file.name(), target(),
                       for_code * 1e3, watch.lap() * 1e3));
}

void* Model::address_of_blob(uint32_t number) {
  const std::string_view blob = weights_.bytes.at(number);
  if (!is_cuda(target_.device)) return const_cast<char*>(blob.data());
  const auto [entry, is_new] = uploaded_.try_emplace(number, target_.device, blob.size());
  if (is_new) entry->second.write(blob.data());
  return entry->second.address();
}

Model::Loaded Model::load(const Variant& variant, Program program) const {
  const bool on_cuda = is_cuda(target_.device);
  LoadOptions options{.device = target_.device, .capture = on_cuda, .allocate = allocate_};
  for (size_t i = 0; i < variant.sources.size(); ++i) {
    const Source& source = variant.sources[i];
    if (source.kind == Source::Kind::input && on_cuda) options.host_inputs.push_back(i);
    if (source.kind == Source::Kind::blob) options.frozen.push_back(i);
  }
  for (size_t i = 0; on_cuda && i < program.outputs.size(); ++i) options.host_outputs.push_back(i);
  return {variant, std::make_unique<Executable>(std::move(program), std::move(options))};
}

State Model::new_state() const {
  State state;
  for (const StateTensor& tensor : description().states) {
    state.emplace_back(target_.device, product(tensor.type.sizes).constant() * byte_size(tensor.type.dtype));
    if (tensor.blob) state.back().write(initial_state_.bytes.at(*tensor.blob).data());
  }
  return state;
}

PlannedCall Model::plan(std::span<const std::optional<TensorView>> inputs) const {
  PlannedCall call;
  std::vector<std::optional<TensorView>> changed;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] || inputs[i]->dtype == interface().inputs[i].type.dtype) continue;
    if (changed.empty()) changed.assign(inputs.begin(), inputs.end());
    call.converted.push_back(convert_integers(interface().inputs[i], *changed[i]));
  }
  if (!changed.empty()) inputs = changed;
  call.sizes = sizes_for(interface(), inputs);
  for (const std::optional<TensorView>& input : inputs) call.inputs.push_back(*input);
  check_written(interface().inputs, call.inputs);
  const auto fitting =
      std::ranges::find_if(variants_, [&](const Loaded& loaded) { return loaded.executable->accepts(call.sizes); });
  if (fitting == variants_.end()) {
    const auto spell = [&, id = 0](int64_t size) mutable {
      return fmt::format("{} = {}", describe_size(Sym::size(id++, 0, 0), interface()), size);
    };
    fail<BadInput>("fusee: the model has no program for {}. Export it again with an example of these sizes.",
                   join(call.sizes, spell));
  }
  call.variant = fitting - variants_.begin();
  return call;
}

void Model::run(const PlannedCall& call, State& state, Team team, AllocateOutputs allocate,
                std::span<double> step_seconds) const {
  std::exception_ptr refusal;
  for (const Loaded& loaded : std::span(variants_).subspan(call.variant)) try {
      if (refusal && !loaded.executable->accepts(call.sizes)) continue;
      return run_variant(loaded, call, state, team, allocate, refusal ? std::span<double>() : step_seconds);
    } catch (const CheckFailed&) {
      if (!refusal) refusal = std::current_exception();
    }
  std::rethrow_exception(refusal);
}

void Model::run_variant(const Loaded& loaded, const PlannedCall& call, State& state, Team team,
                        AllocateOutputs allocate, std::span<double> step_seconds) const {
  const Program& program = loaded.executable->program();
  std::vector<std::vector<std::byte>> borrowed;
  std::vector<std::pair<size_t, TensorView>> copies;
  std::vector<void*> inputs = loaded.addresses;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto [kind, index] = loaded.variant.sources[i];
    if (kind == Source::Kind::state) inputs[i] = state.at(index).address();
    if (kind != Source::Kind::input) continue;
    const TensorView& given = call.inputs[index];
    inputs[i] = given.data;
    if (is_row_major(given) && reinterpret_cast<uintptr_t>(given.data) % byte_size(given.dtype) == 0) continue;
    inputs[i] = borrowed.emplace_back(*checked_bytes(given.dtype, given.sizes)).data();
    copy_elements(given, copies.emplace_back(index, row_major_view(inputs[i], given.dtype, given.sizes)).second);
  }
  std::vector<void*> outputs;
  const auto allocate_outputs = [&](std::span<const int64_t> sizes) {
    std::vector<TensorView> views;
    for (size_t i = 0; i < program.outputs.size(); ++i) {
      const bool has_pairs = i < interface().outputs.size() && is_complex(interface().outputs[i].type.dtype);
      const DType dtype = has_pairs ? interface().outputs[i].type.dtype : program.outputs[i].type.dtype;
      std::vector<int64_t> own = evaluate(program.outputs[i].type.sizes, sizes);
      if (has_pairs) own.pop_back();
      if (!checked_bytes(dtype, own))
        fail<BadInput>("fusee: an output would be {}, which cannot be.", Type{dtype, {own.begin(), own.end()}}.str());
      views.push_back(row_major_view(nullptr, dtype, std::move(own)));
    }
    outputs.resize(views.size());
    for (; views.size() > interface().outputs.size(); views.pop_back())
      outputs[views.size() - 1] = borrowed.emplace_back(views.back().bytes()).data();
    allocate(views);
    std::ranges::transform(views, outputs.begin(), &TensorView::data);
    return std::span<void* const>(outputs);
  };
  if (!program.module) allocate_outputs(call.sizes);
  const auto call_out = [this](const CallOut& step) {
    run_custom_kernel(kernels_[step.id], description().custom_operators[step.id], step);
  };
  loaded.executable->run({call.sizes, inputs, outputs, team, call_out, nullptr, step_seconds, capture_by_sizes, nullptr,
                          std::cref(allocate_outputs)});
  if (target_.device != nullptr) target_.device->synchronize();
  for (const auto& [index, copy] : copies)
    if (interface().inputs[index].is_written) copy_elements(copy, call.inputs[index]);
}

}  // namespace fusee
