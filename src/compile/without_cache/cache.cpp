// Stands in for the cache and its encoding in a build that has neither xxHash nor FlatBuffers.
#include "compile/cache.h"

#include "core/error.h"
#include "format/encoding.h"

namespace fusee {
namespace {

[[noreturn]] void refuse() { fail("this build of Fusee has no cache"); }

}  // namespace

bool has_cache() { return false; }
std::string digest_of(std::string_view) { refuse(); }
std::optional<std::string> load_from_cache(const CacheKey&) { refuse(); }
void store_in_cache(const CacheKey&, std::string_view) { refuse(); }

std::string encode(const Program&) { refuse(); }
std::string encode(const Sym&) { refuse(); }
Program decode_program(std::string_view) { refuse(); }
Sym decode_size(std::string_view) { refuse(); }

}  // namespace fusee
