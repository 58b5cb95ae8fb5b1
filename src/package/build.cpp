#include "package/build.h"

#include <algorithm>

#include "compile/compile.h"
#include "compile/cpu/dispatch_key.h"
#include "core/join.h"
#include "format/encoding.h"
#include "graph/specialize.h"
#include "model/choose_target.h"
#include "package/run_examples.h"
#include "package/target_names.h"
#include "package/variants.h"
#include "package/weights.h"
#include "passes/freeze/format_names.h"
#include "passes/freeze/name_patterns.h"
#include "runtime/device.h"
#include "runtime/module.h"

namespace fusee {
namespace {

Products products_in(const Graph& graph, const std::string& format) {
  const auto is_bf16 = [](const Node* input) { return input->type.dtype == DType::bf16; };
  return {format.starts_with("int"), format == "bf16" || std::ranges::any_of(graph.inputs(), is_bf16)};
}

/// What OpenCL 1.2 asks of any GPU, and the threads that nearly all of them allow.
gpu::DeviceTarget any_opencl_device(bool has_f64) {
  return gpu::target_of({.kind = DeviceKind::opencl,
                         .processors = 32,
                         .threads = 256,
                         .shared_bytes = 32 << 10,
                         .has_f64 = has_f64,
                         .has_64_bit_atomics = has_f64});
}

bool is_gpu(const std::string& target) { return cuda_architecture(target) || target == "opencl"; }

class Builder {
 public:
  Builder(const pt2::Archive& archive, const MappedFile& file, const std::filesystem::path& output,
          const BuildOptions& options)
      : archive_(archive),
        options_(options),
        writer_(output),
        weights_(archive, file, writer_),
        freezing_{.format = options.weight_format} {}

  BuildReport run(pt2::CustomOperators custom) {
    options_.progress("recording");
    variants_ = options_.generation ? record_steps(archive_, custom) : record_variants(archive_, custom);
    description_ = {.interface = variants_.interface,
                    .custom_operators = custom.names,
                    .weight_format = options_.weight_format,
                    .generation = options_.generation};
    find_states();
    BuildReport report{
        .targets = expand_targets(options_.targets, products_in(variants_.recordings[0].graph, options_.weight_format)),
        .notes = variants_.notes};
    require<BadInput>(!options_.generation || std::ranges::none_of(report.targets, is_gpu),
                      "fusee: a file for generation is for CPUs. Leave out the other targets.");
    find_exact_weights();
    if (options_.calibrated) apply(*options_.calibrated);
    if (!options_.calibration.empty()) calibrate(report.targets);
    report.calibrated_error = description_.calibrated_error;
    if (options_.tuning) aim_tuning(report.targets);
    description_.targets.resize(report.targets.size());
    // The tuned target goes first, since others of its vector width share its results.
    for (const bool is_tuned : {true, false})
      for (size_t i = 0; i < report.targets.size(); ++i)
        if (is_tuned == (report.targets[i] == tuned_target_)) description_.targets[i] = code_for(report.targets[i]);
    options_.progress("writing");
    for (const auto& [name, bytes] : options_.attachments)
      description_.attachments.push_back({name, writer_.add(bytes)});
    report.bytes = writer_.finish(description_);
    return report;
  }

 private:
  size_t first_stored() const { return variants_.interface.inputs.size(); }

  void find_states() {
    for (size_t stored = 0; stored < archive_.program().stored.size(); ++stored) {
      const size_t input = first_stored() + stored;
      if (std::ranges::none_of(variants_.recordings, [&](const pt2::Recorded& it) { return it.is_written[input]; })) {
        freezing_.inputs.push_back(input);
        continue;
      }
      state_numbers_[input] = description_.states.size();
      description_.states.push_back(weights_.state(stored));
    }
  }

  const pt2::StoredTensor& stored_at(size_t input) const {
    return archive_.program().stored.at(input - first_stored());
  }

  void find_exact_weights() {
    for (const size_t input : freezing_.inputs)
      if (stored_at(input).parameter_names.empty()) freezing_.non_parameters.push_back(input);
    for (const std::string& pattern : options_.keep_exact) {
      const size_t before = freezing_.kept_exact.size();
      std::string example;
      for (size_t stored = 0; stored < archive_.program().stored.size(); ++stored)
        for (const std::string& name : archive_.program().stored[stored].parameter_names) {
          if (example.empty()) example = name;
          if (matches_name(pattern, name)) freezing_.kept_exact.push_back(first_stored() + stored);
        }
      require<BadInput>(freezing_.kept_exact.size() > before, "fusee: {}.", describe_unmatched(pattern, example));
    }
  }

  void calibrate(const std::vector<std::string>& targets) {
    require<BadInput>(!std::ranges::all_of(targets, is_gpu),
                      "fusee: calibration is for CPUs, and no target is one. Leave it out.");
    require<BadInput>(description_.custom_operators.empty(),
                      "fusee: calibration runs the model, and cannot run its custom operators ({}). Leave it out.",
                      join(description_.custom_operators));
    options_.progress("calibrating");
    std::vector<Weights::Elements> stored;
    for (size_t i = 0; i < archive_.program().stored.size(); ++i) stored.push_back(weights_.elements_of(i));
    apply(run_examples(options_.calibration, variants_, stored,
                       {.passes = {.enabled = options_.passes, .freezing = freezing_}}, weight_names()));
  }

  /// A tied weight has several.
  InputNames weight_names() const {
    InputNames names;
    for (const size_t input : freezing_.inputs) {
      names[input] = {stored_at(input).name};
      std::ranges::remove_copy(stored_at(input).parameter_names, std::back_inserter(names[input]),
                               stored_at(input).name);
    }
    return names;
  }

  void apply(const Calibration& calibration) {
    freezing_.calibrated = by_input(calibration, weight_names());
    description_.calibrated_error = calibration.error;
  }

  void aim_tuning(const std::vector<std::string>& targets) {
    std::vector<TargetCode> codes;
    for (const std::string& target : targets) codes.push_back({target});
    const ChosenTarget chosen = choose_target(codes, "");
    tuned_target_ = chosen.code->name;
    tuning_ = *options_.tuning;
    tuning_.worker.kind = chosen.device != nullptr ? chosen.device->properties.kind : DeviceKind::cpu;
    tuning_.progress = options_.progress;
  }

  TargetCode code_for(const std::string& target) {
    CompileOptions options{.passes = {.enabled = options_.passes,
                                      .is_deterministic = options_.is_deterministic,
                                      .skips_padding = options_.skip_padding},
                           .allows_tf32 = options_.allows_tf32};
    if (options_.freeze || !options_.weight_format.empty()) options.passes.freezing = freezing_;
    options.passes.freezing.calibrated.clear();
    if (const std::optional<int> architecture = cuda_architecture(target)) {
      require<Unsupported>(description_.custom_operators.empty(),
                           "its custom operators ({}) run on the host's memory, so it cannot be built for CUDA",
                           join(description_.custom_operators));
      options.gpu = gpu::cuda_target(*architecture);
    } else if (target == "opencl") {
      try {
        options.gpu = any_opencl_device(false);
        return {target, compile_variants(target, options)};
      } catch (const Unsupported&) {
        options.gpu = any_opencl_device(true);
        return {target, compile_variants(target, options), true};
      }
    } else {
      options.instruction_set = target;
      options.passes.freezing.calibrated = freezing_.calibrated;
    }
    return {target, compile_variants(target, options)};
  }

  std::vector<Variant> compile_variants(const std::string& target, CompileOptions options) {
    // The first variant has the example's sizes.
    options.schedules = target == tuned_target_ ? tune::tune(variants_.recordings[0].graph, options, tuning_)
                                                : tune::stored_schedules(options);
    std::vector<Variant> variants;
    for (const pt2::Recorded& recording : variants_.recordings) {
      const size_t count = variants_.recordings.size();
      options_.progress(fmt::format("compiling for {}{}", target,
                                    count > 1 ? fmt::format(", {} of {}", variants.size() + 1, count) : ""));
      Program program = compile(specialize(recording.graph, {}), options);
      std::vector<Source> sources = sources_of(program);
      program.packings.clear();
      for (WeightNote& note : program.weight_notes) note.name = stored_at(note.input).name;
      variants.push_back({writer_.add(encode(program)), std::move(sources)});
    }
    return variants;
  }

  /// Empties the stored tensors that the program does not read.
  std::vector<Source> sources_of(Program& program) {
    std::vector<bool> is_read(program.inputs.size());
    const auto note = [&](const std::vector<BufferId>& buffers) {
      for (const BufferId buffer : buffers)
        if (buffer.space == BufferId::Space::input && program.inputs[buffer.index].bytes != 0)
          is_read[buffer.index] = true;
    };
    for (const Step& step : program.steps) note(buffers_of(step));
    if (program.module)
      for (const ModuleStep& step : program.module->steps)
        if (const auto* call = std::get_if<CallStep>(&step)) note(call->inputs);
    std::vector<Source> sources;
    for (uint32_t input = 0; input < first_stored() + archive_.program().stored.size(); ++input) {
      if (input < first_stored()) {
        sources.push_back({Source::Kind::input, input});
      } else if (state_numbers_.contains(input)) {
        sources.push_back({Source::Kind::state, state_numbers_.at(input)});
      } else if (is_read[input]) {
        sources.push_back({Source::Kind::blob, weights_.plain(input - first_stored())});
      } else {
        program.inputs[input] = {{program.inputs[input].type.dtype, {0}}, {1}};
        sources.emplace_back();
      }
    }
    for (uint32_t blob : weights_.packed(program.packings, first_stored()))
      sources.push_back({Source::Kind::blob, blob});
    return sources;
  }

  const pt2::Archive& archive_;
  const BuildOptions& options_;
  ModelWriter writer_;
  Weights weights_;
  Variants variants_;
  Description description_;
  std::string tuned_target_;
  tune::Settings tuning_;
  // These two have positions among a recording's inputs.
  Freezing freezing_;
  std::map<size_t, uint32_t> state_numbers_;
};

pt2::CustomOperators custom_operators_for(const std::vector<std::string>& schemas) {
  pt2::CustomOperators custom;
  for (const std::string& text : schemas) try {
      custom.schemas.push_back(parse_schema(text));
    } catch (const Error& error) {
      fail<BadInput>("fusee: cannot read the schema '{}': {}.", text, error.what());
    }
  return custom;
}

}  // namespace

BuildReport build_model(const std::filesystem::path& archive_path, const std::filesystem::path& output,
                        const BuildOptions& options) {
  require<BadInput>(options.weight_format.empty() || std::ranges::count(weight_format_names, options.weight_format) > 0,
                    "fusee: cannot quantize to '{}'. The formats are {}.", options.weight_format,
                    join(weight_format_names));
  require<BadInput>(options.calibration.empty() || options.weight_format.starts_with("int"),
                    "fusee: calibration serves only the formats int8 and int4. Quantize to one, or leave it out.");
  expand_targets(options.targets, {});
  pt2::CustomOperators custom = custom_operators_for(options.schemas);
  std::error_code ignored;
  require<BadInput>(!std::filesystem::equivalent(archive_path, output, ignored),
                    "fusee: the output {} is the archive itself. Give it another name.", output.string());
  register_cpu_key();

  options.progress("reading");
  const MappedFile file(archive_path);
  const pt2::Archive archive(file.bytes(), options.archive_name.empty() ? archive_path.string() : options.archive_name);
  BuildReport report;
  archive.blaming([&] { report = Builder(archive, file, output, options).run(std::move(custom)); });
  return report;
}

}  // namespace fusee
