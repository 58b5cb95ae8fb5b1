#include <CLI/CLI.hpp>
#include <csignal>

#include "api/status.h"
#include "cli/compiling/commands.h"
#include "cli/compiling/site_packages.h"
#include "core/version.h"
#include "format/files.h"
#include "model/session.h"
#include "runtime/cpu/processor.h"
#include "runtime/shared_library.h"
#include "tune/serve.h"

using namespace fusee;

namespace {

constexpr const char* exit_codes =
    "Exit codes: 0 success, 1 failure, 2 a wrong command line, 3 a missing, damaged or wrong file,\n"
    "4 a model that this machine or this Fusee cannot serve, 5 a wrong input or setting.";

constexpr const char* worker_word = "--tuning-worker";
constexpr const char* share_help = "Map the weights, so that processes share them. The file must then not be written";
const CLI::Range a_day_at_most(0.001, 86400.0);

void end_by_signal(int number) {
  NewFile::abandon();
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void add_build_options(CLI::App& command, cli::BuildArguments& build) {
  command.add_option("archive", build.archive, "What torch.export.save wrote")->required();
  command.add_option("-o,--output", build.output, "By default, the archive's name with .fusee");
  command
      .add_option(
          "--target", build.options.targets,
          "x86, arm64, native, cuda, opencl, or one of avx2, avxvnni, avx512, avx512vnni, avx512bf16, amx, neon, "
          "neondot, neoni8mm, sm_90 and so on. Several may be given. By default, any processor of this machine's "
          "family")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--quantize", build.options.weight_format, "bf16, int8, int4 or fp8, for linear layers' weights");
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
      .add_option("--schema", build.options.schemas, "A custom operator's, as in 'my::f(Tensor x, int k=2) -> Tensor'")
      ->allow_extra_args(false);
  command.add_flag("-q,--quiet", build.is_quiet, "Show no progress");
}

void add_run_options(CLI::App& command, cli::RunArguments& run) {
  command.add_option("model", run.model, "A .fusee file")->required();
  command
      .add_option("-i,--input", run.inputs,
                  "A .safetensors or .npz file whose tensors have the names of forward's arguments, or NAME=FILE for a "
                  "file of one tensor. Several may be given")
      ->allow_extra_args(false);
  command.add_option("-o,--output", run.output, "A .safetensors, .npz or .npy file");
  command.add_option("--state", run.state, "A file that keeps the buffers that the model writes from run to run");
  command.add_option("--threads", run.threads, "By default, the cores that this process may use")
      ->check(CLI::Range(1, most_threads));
  command.add_option("--target", run.target, "One of the file's. By default, the best that fits");
  command.add_option("--plugin", run.plugins, "A shared library with custom kernels")->allow_extra_args(false);
  command.add_flag("--share", run.share, share_help);
}

void add_bench_options(CLI::App& command, cli::BenchArguments& bench) {
  command.add_option("models", bench.models, "One .fusee file, or several to compare")->required();
  CLI::Option* inputs =
      command.add_option("-i,--input", bench.inputs, "As for run. Inputs that no file gives are made up");
  inputs->allow_extra_args(false);
  command
      .add_option("--size", bench.sizes,
                  "As in 1x16,8x128: values for the sizes that inspect lists. By default, the example's")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->excludes(inputs);
  command.add_option("--target", bench.targets, "Some of the file's, to compare. By default, the best that fits")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--seconds", bench.seconds, "For each size")->check(a_day_at_most)->capture_default_str();
  command.add_option("--trace", bench.trace, "A JSON file for the time of each kernel, which Perfetto opens");
  command.add_option("--threads", bench.threads, "By default, the cores that this process may use")
      ->check(CLI::Range(1, most_threads));
  command.add_option("--plugin", bench.plugins, "A shared library with custom kernels")->allow_extra_args(false);
  command.add_flag("--share", bench.share, share_help);
}

void add_tune_options(CLI::App& command, tune::Settings& tuning) {
  command.footer("Each result is stored as it is found, so Ctrl-C loses none, and later builds use them.");
  command.add_option("--seconds", tuning.seconds, "The time to spend")->check(a_day_at_most)->capture_default_str();
  command.add_option("--threads", tuning.worker.threads, "As many as the model will run on")
      ->check(CLI::Range(1, most_threads))
      ->capture_default_str();
}

/// Null after printing the help or the version.
std::optional<cli::Report> serve(int count, char** words, bool& wants_json) {
  CLI::App app("Compiles exported PyTorch models into single files, and runs them.", "fusee");
  app.footer(exit_codes)->fallthrough();
  app.set_version_flag("--version", fmt::format("fusee {}", version));
  app.add_flag("--json")->description("Print one JSON object");
  wants_json = std::count(words, words + count, std::string_view("--json")) > 0;
  const auto command = [&](const char* name, const char* purpose) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, purpose);
    added.add_flag("--json")->description("Print one JSON object");
    return added;
  };
  cli::BuildArguments build;
  add_build_options(command("build", "Compile a .pt2 archive into a .fusee file"), build);
  tune::Settings tuning{.worker = {.command = {"/proc/self/exe", worker_word}, .threads = usable_cores()}};
  CLI::App& tune = command("tune", "Build, with the schedules that measure fastest on this machine");
  add_build_options(tune, build);
  add_tune_options(tune, tuning);
  cli::BenchArguments bench;
  add_bench_options(command("bench", "Time .fusee files"), bench);
  cli::RunArguments run;
  add_run_options(command("run", "Run a .fusee file on tensors from files"), run);
  std::string inspected;
  bool lists_kernels = false;
  CLI::App& inspect = command("inspect", "Check a .fusee file, and show its inputs, targets, kernels and memory");
  inspect.add_option("model", inspected, "A .fusee file")->required();
  inspect.add_flag("--kernels", lists_kernels, "List each step of the first target");
  std::string action = "show";
  command("cache", "Show or clear the cache of torch.compile and fusee.compile")
      .add_option("action", action, "By default, show")
      ->check(CLI::IsMember({"show", "clear"}));
  app.require_subcommand(0, 1);
  try {
    app.parse(count, words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fail<Misuse>("{}. See --help.", error.what());
  }
  if (tune.parsed()) build.options.tuning = tuning;
  if (app.got_subcommand("build") || tune.parsed()) return cli::build(build);
  if (app.got_subcommand("bench")) return cli::bench(bench);
  if (app.got_subcommand("run")) return cli::run(run);
  if (app.got_subcommand("inspect")) return cli::inspect(inspected, lists_kernels);
  require<Misuse>(app.got_subcommand("cache"),
                  "give a command: build, tune, run, bench, inspect or cache. See --help.");
  return cli::cache(action == "clear");
}

/// Names and paths need not be UTF-8.
std::string text_of(const nlohmann::ordered_json& json) {
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only for lack of memory.
  set_site_packages(cli::site_packages());
  if (count == 2 && std::string_view(words[1]) == worker_word) tune::serve();
  for (const int number : {SIGINT, SIGTERM, SIGHUP})
    if (std::signal(number, end_by_signal) == SIG_IGN) std::signal(number, SIG_IGN);
  // A write past the limit on a file's size then fails, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  bool wants_json = false;
  try {
    if (const std::optional<cli::Report> report = serve(count, words, wants_json))
      std::cout << (wants_json ? text_of(report->json) : report->text);
    require(std::cout.flush().good(), "cannot write to standard output.");
    return FUSEE_OK;
  } catch (const std::exception&) {
    const auto [status, message] = current_failure();
    std::cerr << message << '\n';
    if (wants_json) std::cout << text_of({{"error", message}, {"status", static_cast<int>(status)}});
    return status;
  }
}
