#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <thread>

#include "graph_checks.h"
#include "runtime/cpu/processor.h"
#include "runtime/executable.h"

namespace fusee {
namespace {

/// A program whose steps use these temporaries, which lie in these slots.
Program planned(const std::vector<int>& slots, const std::vector<std::vector<int>>& steps) {
  Program program{.slot_count = std::min(static_cast<int>(slots.size()), 2)};
  program.code.bytes.resize(1);
  program.code.functions.emplace_back();
  for (const int slot : slots) program.temporaries.push_back({64, slot});
  for (const std::vector<int>& used : steps) {
    KernelStep step;
    for (const int index : used) step.buffers.push_back({BufferId::Space::temporary, index});
    program.steps.emplace_back(std::move(step));
  }
  return program;
}

TEST(CoreQuota, IsTheLeastOfTheGroupAndItsAncestors) {
  const std::filesystem::path root = testing::TempDir() + "fusee-groups-" + std::to_string(getpid());
  const auto write = [&](const char* path, const char* text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(core_quota(root), std::nullopt);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(core_quota(root), 3);
  write("sys/fs/cgroup/pod/box/cpu.max", "50000 100000\n");
  EXPECT_EQ(core_quota(root), 1);
  // Version 1, in a container that sees its own group at the mount.
  write("proc/self/cgroup", "5:cpuset:/pod/box\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(core_quota(root), std::nullopt);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(core_quota(root), 4);
  std::filesystem::remove_all(root);
}

TEST(Cores, CountTheirHardwareThreadsOnce) {
  const std::filesystem::path root = testing::TempDir() + "fusee-cores-" + std::to_string(getpid());
  for (const auto& [name, siblings] : {std::pair("cpu0", "0,2"), {"cpu1", "1,3"}, {"cpu2", "0,2"}, {"cpu3", "1,3"}}) {
    const std::filesystem::path topology = root / "sys/devices/system/cpu" / name / "topology";
    std::filesystem::create_directories(topology);
    std::ofstream(topology / "thread_siblings_list") << siblings;
  }
  EXPECT_EQ(count_cores({0, 1, 2, 3}, root), 2);
  EXPECT_EQ(count_cores({0, 2}, root), 1);
  EXPECT_EQ(count_cores({2, 3}, root), 2);
  // Those that the system does not describe are cores of their own.
  EXPECT_EQ(count_cores({0, 4, 5}, root), 3);
  std::filesystem::remove_all(root);
}

TEST(MemoryPlan, AllowsReuseAfterTheLastRead) {
  EXPECT_NO_THROW(verify(planned({0, 1, 0}, {{0}, {0, 1}, {1, 2}, {2}})));
}

TEST(MemoryPlan, RefusesBadPlans) {
  const auto refusal = [](const Program& program) { return error_of([&] { Executable executable(program); }); };
  EXPECT_EQ(refusal(planned({0, 0}, {{0}, {0, 1}})), "the memory plan overlaps temporaries 0 and 1 at step 1");
  EXPECT_EQ(refusal(planned({0, 0}, {{0}, {1}, {0}})), "the memory plan overlaps temporaries 0 and 1 at step 2");
  EXPECT_EQ(refusal(planned({2}, {{0}})), "temporary 0 has no slot");
  EXPECT_EQ(refusal(planned({0, 2}, {{0}})), "temporary 1 has no slot");
  EXPECT_EQ(refusal(planned({0}, {{1}})), "step 0 names a missing buffer");
}

TEST(MemoryPlan, RefusesBadLaunches) {
  const auto refusal = [](DeviceKind device, const LaunchStep& step) {
    const Program program{.device = device,
                          .device_functions = {{.threads = 32}},
                          .temporaries = {{64, 0}, {64, 0}},
                          .slot_count = 1,
                          .steps = {step}};
    return error_of([&] { verify(program); });
  };
  using enum BufferId::Space;
  EXPECT_EQ(refusal(DeviceKind::cuda, {0, {{temporary, 1}}}), "");
  EXPECT_EQ(refusal(DeviceKind::cpu, {0}), "step 0 is for another kind of device");
  EXPECT_EQ(refusal(DeviceKind::cuda, {1}), "step 0 has no code");
  EXPECT_EQ(refusal(DeviceKind::opencl, {0, {{fault, 0}}}), "step 0 names a missing buffer");
  EXPECT_EQ(refusal(DeviceKind::opencl, {0, {{temporary, 0}, {temporary, 1}}}),
            "the memory plan overlaps temporaries 0 and 1 at step 0");
}

/// Launches that count how often each of their tasks ran, and whether all tasks before theirs had.
class CountingLaunches {
 public:
  explicit CountingLaunches(const std::vector<int64_t>& task_counts) : stages_(task_counts.size()) {
    for (size_t i = 0; i < stages_.size(); ++i) {
      stages_[i].runs.resize(task_counts[i]);
      stages_[i].previous = i > 0 ? &stages_[i - 1] : nullptr;
      stages_[i].argument = &stages_[i];
      launches_.push_back({count, &stages_[i].argument, task_counts[i]});
    }
  }

  void fault_at(size_t launch, int64_t task) { stages_[launch].faulting_task = task; }

  std::optional<LaunchFault> run(Team team, TeamChoice* choice = nullptr) {
    std::vector<int64_t> scratch(team.threads);
    return run_launches(launches_, nullptr, {reinterpret_cast<std::byte*>(scratch.data()), sizeof(int64_t)}, team, {},
                        choice);
  }

  bool ran(size_t launch, int times) const {
    return !stages_[launch].disorder &&
           std::ranges::all_of(stages_[launch].runs, [&](int runs) { return runs == times; });
  }

  bool all_ran_once() const {
    for (size_t launch = 0; launch < stages_.size(); ++launch)
      if (!ran(launch, 1)) return false;
    return true;
  }

 private:
  struct Stage {
    std::vector<int> runs;
    const Stage* previous = nullptr;
    void* argument = nullptr;
    int64_t faulting_task = -1;
    std::atomic<bool> disorder = false;
  };

  static void count(void* const* buffers, const int64_t*, int64_t task, void* scratch, int32_t* fault) {
    Stage& stage = *static_cast<Stage*>(buffers[0]);
    // The scratch word is fresh, or what a task of this same launch left.
    const auto mark = reinterpret_cast<int64_t>(&stage);
    const int64_t found = std::exchange(*static_cast<int64_t*>(scratch), mark);
    if (found != -1 && found != mark) stage.disorder = true;
    if (stage.previous != nullptr && std::ranges::count(stage.previous->runs, 0) > 0) stage.disorder = true;
    ++stage.runs[task];
    if (task == stage.faulting_task) *fault = 3;
  }

  std::vector<Stage> stages_;
  std::vector<Launch> launches_;
};

const std::vector<int64_t> uneven_tasks{100, 1, 0, 7, 16, 17, 300, 2};

TEST(Scheduler, RunsEachTaskOnceAndInOrder) {
  for (int threads = 1; threads <= 16; ++threads)
    for (int round = 0; round < 5; ++round) {
      CountingLaunches launches(uneven_tasks);
      EXPECT_FALSE(launches.run({.threads = threads}));
      EXPECT_TRUE(launches.all_ran_once()) << threads << " threads";
    }
}

TEST(Scheduler, FinishesWhenOnlyTheCallerTakesPart) {
  CountingLaunches launches(uneven_tasks);
  launches.run({[](int, FunctionRef<void(int)> work) { work(0); }, 8});
  EXPECT_TRUE(launches.all_ran_once());
}

/// How many of so many runs wake the team, if each way takes these microseconds.
int wakes_in(TeamChoice& choice, int runs, double together, double alone) {
  int wakes = 0;
  for (int run = 0; run < runs; ++run) {
    wakes += choice.wakes_team() ? 1 : 0;
    choice.record(1e-6 * (choice.wakes_team() ? together : alone));
  }
  return wakes;
}

TEST(TeamChoice, FollowsTheQuickerWay) {
  TeamChoice choice;
  EXPECT_EQ(wakes_in(choice, 8, 50, 5), 8);
  EXPECT_LT(wakes_in(choice, 10000, 50, 5), 100);
  EXPECT_GT(wakes_in(choice, 10000, 3, 5), 6500);
  EXPECT_LT(wakes_in(choice, 1000, 50, 5), 100);
}

TEST(TeamChoice, DoesNotKeepTryingLargeWorkAlone) {
  TeamChoice large;
  EXPECT_EQ(wakes_in(large, 10000, 1000, 1900), 10000);
  TeamChoice wide;
  EXPECT_EQ(wakes_in(wide, 10000, 100, 5000), 9999);
}

TEST(Scheduler, WakesNoTeamThatHasProvedSlower) {
  static bool has_woken = false;
  const ThreadLauncher noting = [](int, FunctionRef<void(int)> work) {
    has_woken = true;
    work(0);
  };
  for (const bool always_wakes : {false, true}) {
    TeamChoice choice;
    wakes_in(choice, 100, 50, 20);
    CountingLaunches launches(uneven_tasks);
    launches.run({noting, 4, always_wakes}, &choice);
    EXPECT_TRUE(launches.all_ran_once());
    EXPECT_EQ(has_woken, always_wakes);
  }
}

TEST(Scheduler, StopsAfterAFault) {
  for (const int threads : {1, 4}) {
    CountingLaunches launches({20, 20, 20});
    launches.fault_at(1, 13);
    const LaunchFault fault = launches.run({.threads = threads}).value_or(LaunchFault{});
    EXPECT_EQ(fault.launch, 1U);
    EXPECT_EQ(fault.fault, 2);
    EXPECT_TRUE(launches.ran(0, 1) && launches.ran(2, 0));
  }
}

bool runs_on(ThreadLauncher launcher) {
  CountingLaunches launches(uneven_tasks);
  return !launches.run({launcher, 3}) && launches.all_ran_once();
}

TEST(Scheduler, ServesConcurrentCallers) {
  std::atomic<int> good = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers)
    caller = std::thread([&] {
      for (int round = 0; round < 10; ++round) good += runs_on(launch_on_own_threads) ? 1 : 0;
    });
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(good, 40);
}

TEST(Scheduler, WorksInAForkedChild) {
  ASSERT_TRUE(runs_on(launch_on_own_threads));
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(runs_on(launch_on_own_threads) && runs_on(launch_on_openmp) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(Executable, RaisesOnAFaultAndRunsAgain) {
  const Executable executable(compile(runnable_graph(R"(size s0 >= 2 hint 2 guard -1*s0 + 2 >= 0
    %n = input(i64, [s0], [1]) %i = check_index(%n; 5, true) %q = div(%n, %i) return %q)"),
                                      {}));
  std::vector<int64_t> result(2);
  const auto call = [&](std::vector<int64_t> values) {
    const int64_t sizes[] = {std::ssize(values)};
    void* const inputs[] = {values.data()};
    void* const outputs[] = {result.data()};
    return error_of([&] { executable.run({.sizes = sizes, .inputs = inputs, .outputs = outputs}); });
  };
  EXPECT_NE(call({0, 1}).find("division by zero"), std::string::npos);
  EXPECT_NE(call({1, 5}), "");
  EXPECT_NE(call({1, 1, 1}).find("not compiled for these sizes"), std::string::npos);
  EXPECT_EQ(call({3, -4}), "");
  EXPECT_EQ(result, (std::vector<int64_t>{1, -4}));
}

}  // namespace
}  // namespace fusee
