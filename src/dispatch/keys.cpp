#include "dispatch/keys.h"

namespace fusee {
namespace {

thread_local LocalKeys this_threads_keys;

}  // namespace

std::string_view name_of(Key key) {
  constexpr std::string_view names[key_count] = {"Python", "Functionalize", "Complex", "Trace",    "Meta",
                                                 "CUDA",   "OpenCL",        "CPU",     "Composite"};
  return names[static_cast<size_t>(key)];
}

const LocalKeys& local_keys() { return this_threads_keys; }

KeyScope::KeyScope(LocalKeys more) : outer_(this_threads_keys) {
  this_threads_keys = {outer_.included | more.included, outer_.excluded | more.excluded};
}

KeyScope::~KeyScope() { this_threads_keys = outer_; }

}  // namespace fusee
