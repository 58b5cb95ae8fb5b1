// `build`, `tune` and `cache`. It is a header since each file that uses the parser of arguments takes long to compile.
#pragma once

#include "cli/commands.h"
#include "cli/main/options.h"
#include "core/error.h"

#ifdef FUSEE_WITHOUT_COMPILER

namespace fusee {

struct CompilerCommands {
  explicit CompilerCommands(CLI::App& app) {
    for (const char* name : {"build", "tune", "cache"})
      app.add_subcommand(name, "Needs the package fusee")->prefix_command()->fallthrough(false);
  }

  static void start(int /*count*/, char** /*words*/) {}
  static cli::Report run(bool /*wants_json*/) {
    fail<Unsupported>(
        "fusee: fusee-runtime only runs files. This command needs the compiler and PyTorch: pip install 'fusee[build]' "
        "in another environment.");
  }
};

}  // namespace fusee

#else

#include "api/status.h"
#include "cli/compiling/commands.h"
#include "cli/compiling/site_packages.h"
#include "cli/python_commands.h"
#include "model/session.h"
#include "runtime/cpu/processor.h"
#include "runtime/shared_library.h"
#include "tune/serve.h"

namespace fusee {

class CompilerCommands {
 public:
  explicit CompilerCommands(CLI::App& app) : app_(app) {
    CLI::App& build =
        add_command(app, "build", "Compile a .pt2 archive, or a model from Hugging Face, into a .fusee file");
    add_build_options(build, build_);
    add_passed_on<std::string>(build, in_python_, "--task", "task",
                               "For a model from Hugging Face. By default, it is worked out")
        ->check(CLI::IsMember({"generate", "embed", "rerank"}));
    build.add_flag_callback(
        "--trust-remote-code", [this] { in_python_["trusts_code"] = true; },
        "Run the code that comes with such a model");
    CLI::App& tune = add_command(app, "tune", "Build, with the schedules that measure fastest on this machine");
    add_build_options(tune, build_);
    add_tune_options(tune, tuning_);
    add_command(app, "cache", "Show or clear the cache of torch.compile and fusee.compile")
        .add_option("action", action_, "By default, show")
        ->check(CLI::IsMember({"show", "clear"}));
  }

  /// Does not return in a worker of the tuner.
  static void start(int count, char** words) {
    set_site_packages(cli::site_packages());
    if (count == 2 && std::string_view(words[1]) == worker_word) tune::serve();
  }

  cli::Report run(bool wants_json) {
    if (app_.got_subcommand("cache")) return cli::cache(action_ == "clear");
    if (app_.got_subcommand("tune")) build_.options.tuning = tuning_;
    if (names_archive(build_.archive)) {
      require<Misuse>(in_python_.empty(), "--task and --trust-remote-code are not for a .pt2 archive.");
      return cli::build(build_);
    }
    const BuildOptions& options = build_.options;
    require<Misuse>(!options.tuning && build_.calibration.empty() && options.schemas.empty() && !options.skip_padding,
                    "tune, --calibration, --schema and --skip-padding are for a .pt2 archive, and {} is none.",
                    build_.archive);
    in_python_.update({{"name", build_.archive},
                       {"output", build_.output},
                       {"targets", options.targets},
                       {"quantize", options.weight_format},
                       {"keep_exact", options.keep_exact},
                       {"is_quiet", build_.is_quiet},
                       {"as_json", wants_json}});
    cli::run_in_python("build", in_python_);
  }

 private:
  static constexpr const char* worker_word = "--tuning-worker";

  /// A name on the hub has at most one slash, and a mistyped path should not be looked up there.
  static bool names_archive(const std::filesystem::path& path) {
    std::error_code ignored;
    if (std::filesystem::is_directory(path, ignored))
      return !std::filesystem::exists(path / "config.json", ignored) &&
             !std::filesystem::exists(path / "modules.json", ignored);
    return std::filesystem::exists(path, ignored) || path.extension() == ".pt2" || path.empty() ||
           path.native().starts_with('.') || path.is_absolute() || std::ranges::count(path.native(), '/') > 1;
  }

  static void add_build_options(CLI::App& command, cli::BuildArguments& build) {
    command
        .add_option("model", build.archive,
                    "What torch.export.save wrote, or a model's folder or its name on the Hugging Face hub")
        ->required();
    command.add_option("-o,--output", build.output, "By default, the model's name with .fusee");
    command
        .add_option(
            "--target", build.options.targets,
            "x86, arm64, native, cuda, opencl, or one of avx2, avxvnni, avx512, avx512vnni, avx512bf16, amx, neon, "
            "neondot, neoni8mm, sm_90 and so on. Several may be given. By default, any processor of this machine's "
            "family")
        ->delimiter(',')
        ->allow_extra_args(false);
    command.add_option("--quantize", build.options.weight_format,
                       "bf16, int8, int4 or fp8, for linear layers' weights");
    command
        .add_option("--keep-exact", build.options.keep_exact,
                    "Weights that --quantize leaves alone, as in '*.router.weight'")
        ->allow_extra_args(false);
    command.add_option("--calibration", build.calibration,
                       "For int8 and int4: files with the inputs of one typical call each");
    command.add_flag("--skip-padding", build.options.skip_padding,
                     "Give zeros at masked positions, and do not compute them");
    command.add_flag("--freeze", build.options.freeze, "Pack linear layers' weights, which is faster for a few tokens");
    command
        .add_option("--schema", build.options.schemas,
                    "A custom operator's, as in 'my::f(Tensor x, int k=2) -> Tensor'")
        ->allow_extra_args(false);
    command.add_flag("-q,--quiet", build.is_quiet, "Show no progress");
  }

  static void add_tune_options(CLI::App& command, tune::Settings& tuning) {
    command.footer("Each result is stored as it is found, so Ctrl-C loses none, and later builds use them.");
    command.add_option("--seconds", tuning.seconds, "The time to spend")->check(a_day_at_most())->capture_default_str();
    command.add_option("--threads", tuning.worker.threads, "As many as the model will run on")
        ->check(CLI::Range(1, most_threads))
        ->capture_default_str();
  }

  const CLI::App& app_;
  cli::BuildArguments build_;
  tune::Settings tuning_{.worker = {.command = {"/proc/self/exe", worker_word}, .threads = usable_cores()}};
  std::string action_ = "show";
  nlohmann::json in_python_ = nlohmann::json::object();
};

}  // namespace fusee

#endif
