// An entry is one file. Its lines are "fusee cache 1", a checksum of all that follows, the digest and name of each part
// of the key, and an empty one. Then come the contents.
#include "compile/cache.h"

#include <fmt/core.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>

#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "core/join.h"
#include "core/log.h"
#include "core/private_folder.h"

namespace fusee {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view first_line = "fusee cache 1\n";
constexpr std::string_view entry_suffix = ".fusee-entry";
constexpr std::string_view unfinished_suffix = ".fusee-unfinished";
constexpr size_t digest_length = 32;
/// A file that is still unfinished after this long has lost its writer.
constexpr std::chrono::hours longest_write{1};

/// The notes of the file that holds this code, among which the linker puts a hash of that file.
const std::string& build_notes() {
  const DelayFork delay;
  static const std::string notes = [] {
    std::string found;
    const auto visit = [](dl_phdr_info* file, size_t, void* result) {
      const std::span segments(file->dlpi_phdr, file->dlpi_phnum);
      const uintptr_t here = reinterpret_cast<uintptr_t>(&digest_of) - file->dlpi_addr;
      if (std::ranges::none_of(segments, [&](const auto& part) { return here - part.p_vaddr < part.p_memsz; }))
        return 0;
      for (const auto& part : segments)
        if (part.p_type == PT_NOTE)
          static_cast<std::string*>(result)->append(reinterpret_cast<const char*>(file->dlpi_addr + part.p_vaddr),
                                                    part.p_memsz);
      return 1;
    };
    dl_iterate_phdr(visit, &found);
    return found;
  }();
  return notes;
}

struct Entry {
  explicit Entry(CacheKey key) : subject(key.at(0).first), prefix(digest_of(key[0].second).substr(digest_length / 2)) {
    key.emplace_back("Fusee's build", build_notes());
    for (const auto& [name, text] : key) parts += fmt::format("{} {}\n", digest_of(text), name);
    parts += '\n';
    path = fs::path(read_environment().cache_dir) / fmt::format("{}-{}{}", prefix, digest_of(parts), entry_suffix);
  }

  std::string subject;
  /// Begins the name of every entry for this subject.
  std::string prefix;
  std::string parts;
  fs::path path;
};

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return std::nullopt;
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(bytes).str();
}

std::vector<fs::directory_entry> files_in(const fs::path& folder) {
  std::vector<fs::directory_entry> files;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); next != fs::directory_iterator(); next.increment(error))
    files.push_back(*next);
  return files;
}

/// Compares with the nearest entry for the same subject.
std::string why_missing(const Entry& entry) {
  std::optional<std::vector<std::string>> fewest;
  for (const fs::directory_entry& file : files_in(entry.path.parent_path())) {
    if (!file.path().filename().string().starts_with(entry.prefix)) continue;
    std::string other = read_file(file.path()).value_or("");
    other.resize(std::min(other.size(), other.find("\n\n")));
    std::vector<std::string> differing;
    std::istringstream lines(entry.parts);
    for (std::string line; std::getline(lines, line) && !line.empty();)
      if (other.find(line) == std::string::npos) differing.push_back(line.substr(digest_length + 1));
    if (!differing.empty() && (!fewest || differing.size() < fewest->size())) fewest = differing;
  }
  return fewest ? fmt::format("the nearest entry differs in {}", join(*fewest)) : "it has no entry";
}

void write_atomically(const fs::path& path, const std::string& bytes) {
  make_private_folder(path.parent_path());
  std::string unfinished = fmt::format("{}.XXXXXX{}", path.string(), unfinished_suffix);
  const int descriptor = mkstemps(unfinished.data(), unfinished_suffix.size());
  if (descriptor < 0) throw fs::filesystem_error("cannot create", path, {errno, std::generic_category()});
  // Whoever may enter the folder may read it.
  fchmod(descriptor, S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);
  close(descriptor);
  std::ofstream file(unfinished, std::ios::binary);
  file << bytes;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (file) fs::rename(unfinished, path, error);
  if (file && !error) return;
  fs::remove(unfinished);
  throw fs::filesystem_error("cannot write", path, error);
}

/// Touches no file that is not the cache's own. Other processes may be removing the same ones.
void evict(const fs::path& folder, uintmax_t most_bytes) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code error;
  for (const fs::directory_entry& file : files_in(folder)) {
    const fs::file_time_type used = file.last_write_time(error);
    const uintmax_t bytes = error ? 0 : file.file_size(error);
    if (error) continue;
    if (file.path().extension() == entry_suffix) entries.emplace_back(used, bytes, file.path());
    if (file.path().extension() == unfinished_suffix && fs::file_time_type::clock::now() - used > longest_write)
      fs::remove(file.path(), error);
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t total = 0;
  for (const auto& [used, bytes, path] : entries) {
    total += bytes;
    if (total > most_bytes || most_bytes == 0) fs::remove(path, error);
  }
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

bool has_cache() { return !read_environment().cache_dir.empty() && cache_limit() > 0; }

std::optional<std::string> load_from_cache(const CacheKey& key) {
  const Entry entry(key);
  const auto miss = [&](const std::string& reason) {
    log_line(fmt::format("cache miss for the {}: {}", entry.subject, reason));
    return std::nullopt;
  };
  const std::optional<std::string> bytes = read_file(entry.path);
  if (!bytes) return miss(read_environment().log ? why_missing(entry) : "");
  const std::string_view checked =
      std::string_view(*bytes).substr(std::min(first_line.size() + digest_length + 1, bytes->size()));
  if (!bytes->starts_with(fmt::format("{}{}\n", first_line, digest_of(checked))) || !checked.starts_with(entry.parts))
    return miss(fmt::format("{} is damaged", entry.path.string()));
  std::error_code ignored;
  fs::last_write_time(entry.path, fs::file_time_type::clock::now(), ignored);
  return std::string(checked.substr(entry.parts.size()));
}

void store_in_cache(const CacheKey& key, std::string_view contents) {
  const Entry entry(key);
  const std::string checked = entry.parts + std::string(contents);
  if (checked.size() > cache_limit())
    return log_line(fmt::format("the {} is not cached: it is larger than FUSEE_CACHE_BYTES", entry.subject));
  try {
    write_atomically(entry.path, fmt::format("{}{}\n{}", first_line, digest_of(checked), checked));
  } catch (const fs::filesystem_error& error) {
    log_line(fmt::format("the {} is not cached: {}", entry.subject, error.what()));
  }
  evict(entry.path.parent_path(), cache_limit());
}

CacheUsage cache_usage() {
  CacheUsage usage;
  for (const fs::directory_entry& file : files_in(read_environment().cache_dir)) {
    std::error_code error;
    const uintmax_t bytes = file.file_size(error);
    if (!error && file.path().extension() == entry_suffix) usage = {usage.entries + 1, usage.bytes + bytes};
  }
  return usage;
}

void clear_cache() { evict(read_environment().cache_dir, 0); }

}  // namespace fusee
