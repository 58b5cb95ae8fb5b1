#include "import/zip_archive.h"

#include <unistd.h>
#include <zip.h>

#include "core/error.h"
#include "core/handle.h"

namespace fusee {
namespace {

/// Deflate, which is what NumPy and the usual tools pack with, cannot do better.
constexpr uint64_t best_compression = 1032;

zip_stat_t status_of(zip_t* archive, const std::map<std::string, uint64_t>& numbers, const std::string& name) {
  zip_stat_t status;
  require<BadFile>(numbers.contains(name) && zip_stat_index(archive, numbers.at(name), 0, &status) == 0,
                   "its entry {} is missing", name);
  return status;
}

}  // namespace

ZipArchive::ZipArchive(std::string_view bytes) : file_size_(bytes.size()) {
  zip_error_t error;
  zip_error_init(&error);
  const Handle forgetting([&] { zip_error_fini(&error); });
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, &error);
  zip_t* opened = source != nullptr ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr;
  if (opened == nullptr) {
    zip_source_free(source);
    fail<BadFile>("it is cut off, or its list of entries is damaged ({})", zip_error_strerror(&error));
  }
  archive_.reset(opened, zip_discard);
  for (int64_t number = 0; number < zip_get_num_entries(opened, 0); ++number)
    if (const char* name = zip_get_name(opened, number, 0)) numbers_[names_.emplace_back(name)] = number;
}

uint64_t ZipArchive::size(const std::string& name) const {
  const zip_stat_t status = status_of(archive_.get(), numbers_, name);
  require<BadFile>(status.comp_size <= file_size_ && status.size <= (status.comp_size + 1) * best_compression,
                   "its entry {} claims {} bytes, which the file cannot hold", name, status.size);
  const uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  require<BadFile>(status.size <= memory, "its entry {} has {} bytes, more than this machine's memory", name,
                   status.size);
  return status.size;
}

std::string ZipArchive::read(const std::string& name) const {
  std::string contents(size(name), '\0');
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive_.get(), numbers_.at(name), 0),
                                                               zip_fclose);
  if (!file) fail<BadFile>("its entry {} cannot be read ({})", name, zip_strerror(archive_.get()));
  const bool is_whole = zip_fread(file.get(), contents.data(), contents.size()) == std::ssize(contents);
  // Reaching the end compares the checksum. PyTorch writes 0 if it is told to compute none.
  char more = 0;
  if (is_whole && (status_of(archive_.get(), numbers_, name).crc == 0 || zip_fread(file.get(), &more, 1) == 0))
    return contents;
  const bool has_reason = zip_error_code_zip(zip_file_get_error(file.get())) != ZIP_ER_OK;
  fail<BadFile>("its entry {} cannot be read ({})", name, has_reason ? zip_file_strerror(file.get()) : "wrong length");
}

void write_zip(const std::string& path, const std::vector<std::pair<std::string, std::string>>& entries) {
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(path.c_str(), ZIP_TRUNCATE, nullptr), zip_discard);
  require(archive != nullptr, "fusee: cannot begin a zip archive in {}.", path);
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail("fusee: cannot write a zip archive: {}.", zip_strerror(archive.get()));
  };
  for (const auto& [name, contents] : entries) {
    zip_source_t* source = zip_source_buffer(archive.get(), contents.data(), contents.size(), 0);
    const int64_t number = zip_file_add(archive.get(), name.c_str(), source, ZIP_FL_ENC_UTF_8);
    if (number < 0) zip_source_free(source);
    check(number >= 0 && zip_set_file_compression(archive.get(), number, ZIP_CM_STORE, 0) == 0);
  }
  check(zip_close(archive.get()) == 0);
  std::ignore = archive.release();
}

}  // namespace fusee
