#include "tensor_files/zip_archive.h"

#include <unistd.h>
#include <zip.h>

#include <utility>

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

ZipArchive::ZipArchive(std::string_view bytes) : bytes_(bytes) {
  zip_error_t error;
  zip_error_init(&error);
  const Handle forgetting([&] { zip_error_fini(&error); });
  source_ = zip_source_buffer_create(bytes.data(), bytes.size(), 0, &error);
  zip_t* opened = source_ != nullptr ? zip_open_from_source(source_, ZIP_RDONLY, &error) : nullptr;
  if (opened == nullptr) {
    zip_source_free(source_);
    fail<BadFile>("it is cut off, or its list of entries is damaged ({})", zip_error_strerror(&error));
  }
  archive_.reset(opened, zip_discard);
  for (int64_t number = 0; number < zip_get_num_entries(opened, 0); ++number)
    if (const char* name = zip_get_name(opened, number, 0)) numbers_[names_.emplace_back(name)] = number;
}

uint64_t ZipArchive::size(const std::string& name) const {
  const zip_stat_t status = status_of(archive_.get(), numbers_, name);
  require<BadFile>(status.comp_size <= bytes_.size() && status.size <= (status.comp_size + 1) * best_compression,
                   "its entry {} claims {} bytes, which the file cannot hold", name, status.size);
  const uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  require<BadFile>(status.size <= memory, "its entry {} has {} bytes, more than this machine's memory", name,
                   status.size);
  return status.size;
}

void ZipArchive::read_blocks(const std::string& name, std::span<char> buffer,
                             FunctionRef<void(std::string_view)> take) const {
  uint64_t left = size(name);
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive_.get(), numbers_.at(name), 0),
                                                               zip_fclose);
  if (!file) fail<BadFile>("its entry {} cannot be read ({})", name, zip_strerror(archive_.get()));
  while (left > 0) {
    const size_t count = std::min<uint64_t>(left, buffer.size());
    if (std::cmp_not_equal(zip_fread(file.get(), buffer.data(), count), count)) break;
    take({buffer.data(), count});
    left -= count;
  }
  // Reaching the end compares the checksum. PyTorch writes 0 if it is told to compute none.
  char more = 0;
  if (left == 0 && (status_of(archive_.get(), numbers_, name).crc == 0 || zip_fread(file.get(), &more, 1) == 0)) return;
  const bool has_reason = zip_error_code_zip(zip_file_get_error(file.get())) != ZIP_ER_OK;
  fail<BadFile>("its entry {} cannot be read ({})", name, has_reason ? zip_file_strerror(file.get()) : "wrong length");
}

std::string ZipArchive::read(const std::string& name) const {
  std::string contents(size(name), '\0');
  read_blocks(name, contents, [](std::string_view) {});
  return contents;
}

std::optional<std::string_view> ZipArchive::find_in_place(const std::string& name,
                                                          FunctionRef<void(std::string_view)> on_checked) const {
  constexpr uint64_t block_bytes = 1 << 20;
  if (status_of(archive_.get(), numbers_, name).comp_method != ZIP_CM_STORE) return std::nullopt;
  std::string buffer(std::min(size(name), block_bytes), '\0');
  size_t start = 0;
  size_t done = 0;
  bool lies_there = true;
  read_blocks(name, buffer, [&](std::string_view block) {
    // libzip does not tell where an entry begins, but its source stands at the end of the block that it has read.
    if (done == 0) start = zip_source_tell(source_) - block.size();
    lies_there = lies_there && start <= bytes_.size() && bytes_.substr(start + done, block.size()) == block;
    if (lies_there) on_checked(bytes_.substr(start + done, block.size()));
    done += block.size();
  });
  return lies_there ? std::optional(bytes_.substr(start, done)) : std::nullopt;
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
