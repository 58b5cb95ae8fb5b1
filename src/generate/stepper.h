#pragma once

#include <map>

#include "generate/running_job.h"

namespace fusee::generate {

/// One row of a step: `length` tokens of a job's row from the index `first` on, which have their slots already.
struct StepRow {
  RunningJob* job = nullptr;
  size_t row = 0;
  size_t first = 0;
  size_t length = 1;

  RunningJob::Row& state() const { return job->rows[row]; }
  size_t end() const { return first + length; }
};

/// Writes a step's tables, and runs it.
class Stepper {
 public:
  Stepper(Model& model, const ModelTraits& traits, KvCache& cache) : model_(model), traits_(traits), cache_(cache) {}

  /// The rows are of one length and one reach. Those that end in a last token or a guess get their logits.
  void run(std::span<const StepRow> rows);
  void encode(const Source& source, const Slots& slots);
  /// The next steps ask the model again for their programs and weights.
  void unbind() { bound_.clear(); }

 private:
  const BoundStep& bound_for(const StepSizes& sizes);
  void write_row(const StepRow& row, int64_t number, const StepSizes& sizes, int64_t end, const BoundStep& step) const;

  Model& model_;
  const ModelTraits& traits_;
  KvCache& cache_;
  std::map<StepSizes, BoundStep> bound_;
};

}  // namespace fusee::generate
