#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "core/counters.h"
#include "graph/text.h"
#include "runtime/device.h"
#include "tune/tunables.h"

namespace fusee::tune {
namespace {

CompileOptions options_for(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return {};
  return {.gpu = gpu::target_of({.kind = kind, .processors = 4, .threads = 64, .shared_bytes = 32 << 10})};
}

WorkerSettings worker_for(DeviceKind kind) {
  return {.command = {FUSEE_COMMAND, "--tuning-worker"}, .kind = kind, .threads = 2};
}

Request scaling(DeviceKind kind, double factor) {
  const std::string text = fmt::format(
      "%x = input(f32, [4096], [1]) %k = full(f32, [4096], {:.1f}) %y = mul(%x, %k) %z = copy(%y; [1]) return %z",
      factor);
  return {compile(parse_graph(text), options_for(kind))};
}

/// Has the kernel begin with this machine code, or this OpenCL.
void sabotage(Program& program, std::vector<uint8_t> x86, std::vector<uint8_t> arm, const std::string& opencl) {
  if (program.device == DeviceKind::opencl) {
    DeviceFunction& function = program.device_functions.at(0);
    function.source.insert(function.source.find('{', function.source.find(function.name)) + 1, opencl);
    return;
  }
  const bool is_arm = instruction_sets().back() == "neon";
  std::ranges::copy(std::as_bytes(std::span(is_arm ? arm : x86)),
                    &program.code.bytes[program.code.functions.at(0).offset]);
}

/// The default does its work so often that no noise could hide the difference.
Request behaving(DeviceKind kind, const std::string& way) {
  Request request = scaling(kind, way == "miscomputes" ? 3 : 2);
  Program& program = request.program;
  if (way == "dawdles") {
    program.steps.resize(300, program.steps[0]);
    program.notes.resize(300, program.notes[0]);
  }
  if (way == "idles") sabotage(program, {0xc3}, {0xc0, 0x03, 0x5f, 0xd6}, "return;");
  if (way == "crashes") sabotage(program, {0x0f, 0x0b}, {0, 0, 0, 0}, "*(volatile __global int*)8 = 1;");
  if (way == "hangs") sabotage(program, {0xeb, 0xfe}, {0, 0, 0, 0x14}, "for (volatile int stop = 0; !stop;) {}");
  if (way == "is malformed") {
    require(kind != DeviceKind::cpu, "this one does not compile");
    sabotage(program, {}, {}, "@");
  }
  return request;
}

bool has_children() { return waitpid(-1, nullptr, WNOHANG) != -1; }

class Tuning : public testing::TestWithParam<DeviceKind> {};

TEST_P(Tuning, DropsBadCandidatesAndPicksARightOne) {
  const std::vector<std::string> ways{"dawdles", "miscomputes", "crashes", "idles", "hangs", "is malformed", "works"};
  const auto build = [&](const Choices& choices) {
    return Candidate{behaving(GetParam(), choices.empty() ? ways[0] : choices.at("way")), {{"way", ways}}};
  };
  const double failures = counter("tuning_failures");
  {
    WorkerSettings settings = worker_for(GetParam());
    settings.patience = 1;
    Trials trials(settings);
    EXPECT_EQ(search(trials, build, 600).choices, (Choices{{"way", "works"}}));
    EXPECT_TRUE(has_children());
  }
  EXPECT_EQ(counter("tuning_failures") - failures, 5);
  EXPECT_FALSE(has_children());
}

TEST_P(Tuning, AHungWorkerEndsWithItsKilledParent) {
  const Request usual = behaving(GetParam(), "works");
  const Request hanging = behaving(GetParam(), "hangs");
  // The orphan then comes to this process, which can see how it ended.
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  const pid_t parent = fork();
  if (parent == 0) {
    int waits = -1;
    WorkerSettings settings = worker_for(GetParam());
    settings.patience = 600;
    settings.heed = [&] {
      if (waits >= 0 && ++waits == 40) kill(getpid(), SIGKILL);
    };
    Trials trials(settings);
    if (trials.enter(usual)) waits = 0;
    trials.enter(hanging);
    _exit(0);
  }
  int killed = 0;
  for (int status = 0; wait(&status) > 0;) killed += WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ? 1 : 0;
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  EXPECT_EQ(killed, 2);
}

INSTANTIATE_TEST_SUITE_P(Devices, Tuning, testing::Values(DeviceKind::cpu, DeviceKind::opencl));

TEST(Trials, SayWhyNoWorkerStarts) {
  Trials trials({.command = {"/nonexistent"}});
  EXPECT_THROW(trials.enter(scaling(DeviceKind::cpu, 2)), NoWorker);
}

/// Tries each value of each knob alone, and then some mixtures. Gives the knobs' names.
std::string try_knobs(const std::string& text, CompileOptions options, size_t most_values = 9) {
  const Tunables found = find_tunables(parse_graph(text), options);
  Trials trials(worker_for(options.gpu ? DeviceKind::opencl : DeviceKind::cpu));
  std::mt19937 chance(0);
  std::string names;
  for (const std::vector<Tunable>* sites : {&found.algorithms, &found.kernels})
    for (const Tunable& site : *sites) {
      trials.begin_site();
      const Candidate usual = site.build({});
      EXPECT_TRUE(trials.enter(usual.request));
      std::vector<Choices> all(usual.offers.size() > 1 ? 2 : 0);
      const size_t mixtures = all.size();
      for (const auto& [knob, values] : usual.offers) {
        names += (names.empty() ? "" : " ") + knob;
        for (size_t i = 1; i < std::min(values.size(), most_values); ++i) all.push_back({{knob, values[i]}});
        for (size_t i = 0; i < mixtures; ++i) all[i][knob] = values[1 + chance() % (values.size() - 1)];
      }
      for (const Choices& choices : all) {
        const double before = counter("tuned_choices");
        EXPECT_TRUE(trials.enter(site.build(choices).request)) << site.name << testing::PrintToString(choices);
        EXPECT_GT(counter("tuned_choices"), before) << site.name << testing::PrintToString(choices);
      }
    }
  return names;
}

const std::string linear =
    "%x = input(f32, [101, 260], [260, 1]) %w = input(f32, [260, 150], [1, 260]) %p = matmul(%x, %w) "
    "%y = copy(%p; [150, 1]) return %y";
const CompileOptions frozen{.passes = {.freezing = {{1}}}};

TEST(Knobs, OfAMatmulKeepItsResult) {
  const std::string names = try_knobs(linear, {});
  for (const char* knob : {"columns", "depth", "rows", "prefetch"})
    EXPECT_NE(names.find(knob), std::string::npos) << names;
}

TEST(Knobs, OfAPackedMatmulKeepItsResult) {
  // Streaming is a choice only for weights that fit a quarter of the host's level-2 cache, which may be 256 KiB.
  const std::string narrow =
      "%x = input(f32, [101, 260], [260, 1]) %w = input(f32, [260, 60], [1, 260]) %p = matmul(%x, %w) "
      "%y = copy(%p; [60, 1]) return %y";
  EXPECT_EQ(try_knobs(narrow, frozen), "stream_weights rows prefetch");
}

TEST(Knobs, OfAGpusMatmulKeepItsResult) { EXPECT_EQ(try_knobs(linear, options_for(DeviceKind::opencl), 3), "tile"); }

TEST(Knobs, OfAConvolutionKeepItsResult) {
  const std::string names = try_knobs(
      "%x = input(f32, [1, 64, 27, 29], [50112, 1, 1856, 64]) %w = input(f32, [70, 64, 3, 3], [576, 9, 3, 1]) "
      "%c = convolution(%x, %w; [1, 1], [1, 1], 1) %y = copy(%c; [47250, 1, 1890, 70]) return %y",
      frozen);
  EXPECT_TRUE(names.starts_with("algorithm height rows")) << names;
}

TEST(Knobs, OfAttentionAndRowsKeepTheirResults) {
  EXPECT_EQ(try_knobs("%q = input(f32, [2, 20, 16], [320, 16, 1]) %k = input(f32, [2, 300, 16], [4800, 16, 1]) "
                      "%a = attention(%q, %k, %k; 0.25, false, false, 0.0) %y = copy(%a; [320, 16, 1]) return %y",
                      {}),
            "key_tiles");
  EXPECT_EQ(
      try_knobs("%x = input(f32, [333, 70], [70, 1]) %s = softmax(%x; [1], false) %y = copy(%s; [70, 1]) return %y",
                {}),
      "task");
}

}  // namespace
}  // namespace fusee::tune
