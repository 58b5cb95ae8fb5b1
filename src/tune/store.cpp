#include "tune/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "core/environment.h"
#include "core/error.h"
#include "core/handle.h"
#include "core/log.h"
#include "core/private_folder.h"
#include "format/files.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace fusee::tune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, name, choices, gain, budget)

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// It is part of the file's name too, so that no release writes over another's.
constexpr int format_version = 1;
/// Some 300,000 kernels.
constexpr size_t largest_file = 64 << 20;

std::string hash_of(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string file_name_for(std::string_view hardware) {
  constexpr size_t longest = 120;
  std::string name;
  for (const unsigned char letter : hardware.substr(0, longest))
    if (std::isalnum(letter) != 0 || (!name.empty() && name.back() != '-'))
      name += std::isalnum(letter) != 0 ? static_cast<char>(std::tolower(letter)) : '-';
  return fmt::format("{}.v{}.json", name, format_version);
}

}  // namespace

Store::Store(std::string hardware) : hardware_(std::move(hardware)) {
  if (const std::string folder = read_environment().tuning_dir; !folder.empty())
    path_ = fs::path(folder) / file_name_for(hardware_);
  results_ = read().value_or(Results());
}

/// Nothing if the file is damaged.
std::optional<Store::Results> Store::read() const {
  if (std::error_code ignored; !fs::exists(path_, ignored)) return Results();
  try {
    const MappedFile file(path_);
    require(file.bytes().size() <= largest_file, "it is larger than {} bytes", largest_file);
    const Json json = Json::parse(file.bytes());
    require(json.at("version").get<int>() == format_version, "it has another version");
    return json.at("kernels").get<Results>();
  } catch (const std::exception& error) {
    fmt::print(stderr, "fusee: warning: the tuning results in {} are not used: {}\n", path_.string(), error.what());
    return std::nullopt;
  }
}

const Result* Store::find(const std::string& key) const {
  const auto found = results_.find(hash_of(key));
  return found == results_.end() ? nullptr : &found->second;
}

void Store::add(const std::string& key, Result result) {
  added_[hash_of(key)] = results_[hash_of(key)] = std::move(result);
}

void Store::save() {
  if (added_.empty()) return;
  require(!path_.empty(), "none of FUSEE_TUNING_DIR, FUSEE_CACHE_DIR and HOME is set");
  make_private_folder(path_.parent_path());
  const int folder = open(path_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  require(folder >= 0, "cannot make the folder {}", path_.parent_path().string());
  // Closing alone would leave the lock to a child that was forked in the meantime.
  const Handle unlock([folder] {
    flock(folder, LOCK_UN);
    close(folder);
  });
  flock(folder, LOCK_EX);

  const std::optional<Results> stored = read();
  if (std::error_code error; !stored) fs::rename(path_, path_.string() + ".damaged", error);
  Results all = added_;
  if (stored) all.insert(stored->begin(), stored->end());
  NewFile file(path_);
  const Json json{{"version", format_version}, {"hardware", hardware_}, {"kernels", all}};
  file.append(json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n');
  file.finish();
  added_.clear();
}

Schedules Store::schedules() const {
  std::map<std::string, Choices> changed;
  for (const auto& [hash, result] : results_)
    if (!result.choices.empty()) changed.emplace(hash, result.choices);
  if (changed.empty()) return {};
  const auto look_up = [changed](const std::string& key) {
    const auto found = changed.find(hash_of(key));
    return found == changed.end() ? Choices() : found->second;
  };
  return {look_up, hash_of(Json(changed).dump())};
}

}  // namespace fusee::tune
