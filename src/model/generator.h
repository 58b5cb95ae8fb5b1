#pragma once

#include "generate/engine.h"
#include "model/model.h"

namespace fusee {

/// The generation engine over a file that was exported for it. Any number of threads may use it at once.
class Generator {
 public:
  /// Throws Unsupported for another kind of file. `threads` is 0 for the default.
  Generator(std::shared_ptr<const Model> model, int threads, const generate::EngineLimits& limits);

  generate::Engine& engine() { return engine_; }
  size_t logit_count() const { return model_->interface().outputs[0].type.sizes[1].constant(); }
  /// `settings` override those that the file has.
  generate::Job job_for(generate::Tokens prompt, std::span<const generate::NamedSetting> settings) const;

 private:
  const std::shared_ptr<const Model> model_;
  generate::Engine engine_;
};

}  // namespace fusee
