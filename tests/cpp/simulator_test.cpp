// The simulator is the judge of the GPU templates, so each of its checks is shown to catch a faulty kernel.

#include <gtest/gtest.h>

#include "graph_checks.h"
#include "simulation_checks.h"
#include "simulator/simulate.h"

namespace fusee {
namespace {

using namespace kernel;
using enum Intrinsic;

/// A kernel of 64 threads a block, which has 1024 bytes each of input, output and shared memory.
struct Sample : Builder {
  Sample() : Builder("sample", true) {}

  Value i32(int value) { return integer(value, DType::i32); }
  Value at(Value base, Value position, int bytes = 4) { return advance(base, cast(position * bytes, DType::i64)); }
  Value word(Value place, int alignment = 1) { return load(place, {DType::i32}, {}, false, alignment); }
  void give(Value value) { store(at(output, number + rank * 64), value); }

  const Value input = emit({.op = Op::parameter, .type = pointer_type, .integer = 0});
  const Value output = emit({.op = Op::parameter, .type = pointer_type, .integer = 1});
  const Value shared = intrinsic(shared_memory, {}, pointer_type);
  const Value number = intrinsic(thread, {}, {DType::i32});
  const Value rank = intrinsic(block, {}, {DType::i32});
  const Value own = at(shared, number);
  const Value neighbours = at(shared, number ^ i32(1));
};

std::string error_in(FunctionRef<void(Sample&)> body, int blocks = 1, int architecture = 80) {
  Sample sample;
  if (architecture == 90 && blocks > 1) sample.intrinsic(await_predecessor);
  body(sample);
  GpuSteps steps;
  const BufferId output{BufferId::Space::output, 0};
  steps.program.inputs = {{.bytes = 1024}};
  steps.program.outputs = {{output, {DType::i32, {256}}, {1}}};
  steps.program.steps = {LaunchStep{.buffers = {BufferId{}, output}, .blocks = blocks}};
  steps.kernels.push_back(
      {.function = sample.finish(), .threads = 64, .cluster = architecture == 90 ? blocks : 1, .shared_bytes = 1024});
  int32_t memory[2][256]{};
  void* const addresses[] = {memory[0], memory[1]};
  const Call call{.inputs = {addresses, 1}, .outputs = {addresses + 1, 1}};
  return error_of([&] { simulator::simulate(steps, *cuda(architecture).gpu, call); });
}

void expect_error(const std::string& error, const std::string& part) {
  EXPECT_TRUE(part.empty() ? error.empty() : error.find(part) != std::string::npos) << error << "\nlacks: " << part;
}

TEST(Simulator, CatchesBadAddresses) {
  expect_error(error_in([](Sample& k) { k.give(k.word(k.at(k.input, k.number, 16), 16)); }), "");
  expect_error(error_in([](Sample& k) { k.give(k.word(k.at(k.input, k.number, 20))); }), "out of bounds");
  expect_error(error_in([](Sample& k) { k.give(k.word(advance(k.input, -4))); }), "out of bounds");
  expect_error(error_in([](Sample& k) { k.give(k.word(k.at(k.input, k.number, 8), 16)); }), "misaligned");
  expect_error(error_in([](Sample& k) { store(k.input, k.number); }), "read-only");
  expect_error(error_in([](Sample& k) { k.give(k.word(k.own)); }), "nothing wrote");
  expect_error(error_in([](Sample& k) { k.give(k.word(k.output)); }), "nothing wrote");
}

TEST(Simulator, CatchesRaces) {
  const auto swap_twice = [](bool after_write, bool after_read) {
    return error_in([&](Sample& k) {
      store(k.own, k.number);
      if (after_write) k.intrinsic(barrier);
      k.give(k.word(k.neighbours));
      if (after_read) k.intrinsic(barrier);
      store(k.own, k.rank);
    });
  };
  expect_error(swap_twice(true, true), "");
  expect_error(swap_twice(false, true), "another thread wrote");
  expect_error(swap_twice(true, false), "another thread read");
  expect_error(error_in([](Sample& k) { store(k.shared, k.number); }), "race");
  const auto read_first_block = [](Sample& k) {
    k.give(k.number);
    k.intrinsic(barrier);
    k.give(k.word(k.at(k.output, k.number)));
  };
  expect_error(error_in(read_first_block, 1), "");
  expect_error(error_in(read_first_block, 2), "race");
}

TEST(Simulator, LandsCopiesOnlyWhenAwaited) {
  const auto copy = [](int batches_left, bool has_barrier) {
    return error_in([&](Sample& k) {
      k.intrinsic(copy_async, {k.at(k.shared, k.number, 16), k.input, k.integer(1, DType::boolean)});
      k.intrinsic(commit_copies);
      k.intrinsic(await_copies, {k.i32(batches_left)});
      if (has_barrier) k.intrinsic(barrier);
      k.give(k.word(k.own));
    });
  };
  expect_error(copy(0, true), "");
  expect_error(copy(1, true), "yet to reach");
  expect_error(copy(0, false), "race");
}

TEST(Simulator, CatchesDivergence) {
  const auto below = [](int limit, Intrinsic which) {
    return error_in([&](Sample& k) {
      k.branch(k.number < k.i32(limit), [&] { k.intrinsic(which, {k.number, k.i32(0)}, {DType::i32}); });
    });
  };
  expect_error(below(32, exchange), "");
  expect_error(below(40, exchange), "divergence");
  expect_error(below(32, barrier), "divergence");
}

TEST(Simulator, GuardsPeers) {
  const auto read_peer = [](Intrinsic before, Intrinsic after) {
    const auto body = [&](Sample& k) {
      k.intrinsic(before);
      store(k.own, k.number);
      k.intrinsic(before);
      k.give(k.word(k.intrinsic(peer_memory, {k.own, k.rank ^ k.i32(1)}, pointer_type)));
      k.intrinsic(after);
    };
    return error_in(body, 2, 90);
  };
  expect_error(read_peer(cluster_barrier, cluster_barrier), "");
  expect_error(read_peer(barrier, cluster_barrier), "may not have started");
  expect_error(read_peer(cluster_barrier, barrier), "may exit");
}

TEST(Simulator, RequiresTheWaitForThePredecessor) {
  const auto wait_at = [](int place) {
    const auto body = [&](Sample& k) {
      const Value settled = k.word(k.input);
      if (place == 0) k.intrinsic(await_predecessor);
      k.give(settled);
      if (place == 1) k.intrinsic(await_predecessor);
    };
    return error_in(body, 1, 90);
  };
  expect_error(wait_at(0), "");
  expect_error(wait_at(1), "before await_predecessor");
  expect_error(error_in([](Sample&) {}, 1, 90), "exits without");
}

}  // namespace
}  // namespace fusee
