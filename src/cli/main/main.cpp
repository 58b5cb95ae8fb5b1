#include <CLI/CLI.hpp>
#include <csignal>

#include "api/status.h"
#include "cli/commands.h"
#include "cli/main/compiler_commands.h"
#include "cli/python_commands.h"
#include "core/version.h"
#include "format/files.h"
#include "model/session.h"

using namespace fusee;

namespace {

constexpr const char* exit_codes =
    "Exit codes: 0 success, 1 failure, 2 a wrong command line, 3 a missing, damaged or wrong file,\n"
    "4 a model that this machine or this Fusee cannot serve, 5 a wrong input or setting.";

constexpr const char* share_help = "Map the weights, so that processes share them. The file must then not be written";

void end_by_signal(int number) {
  NewFile::abandon();
  std::signal(number, SIG_DFL);
  std::raise(number);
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

void add_text_options(CLI::App& command, nlohmann::json& given) {
  CLI::Option* texts = add_passed_on<std::vector<std::string>>(
      command, given, "--text", "texts",
      "A message to reply to, or a text to embed or to rank. Several may be given to embed or to rank");
  texts->allow_extra_args(false)->excludes("--input", "--output", "--state", "--plugin");
  add_passed_on<std::string>(command, given, "--query", "query", "What to rank the texts by")->needs(texts);
  add_passed_on<std::string>(command, given, "--prompt-name", "prompt_name", "One of an embedding model's prompts")
      ->needs(texts);
  add_passed_on<int>(command, given, "--max-tokens", "max_tokens", "The most tokens of a reply")->needs(texts);
}

void add_serve_options(CLI::App& command, nlohmann::json& given) {
  add_passed_on<std::vector<std::string>>(
      command, given, "models", "paths",
      "Files that were built for a task. Requests name each by its file's name, without .fusee")
      ->required();
  add_passed_on<std::string>(command, given, "--host", "host", "The address to listen on. By default, 127.0.0.1");
  add_passed_on<int>(command, given, "--port", "port", "By default, 8000. At 0, any that is free")
      ->check(CLI::Range(0, 65535));
  add_passed_on<std::string>(
      command, given, "--api-key", "api_key",
      "Requests must have it as their bearer token. FUSEE_API_KEY sets it too, out of other users' sight");
  command.add_flag_callback(
             "--no-api-key", [&] { given["is_open"] = true; }, "Serve beyond loopback without a key")
      ->excludes("--api-key");
  add_passed_on<int>(command, given, "--threads", "threads", "By default, the cores that this process may use")
      ->check(CLI::Range(1, most_threads));
  add_passed_on<int64_t>(command, given, "--cache-bytes", "cache_bytes",
                         "For each chat model's keys and values. By default, 1 GiB")
      ->check(CLI::PositiveNumber);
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
  command.add_option("--seconds", bench.seconds, "For each size")->check(a_day_at_most())->capture_default_str();
  command.add_option("--trace", bench.trace, "A JSON file for the time of each kernel, which Perfetto opens");
  command.add_option("--threads", bench.threads, "By default, the cores that this process may use")
      ->check(CLI::Range(1, most_threads));
  command.add_option("--plugin", bench.plugins, "A shared library with custom kernels")->allow_extra_args(false);
  command.add_flag("--share", bench.share, share_help);
}

/// Null after printing the help or the version.
std::optional<cli::Report> execute(int count, char** words, bool& wants_json) {
  CLI::App app("Compiles exported PyTorch models into single files, and runs them.", "fusee");
  app.footer(exit_codes)->fallthrough();
  app.set_version_flag("--version", fmt::format("fusee {}", version));
  app.add_flag("--json")->description("Print one JSON object");
  wants_json = std::count(words, words + count, std::string_view("--json")) > 0;
  CompilerCommands compiler(app);
  cli::BenchArguments bench;
  add_bench_options(add_command(app, "bench", "Time .fusee files"), bench);
  cli::RunArguments run;
  CLI::App& running = add_command(app, "run", "Run a .fusee file on tensors from files, or on text");
  add_run_options(running, run);
  nlohmann::json in_python = nlohmann::json::object();
  add_text_options(running, in_python);
  add_serve_options(*app.add_subcommand("serve", "Serve .fusee files over HTTP, with OpenAI's interface"), in_python);
  std::string inspected;
  bool lists_kernels = false;
  CLI::App& inspect =
      add_command(app, "inspect", "Check a .fusee file, and show its inputs, targets, kernels and memory");
  inspect.add_option("model", inspected, "A .fusee file")->required();
  inspect.add_flag("--kernels", lists_kernels, "List each step of the first target");
  app.require_subcommand(0, 1);
  try {
    app.parse(count, words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fail<Misuse>("{}. See --help.", error.what());
  }
  if (app.got_subcommand("bench")) return cli::bench(bench);
  if (app.got_subcommand("serve")) cli::run_in_python("serve", in_python);
  if (in_python.contains("texts")) {
    in_python.update({{"path", run.model}, {"as_json", wants_json}, {"threads", run.threads}});
    in_python.update({{"target", run.target}, {"share", run.share}});
    cli::run_in_python("run", in_python);
  }
  if (app.got_subcommand("run")) return cli::run(run);
  if (app.got_subcommand("inspect")) return cli::inspect(inspected, lists_kernels);
  require<Misuse>(!app.get_subcommands().empty(),
                  "give a command: build, tune, run, serve, bench, inspect or cache. See --help.");
  return compiler.run(wants_json);
}

/// Names and paths need not be UTF-8.
std::string text_of(const nlohmann::ordered_json& json) {
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): only for lack of memory.
  CompilerCommands::start(count, words);
  for (const int number : {SIGINT, SIGTERM, SIGHUP})
    if (std::signal(number, end_by_signal) == SIG_IGN) std::signal(number, SIG_IGN);
  // A write past the limit on a file's size then fails, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  bool wants_json = false;
  try {
    if (const std::optional<cli::Report> report = execute(count, words, wants_json))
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
