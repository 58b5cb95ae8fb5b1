#include "tune/rig.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "measure/tensor_contents.h"
#include "runtime/places.h"

namespace fusee::tune {
namespace {

constexpr size_t alignment = 256;
constexpr int64_t most_copies = 512;
/// Waking the threads would be a noticeable part of a call that is shorter.
constexpr double short_call_seconds = 1e-3;

size_t room_for(size_t bytes) { return padded(static_cast<int64_t>(bytes), alignment); }

std::vector<std::byte> contents_of(const Memory& memory) {
  std::vector<std::byte> bytes(memory.size());
  memory.read(bytes.data());
  return bytes;
}

void overwrite(Memory memory, std::vector<std::byte> bytes) {
  bytes.resize(memory.size());
  memory.write(bytes.data());
}

}  // namespace

const Rig::Tensor& Rig::tensor(const std::string& name, size_t bytes, size_t copies,
                               FunctionRef<std::vector<std::byte>()> contents) {
  const std::string key = fmt::format("{} of {}", name, bytes);
  if (const auto found = tensors_.find(key); found != tensors_.end()) return found->second;
  Memory memory(device_, copies * room_for(bytes));
  const std::vector<std::byte> one = contents();
  for (size_t copy = 0; copy < copies; ++copy) memory.write(std::span(one).first(bytes), copy * room_for(bytes));
  return tensors_.emplace(key, Tensor{memory, bytes, copies}).first->second;
}

const Rig::Tensor& Rig::made_up_input(const Request& request, const Input& input, size_t position, size_t copies) {
  const auto bytes = static_cast<size_t>(input.bytes.evaluate(request.sizes));
  return tensor(fmt::format("{} of input {}", copies, position), bytes, copies,
                [&] { return made_up_elements(input.type.dtype, bytes, position, request.has_indices); });
}

Rig::Candidate Rig::prepare(Program program, std::vector<int64_t> sizes, std::vector<const Tensor*> inputs) {
  Candidate candidate{.sizes = std::move(sizes), .inputs = std::move(inputs)};
  const std::vector<size_t> bytes = argument_bytes(program, candidate.sizes);
  for (size_t place = program.inputs.size(); place < bytes.size(); ++place)
    candidate.outputs.push_back(&tensor(fmt::format("output {}", candidate.outputs.size()), bytes[place], 1,
                                        [&] { return std::vector<std::byte>(bytes[place]); }));
  candidate.executable = std::make_unique<Executable>(
      std::move(program),
      LoadOptions{.device = device_, .allocate = is_cuda(device_) ? cuda_allocator(*device_) : nullptr});
  return candidate;
}

void Rig::add_packed(Request& request, std::vector<const Tensor*>& inputs, size_t copies) {
  for (size_t number = 0; number < request.recipes.size(); ++number) {
    const Packing& packing = request.program.packings.at(number);
    Program& recipe = request.recipes[number];
    std::vector<const Tensor*> sources;
    for (const size_t position : packing.sources)
      sources.push_back(&made_up_input(request, recipe.inputs.at(sources.size()), position, 1));
    const Candidate packer = prepare(std::move(recipe), {}, sources);
    run(packer);
    for (const Tensor* packed : packer.outputs)
      inputs.push_back(&tensor(fmt::format("{} {}", inputs.size(), packing.recipe), packed->bytes, copies,
                               [&] { return contents_of(packed->memory); }));
  }
}

double Rig::run(const Candidate& candidate) {
  const auto addresses_of = [&](const std::vector<const Tensor*>& tensors) {
    std::vector<void*> addresses;
    for (const Tensor* each : tensors)
      addresses.push_back(static_cast<std::byte*>(each->memory.address()) +
                          turn_ % each->copies * room_for(each->bytes));
    return addresses;
  };
  ++turn_;
  const std::vector<void*> inputs = addresses_of(candidate.inputs);
  const std::vector<void*> outputs = addresses_of(candidate.outputs);
  std::vector<double> seconds(candidate.executable->program().steps.size());
  candidate.executable->run(
      {candidate.sizes, inputs, outputs, {.threads = threads_, .always_wakes = true}, {}, nullptr, seconds});
  if (device_ != nullptr) device_->synchronize();
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

std::vector<std::vector<double>> Rig::results_of(const Candidate& candidate, bool has_indices) {
  const Program& program = candidate.executable->program();
  // An earlier candidate's right answer must not be left there.
  for (const Tensor* output : candidate.outputs) overwrite(output->memory, std::vector(output->bytes, std::byte{0xff}));
  for (size_t i = 0; i < program.inputs.size(); ++i)
    if (const Tensor& input = *candidate.inputs[i]; program.inputs[i].is_written)
      overwrite(input.memory, made_up_elements(program.inputs[i].type.dtype, input.bytes, i, has_indices));
  run(candidate);

  std::vector<std::vector<double>> results;
  const auto add = [&](const Tensor& written, const Type& type, const Shape& strides) {
    std::vector<std::byte> bytes = contents_of(written.memory);
    results.push_back(values_of(
        {bytes.data(), type.dtype, evaluate(type.sizes, candidate.sizes), evaluate(strides, candidate.sizes)}));
    if (results.size() <= expected_.size())
      require(agree(type.dtype, results.back(), expected_[results.size() - 1]), "its result is wrong");
  };
  for (size_t i = 0; i < program.outputs.size(); ++i)
    add(*candidate.outputs[i], program.outputs[i].type, program.outputs[i].strides);
  for (size_t i = 0; i < program.inputs.size(); ++i)
    if (program.inputs[i].is_written) add(*candidate.inputs[i], program.inputs[i].type, program.inputs[i].strides);
  return results;
}

void Rig::load(size_t number, Request request) {
  int64_t weight_bytes = 1;
  for (const size_t weight : request.weights)
    weight_bytes += request.program.inputs.at(weight).bytes.evaluate(request.sizes);
  const auto copies = static_cast<size_t>(std::clamp<int64_t>(request.cold_bytes / weight_bytes + 1, 1, most_copies));

  size_t plain = request.program.inputs.size();
  for (const Program& recipe : request.recipes) plain -= recipe.outputs.size();
  std::vector<const Tensor*> inputs;
  for (size_t i = 0; i < plain; ++i)
    inputs.push_back(
        &made_up_input(request, request.program.inputs[i], i, std::ranges::count(request.weights, i) > 0 ? copies : 1));
  add_packed(request, inputs, copies);

  Candidate candidate = prepare(std::move(request.program), request.sizes, inputs);
  std::vector<std::vector<double>> results = results_of(candidate, request.has_indices);
  if (candidates_.empty()) expected_ = std::move(results);
  candidates_[number] = std::move(candidate);
}

double Rig::time(size_t number, int64_t calls) {
  Candidate& candidate = candidates_.at(number);
  if (candidate.last_seconds < short_call_seconds) run(candidate);
  double seconds = 0;
  for (int64_t call = 0; call < calls; ++call) seconds += candidate.last_seconds = run(candidate);
  return seconds;
}

}  // namespace fusee::tune
