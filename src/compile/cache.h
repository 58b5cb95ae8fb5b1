#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace fusee {

/// All that an entry depends on, in named parts, so that the log can say which of them made a look-up miss. The first
/// part is the subject: entries that share it are the same thing under other conditions. Fusee's build is always a
/// part.
using CacheKey = std::vector<std::pair<std::string, std::string>>;

/// False if FUSEE_CACHE_BYTES is 0, or if there is no folder for it.
bool has_cache();

/// 128 bits in hexadecimal, to stand for many bytes in a key.
std::string digest_of(std::string_view bytes);

/// What was stored under this key, whole and unchanged, or else nothing.
std::optional<std::string> load_from_cache(const CacheKey& key);

/// Other processes see the whole entry or none of it. A failure is only logged. Entries that were used longest ago
/// make room.
void store_in_cache(const CacheKey& key, std::string_view contents);

struct CacheUsage {
  uint64_t entries = 0;
  uint64_t bytes = 0;
};

CacheUsage cache_usage();
/// Leaves the files in its folder that are not its own.
void clear_cache();

}  // namespace fusee
