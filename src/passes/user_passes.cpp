#include "passes/user_passes.h"

#include <algorithm>
#include <cctype>
#include <mutex>

#include "core/counters.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "passes/pipeline.h"

namespace fusee {
namespace {

struct Passes {
  std::mutex mutex;
  std::vector<std::shared_ptr<const UserPass>> in_force;
  std::set<std::string> names;
};

Passes& passes() {
  const DelayFork delay;
  // Never destroyed: a handle may be dropped while the process exits.
  static auto* const all = new Passes;
  return *all;
}

}  // namespace

Handle add_pass(std::string name, std::function<int(Graph&)> run) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  require(!name.empty() && std::ranges::all_of(name, is_plain),
          "fusee: the name of a pass is made of letters, digits and '_', unlike '{}'", name);
  counter("rewrites." + name);
  const auto pass = std::make_shared<const UserPass>(UserPass{std::move(name), std::move(run)});
  const ForkSafeLock lock(passes().mutex);
  require(!is_built_in_pass(pass->name) && std::ranges::count(passes().in_force, pass->name, &UserPass::name) == 0,
          "fusee: there is already a pass named '{}'", pass->name);
  passes().in_force.push_back(pass);
  passes().names.insert(pass->name);
  return Handle([pass] {
    const ForkSafeLock again(passes().mutex);
    std::erase(passes().in_force, pass);
  });
}

std::vector<std::shared_ptr<const UserPass>> user_passes() {
  const ForkSafeLock lock(passes().mutex);
  return passes().in_force;
}

std::set<std::string> user_pass_names() {
  const ForkSafeLock lock(passes().mutex);
  return passes().names;
}

}  // namespace fusee
