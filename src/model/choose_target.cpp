#include "model/choose_target.h"

#include <algorithm>
#include <charconv>

#include "core/environment.h"
#include "core/error.h"
#include "core/join.h"
#include "core/log.h"
#include "runtime/cpu/processor.h"

namespace fusee {
namespace {

class Chooser {
 public:
  Chooser(const std::vector<TargetCode>& targets, const std::string& wanted) {
    for (const TargetCode& target : targets) {
      const char* kind = cuda_architecture(target.name) ? "cuda" : target.name == "opencl" ? "opencl" : "cpu";
      if (wanted.empty() || wanted == target.name || wanted == kind) candidates_.push_back(&target);
    }
    require<Unsupported>(wanted.empty() || !candidates_.empty(),
                         "fusee: the model has no code for '{}', only for {}. Build it with that target.", wanted,
                         join(targets, &TargetCode::name));
  }

  ChosenTarget choose(FunctionRef<void(const ChosenTarget&)> load) {
    const auto loads_on_device = [&](const ChosenTarget& target) {
      try {
        load(target);
        return true;
      } catch (const BadFile&) {
        throw;
      } catch (const Error& error) {
        pass_over(fmt::format("{} cannot load the code for {} ({})", target.device->properties.name, target.code->name,
                              without_prefix(error.what())));
        return false;
      }
    };
    if (const ChosenTarget cuda = for_cuda(); cuda.code != nullptr && loads_on_device(cuda)) return cuda;
    const ChosenTarget opencl = for_opencl();
    if (opencl.code != nullptr && opencl.device->properties.is_gpu && loads_on_device(opencl)) return opencl;
    std::vector<std::string> sets = host_instruction_sets();
    if (const auto cap = std::ranges::find(sets, read_environment().cpu); cap != sets.end())
      sets.erase(sets.begin(), cap);
    for (const std::string& set : sets)
      if (const TargetCode* code = named(set)) {
        load({code});
        return {code};
      }
    if (opencl.code != nullptr && !opencl.device->properties.is_gpu && loads_on_device(opencl)) return opencl;
    fail<Unsupported>("fusee: the model has code for {}, but {}{}", join(candidates_, &TargetCode::name), reasons_,
                      sets.empty() ? "this processor has neither AVX2 nor NEON. Run it on a newer one."
                                   : fmt::format("this processor runs {}. Build it again with --target {}.", join(sets),
                                                 sets.back()));
  }

 private:
  void pass_over(const std::string& reason) {
    log_line(reason);
    reasons_ += reason + ", and ";
  }

  const TargetCode* named(const std::string& name) const {
    const auto found = std::ranges::find(candidates_, name, &TargetCode::name);
    return found != candidates_.end() ? *found : nullptr;
  }

  Device* open(DeviceKind kind) {
    try {
      return &open_device(kind, 0);
    } catch (const Error& error) {
      pass_over(fmt::format("{} is not at hand ({})", kind == DeviceKind::cuda ? "CUDA" : "OpenCL",
                            without_prefix(error.what())));
      return nullptr;
    }
  }

  ChosenTarget for_cuda() {
    if (std::ranges::none_of(candidates_,
                             [](const TargetCode* code) { return cuda_architecture(code->name).has_value(); }))
      return {};
    Device* device = open(DeviceKind::cuda);
    if (device == nullptr) return {};
    // Machine code runs on later cards of its major version, but those may have less shared memory.
    const int architecture = device->properties.architecture;
    if (const TargetCode* code = named(fmt::format("sm_{}", architecture))) return {code, device};
    pass_over(fmt::format("the GPU is an sm_{}", architecture));
    return {};
  }

  ChosenTarget for_opencl() {
    const TargetCode* code = named("opencl");
    Device* device = code != nullptr ? open(DeviceKind::opencl) : nullptr;
    if (device == nullptr) return {};
    if (!code->needs_f64 || (device->properties.has_f64 && device->properties.has_64_bit_atomics))
      return {code, device};
    pass_over(fmt::format("{} has no float64", device->properties.name));
    return {};
  }

  std::vector<const TargetCode*> candidates_;
  std::string reasons_;
};

}  // namespace

ChosenTarget choose_target(const std::vector<TargetCode>& targets, const std::string& wanted,
                           FunctionRef<void(const ChosenTarget&)> load) {
  return Chooser(targets, wanted).choose(load);
}

std::optional<int> cuda_architecture(std::string_view target) {
  if (!target.starts_with("sm_")) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(target.data() + 3, target.data() + target.size(), number);
  return error == std::errc() && end == target.data() + target.size() ? std::optional(number) : std::nullopt;
}

}  // namespace fusee
