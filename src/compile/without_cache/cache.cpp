// Stands in for the cache and its encoding in a build that has neither xxHash nor cereal.
#include "compile/cache.h"

#include "compile/encoding.h"
#include "core/error.h"

namespace fusee {
namespace {

[[noreturn]] void refuse() { fail("this build of Fusee has no cache"); }

}  // namespace

bool has_cache() { return false; }
std::optional<std::string> load_from_cache(const CacheKey&) { refuse(); }
void store_in_cache(const CacheKey&, std::string_view) { refuse(); }

std::string encode(const Program&) { refuse(); }
std::string encode(const Sym&) { refuse(); }
Program decode_program(const std::string&) { refuse(); }
Sym decode_size(const std::string&) { refuse(); }

}  // namespace fusee
