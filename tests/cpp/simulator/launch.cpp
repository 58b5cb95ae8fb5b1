#include "launch.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>

#include "arithmetic.h"
#include "core/error.h"
#include "warp.h"

namespace fusee::simulator {
namespace {

using kernel::Instruction;
using kernel::Intrinsic;
using kernel::Op;

/// In ascending order.
using Threads = std::vector<int>;

/// As on a device, a load whose value nothing needs is not made.
std::vector<bool> live_instructions(const std::vector<Instruction>& body) {
  std::vector<bool> live(body.size());
  for (size_t i = body.size(); i-- > 0;) {
    constexpr Op effects[] = {Op::store, Op::scatter, Op::set, Op::loop, Op::branch, Op::call, Op::intrinsic};
    live[i] = live[i] || std::ranges::count(effects, body[i].op) != 0;
    if (live[i])
      for (int operand : body[i].operands) live[operand] = true;
  }
  return live;
}

class Interpreter {
 public:
  Interpreter(const kernel::simt::Kernel& kernel, const GpuLimits& gpu, const Launch& launch, Memory& memory)
      : kernel_(kernel),
        gpu_(gpu),
        launch_(launch),
        memory_(memory),
        body_(kernel.function.body),
        count_(kernel.threads * kernel.cluster),
        runs_(live_instructions(body_)),
        values_(body_.size()),
        inputs_(body_.size()),
        closers_(body_.size()) {
    std::vector<size_t> open;
    for (size_t i = 0; i < body_.size(); ++i) {
      const Op op = body_[i].op;
      if (op == Op::otherwise || op == Op::end) closers_[open.back()] = i, open.pop_back();
      if (op == Op::loop || op == Op::branch || op == Op::otherwise) open.push_back(i);
      if (runs_[i]) runs_[i] = prepare(i);
    }
  }

  void run_cluster(int64_t first_block) {
    first_block_ = first_block;
    Threads all(count_);
    std::iota(all.begin(), all.end(), 0);
    try {
      memory_.begin_cluster();
      run(0, body_.size(), all);
      memory_.end_cluster();
    } catch (const Error& error) {
      fail("{}; at instruction {} of {}, block {}", error.what(), current_, kernel_.function.name, first_block);
    }
  }

 private:
  Word* allocate(Word initial = 0x5555555555555555) { return storage_.emplace_back(count_, initial).data(); }

  /// Finds room for a value, and says whether anything is left to do when it is reached.
  bool prepare(size_t i) {
    const Instruction& instruction = body_[i];
    const auto [dtype, lanes, is_pointer] = instruction.type;
    Lanes& in = inputs_[i];
    Lanes& out = values_[i];
    for (int operand : instruction.operands) in.insert(in.end(), values_[operand].begin(), values_[operand].end());
    switch (instruction.op) {
      case Op::parameter:
        out = {
            allocate(is_pointer ? launch_.pointers.at(instruction.integer) : launch_.integers.at(instruction.integer))};
        return false;
      case Op::constant:
        out = {allocate(is_float(dtype) ? word_of_real(dtype, instruction.real)
                                        : word_of_bits(dtype, instruction.integer))};
        return false;
      case Op::lane_numbers:
        for (int lane = 0; lane < lanes; ++lane) out.push_back(allocate(lane));
        return false;
      case Op::splat:
        out.assign(lanes, in[0]);
        return false;
      case Op::shuffle:
        for (int pick : instruction.picks) out.push_back(in.at(pick));
        return false;
      case Op::extract:
        require(body_[instruction.operands[1]].op == Op::constant, "a GPU cannot choose a lane at run time");
        out = {values_[instruction.operands[0]].at(in.back()[0])};
        return false;
      case Op::store:
      case Op::scatter:
      case Op::set:
      case Op::branch:
        return true;
      default:
        for (int lane = 0; lane < lanes; ++lane) out.push_back(allocate());
        return instruction.op != Op::variable;
    }
  }

  void run(size_t begin, size_t end, const Threads& active) {
    for (size_t i = begin; i < end && !active.empty(); ++i) {
      if (!runs_[i]) continue;
      current_ = i;
      if (body_[i].op == Op::loop) {
        run_loop(i, active);
        i = closers_[i];
      } else if (body_[i].op == Op::branch) {
        Threads sides[2];
        for (int thread : active) sides[inputs_[i][0][thread] != 0 ? 0 : 1].push_back(thread);
        for (const Threads& side : sides) {
          run(i + 1, closers_[i], side);
          i = closers_[i];
        }
      } else {
        execute(body_[i], inputs_[i], values_[i], active);
      }
    }
  }

  void run_loop(size_t i, Threads active) {
    Word* counter = values_[i][0];
    std::copy_n(inputs_[i][0], count_, counter);
    while (true) {
      std::erase_if(active, [&](int thread) { return int64_t(counter[thread]) >= int64_t(inputs_[i][1][thread]); });
      if (active.empty()) return;
      run(i + 1, closers_[i], active);
      for (int thread : active) ++counter[thread];
    }
  }

  void execute(const Instruction& instruction, const Lanes& in, const Lanes& out, const Threads& active) {
    switch (instruction.op) {
      case Op::get:
        for (size_t lane = 0; lane < out.size(); ++lane) std::copy_n(in[lane], count_, out[lane]);
        return;
      case Op::set:
        for (size_t lane = 0, lanes = in.size() / 2; lane < lanes; ++lane)
          for (int thread : active) in[lane][thread] = in[lanes + lane][thread];
        return;
      case Op::any:
        for (int thread : active) out[0][thread] = std::ranges::any_of(in, [&](Word* lane) { return lane[thread]; });
        return;
      case Op::load:
      case Op::store:
      case Op::gather:
      case Op::scatter:
        return access_memory(instruction, in, out, active);
      case Op::prefetch:
        return;
      case Op::intrinsic:
        return intrinsic(instruction, in, out, active);
      default:
        return lanewise(instruction, in, out);
    }
  }

  DType operand_type(const Instruction& instruction, size_t i) const {
    return body_[instruction.operands[i]].type.dtype;
  }

  void lanewise(const Instruction& instruction, const Lanes& in, const Lanes& out) {
    const size_t arity = in.size() / out.size();
    for (size_t lane = 0; lane < out.size(); ++lane) {
      const Word* operands[3];
      for (size_t i = 0; i < arity; ++i)
        operands[i] = in[instruction.op == Op::bitcast ? lane * arity + i : i * out.size() + lane];
      compute(instruction, operand_type(instruction, 0), {operands, arity}, {out[lane], size_t(count_)});
    }
  }

  void access_memory(const Instruction& instruction, const Lanes& in, const Lanes& out, const Threads& active) {
    const auto [dtype, lanes, is_pointer] = instruction.type;
    const int size = static_cast<int>(byte_size(dtype));
    const bool is_scattered = instruction.op == Op::gather || instruction.op == Op::scatter;
    const bool writes = out.empty();
    const size_t values = 1 + (is_scattered ? lanes : 0);
    const size_t mask = values + (writes ? lanes : 0);
    for (int thread : active) {
      for (int lane = 0; lane < lanes; ++lane) {
        Word bits = 0;
        if (in.size() == mask || in[mask + lane][thread] != 0) {
          const Pointer place = in[0][thread] + (is_scattered ? in[1 + lane][thread] : lane) * size;
          memory_.require_aligned(in[0][thread], instruction.alignment);
          writes ? memory_.write(thread, place, &in[values + lane][thread], size)
                 : memory_.read(thread, place, &bits, size);
        }
        if (!writes) out[lane][thread] = word_of_bits(dtype, bits);
      }
    }
  }

  /// Gives the first thread of each active group of this size, all of whose threads must be active.
  void for_each_group(const Threads& active, int size, const char* what, FunctionRef<void(int)> body) const {
    for (size_t i = 0; i < active.size(); i += size) {
      const int first = active[i];
      require(first % size == 0 && i + size <= active.size() && active[i + size - 1] == first + size - 1,
              "divergence: only some of threads {} to {} reach {}", first / size * size, first / size * size + size - 1,
              what);
      body(first);
    }
  }

  void add_atomically(DType dtype, int thread, Pointer place, Word addend) {
    const int size = static_cast<int>(byte_size(dtype));
    std::byte* bytes = memory_.update(thread, place, size);
    Word sum = 0;
    std::memcpy(&sum, bytes, size);
    sum = is_float(dtype)           ? word_of_real(dtype, real_of(dtype, sum) + real_of(dtype, addend))
          : dtype == DType::boolean ? sum | addend
                                    : sum + addend;
    std::memcpy(bytes, &sum, size);
  }

  void intrinsic(const Instruction& instruction, const Lanes& in, const Lanes& out, const Threads& active) {
    using enum Intrinsic;
    const Intrinsic which = instruction.intrinsic;
    switch (which) {
      case multiply_high:
      case shift_unsigned:
      case quick_exp2:
        return lanewise(instruction, in, out);
      case barrier:
        return for_each_group(active, kernel_.threads, "a barrier",
                              [&](int first) { memory_.barrier(first / kernel_.threads); });
      case cluster_barrier:
        require(gpu_.has_clusters, "the device has no clusters");
        return for_each_group(active, count_, "a cluster's barrier", [&](int) { memory_.cluster_barrier(); });
      case exchange:
      case load_fragments:
      case load_turned_fragments:
      case multiply_f16:
      case multiply_bf16:
        require(which == exchange ? gpu_.has_warps : gpu_.has_tensor_cores, "the device lacks a warp's operation");
        return for_each_group(active, warp_size, "a warp's operation",
                              [&](int first) { run_on_warp(which, first, in, out, memory_); });
      default:
        for (int number : active) out[0][number] = on_thread(instruction, in, number);
    }
  }

  Word on_thread(const Instruction& instruction, const Lanes& in, int number) {
    using enum Intrinsic;
    switch (instruction.intrinsic) {
      case thread:
        return number % kernel_.threads;
      case block:
        return first_block_ + number / kernel_.threads;
      case shared_memory:
        return memory_.shared(number / kernel_.threads);
      case peer_memory:
        return memory_.peer(in[0][number], static_cast<int64_t>(in[1][number]));
      case atomic_add:
        add_atomically(operand_type(instruction, 1), number, in[0][number], in[1][number]);
        return 0;
      case atomic_max: {
        auto* highest = reinterpret_cast<int32_t*>(memory_.update(number, in[0][number], sizeof(int32_t)));
        return *highest = std::max(*highest, static_cast<int32_t>(in[1][number]));
      }
      case copy_async:
        memory_.start_copy(number, in[0][number], in[1][number], in[2][number] != 0);
        return 0;
      case commit_copies:
        memory_.commit_copies(number);
        return 0;
      case await_copies:
        require(body_[instruction.operands[0]].op == Op::constant, "await_copies needs a constant");
        memory_.await_copies(number, static_cast<int64_t>(in[0][number]));
        return 0;
      case await_predecessor:
        memory_.await_predecessor(number);
        return 0;
      case release_successor:
        return 0;
      default:
        fail("the simulator lacks intrinsic {}", static_cast<int>(instruction.intrinsic));
    }
  }

  const kernel::simt::Kernel& kernel_;
  const GpuLimits& gpu_;
  const Launch& launch_;
  Memory& memory_;
  const std::vector<Instruction>& body_;
  const int count_;
  // By instruction.
  std::vector<bool> runs_;
  std::vector<Lanes> values_;
  /// The lanes of all operands, one after another.
  std::vector<Lanes> inputs_;
  /// Where the `otherwise` or `end` of a loop, a branch or an `otherwise` is.
  std::vector<size_t> closers_;

  std::deque<std::vector<Word>> storage_;
  int64_t first_block_ = 0;
  size_t current_ = 0;
};

}  // namespace

void run_launch(const kernel::simt::Kernel& kernel, const GpuLimits& gpu, const Launch& launch, Memory& memory) {
  require(launch.blocks % kernel.cluster == 0, "{} blocks do not form clusters of {}", launch.blocks, kernel.cluster);
  require(kernel.threads <= gpu.threads && kernel.shared_bytes <= gpu.shared_bytes, "a block is too large");
  memory.begin_launch(kernel.threads, kernel.cluster, kernel.shared_bytes, gpu.has_clusters);
  Interpreter interpreter(kernel, gpu, launch, memory);
  for (int64_t block = 0; block < launch.blocks; block += kernel.cluster) interpreter.run_cluster(block);
}

}  // namespace fusee::simulator
