// The C interface with destructors and exceptions.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "fusee/fusee.h"

// The inner namespace keeps these names apart from those inside the static library.
namespace fusee {
inline namespace api {

struct Failure : std::runtime_error {
  explicit Failure(FuseeStatus status) : std::runtime_error(fusee_last_error()), status(status) {}
  FuseeStatus status;
};

inline void check(FuseeStatus status) {
  if (status != FUSEE_OK) throw Failure(status);
}

class Options {
 public:
  Options() {
    FuseeOptions* made = nullptr;
    check(fusee_options_create(&made));
    handle_.reset(made);
  }

  void set_target(const std::string& target) { check(fusee_options_set_target(get(), target.c_str())); }
  void add_kernel(const std::string& name, FuseeKernel* kernel) {
    check(fusee_options_add_kernel(get(), name.c_str(), kernel));
  }
  void add_plugin(const std::string& path) { check(fusee_options_add_plugin(get(), path.c_str())); }
  void set_share(bool share) { check(fusee_options_set_share(get(), share ? 1 : 0)); }
  FuseeOptions* get() const { return handle_.get(); }

 private:
  std::unique_ptr<FuseeOptions, void (*)(FuseeOptions*)> handle_{nullptr, fusee_options_free};
};

class Model {
 public:
  explicit Model(const std::string& path, const Options& options = {}) {
    FuseeModel* made = nullptr;
    check(fusee_model_load(path.c_str(), options.get(), &made));
    handle_.reset(made);
  }

  std::string target() const { return fusee_model_target(get()); }
  std::vector<std::string> input_names() const { return names(fusee_model_input_count(get()), fusee_model_input); }
  std::vector<std::string> output_names() const { return names(fusee_model_output_count(get()), fusee_model_output); }
  FuseeModel* get() const { return handle_.get(); }

 private:
  std::vector<std::string> names(size_t count, decltype(fusee_model_input) describe) const {
    std::vector<std::string> all;
    for (const char* name = nullptr; all.size() < count; all.emplace_back(name))
      check(describe(get(), all.size(), &name, nullptr));
    return all;
  }

  std::unique_ptr<FuseeModel, void (*)(FuseeModel*)> handle_{nullptr, fusee_model_free};
};

class Session {
 public:
  explicit Session(const Model& model) {
    FuseeSession* made = nullptr;
    check(fusee_session_create(model.get(), &made));
    handle_.reset(made);
  }

  void set_threads(int threads) { check(fusee_session_set_threads(get(), threads)); }
  void set_input(const std::string& name, const DLTensor& tensor) {
    check(fusee_session_set_input(get(), name.c_str(), &tensor));
  }
  void run() { check(fusee_session_run(get())); }
  void cancel() { fusee_session_cancel(get()); }
  DLTensor output(const std::string& name) const {
    DLTensor tensor{};
    check(fusee_session_output(get(), name.c_str(), &tensor));
    return tensor;
  }
  void reset() { check(fusee_session_reset(get())); }
  FuseeSession* get() const { return handle_.get(); }

 private:
  std::unique_ptr<FuseeSession, void (*)(FuseeSession*)> handle_{nullptr, fusee_session_free};
};

}  // namespace api
}  // namespace fusee
