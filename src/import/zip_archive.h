#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

struct zip;

namespace fusee {

/// Reads a zip file from memory that outlives it. Errors are BadFile, and say only what is wrong.
class ZipArchive {
 public:
  explicit ZipArchive(std::string_view bytes);

  /// In the order of the file.
  const std::vector<std::string>& names() const { return names_; }
  bool has(const std::string& name) const { return numbers_.contains(name); }
  /// Of its contents, once they are unpacked.
  uint64_t size(const std::string& name) const;
  /// Checks their checksum.
  std::string read(const std::string& name) const;

 private:
  std::shared_ptr<zip> archive_;
  size_t file_size_;
  std::vector<std::string> names_;
  std::map<std::string, uint64_t> numbers_;
};

/// Writes the entries uncompressed, over the empty file at `path`.
void write_zip(const std::string& path, const std::vector<std::pair<std::string, std::string>>& entries);

}  // namespace fusee
