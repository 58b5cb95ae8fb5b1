#pragma once

#include <map>

#include "model/memory.h"
#include "runtime/executable.h"
#include "tune/request.h"

namespace fusee::tune {

/// Runs the candidates for one site, inside a worker. All that differs by device is behind `Memory` and `Executable`.
class Rig {
 public:
  /// `device` is null for the CPU.
  Rig(Device* device, int threads) : device_(device), threads_(threads) {}

  /// Throws unless the candidate's results are those of the first that was loaded.
  void load(size_t number, Request request);
  /// The seconds that the device spends on so many calls.
  double time(size_t number, int64_t calls);

 private:
  /// Calls take a weight's copies in turn, so that the others have pushed each out of the caches.
  struct Tensor {
    Memory memory;
    size_t bytes = 0;
    size_t copies = 1;
  };

  struct Candidate {
    std::unique_ptr<Executable> executable;
    std::vector<int64_t> sizes;
    std::vector<const Tensor*> inputs;
    std::vector<const Tensor*> outputs;
    double last_seconds = 0;
  };

  /// Candidates share the tensors that have the same name.
  const Tensor& tensor(const std::string& name, size_t bytes, size_t copies,
                       FunctionRef<std::vector<std::byte>()> contents);
  const Tensor& made_up_input(const Request& request, const Input& input, size_t position, size_t copies);
  Candidate prepare(Program program, std::vector<int64_t> sizes, std::vector<const Tensor*> inputs);
  void add_packed(Request& request, std::vector<const Tensor*>& inputs, size_t copies);
  double run(const Candidate& candidate);
  std::vector<std::vector<double>> results_of(const Candidate& candidate, bool has_indices);

  Device* device_;
  int threads_;
  size_t turn_ = 0;
  std::map<std::string, Tensor> tensors_;
  std::map<size_t, Candidate> candidates_;
  std::vector<std::vector<double>> expected_;
};

}  // namespace fusee::tune
