#include "compile/cache.h"

#include "cli/compiling/commands.h"
#include "core/environment.h"
#include "core/error.h"

namespace fusee::cli {

Report cache(bool clears) {
  const std::string folder = read_environment().cache_dir;
  const CacheUsage before = cache_usage();
  if (clears) clear_cache();
  const CacheUsage usage = cache_usage();
  require(!clears || usage.entries == 0, "{} entries in {} could not be removed.", usage.entries, folder);
  Report report{{{"directory", folder}, {"entries", usage.entries}, {"bytes", usage.bytes}, {"limit", cache_limit()}}};
  if (clears) report.json["removed"] = before.entries;
  report.text =
      folder.empty() ? "There is no cache, since neither FUSEE_CACHE_DIR nor HOME is set.\n"
      : clears ? fmt::format("Removed {} entries ({}) from {}.\n", before.entries, describe_bytes(before.bytes), folder)
               : fmt::format("{} has {} entries: {} of at most {}.\n", folder, usage.entries,
                             describe_bytes(usage.bytes), describe_bytes(cache_limit()));
  return report;
}

}  // namespace fusee::cli
