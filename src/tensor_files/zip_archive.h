#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/function_ref.h"

struct zip;
struct zip_source;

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
  /// The same where they lie in the file, unless they are compressed. `on_checked` gets each part in turn.
  std::optional<std::string_view> find_in_place(const std::string& name,
                                                FunctionRef<void(std::string_view)> on_checked) const;

 private:
  /// Reads the contents into `buffer`, a block at a time, and checks their checksum.
  void read_blocks(const std::string& name, std::span<char> buffer, FunctionRef<void(std::string_view)> take) const;

  std::string_view bytes_;
  /// The archive owns it.
  zip_source* source_ = nullptr;
  std::shared_ptr<zip> archive_;
  std::vector<std::string> names_;
  std::map<std::string, uint64_t> numbers_;
};

/// Writes the entries uncompressed, over the empty file at `path`.
void write_zip(const std::string& path, const std::vector<std::pair<std::string, std::string>>& entries);

}  // namespace fusee
