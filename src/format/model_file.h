// The container of a `.fusee` file, as docs/format.md describes it.
#pragma once

#include <map>

#include "format/blobs.h"
#include "runtime/program.h"

namespace fusee {

inline constexpr uint32_t format_version = 2;

/// By name. They share their memory.
struct Attachments {
  std::map<std::string, std::string_view, std::less<>> bytes;
  std::shared_ptr<const void> memory;
};

/// Errors name the file. They are BadFile, or Unsupported for a later version.
class ModelFile {
 public:
  /// Checks the header and the description, but not yet the blobs.
  explicit ModelFile(const std::filesystem::path& path);

  const std::string& name() const { return file_.name(); }
  uint32_t version() const { return version_; }
  size_t size() const { return file_.size(); }
  const Description& description() const { return description_; }
  size_t size_of_blob(uint32_t number) const { return description_.blobs[number].size; }

  // These check what they read.
  Blobs weights(const TargetCode& target, Placement placement) const;
  /// The first contents of the state tensors.
  Blobs initial_state(Placement placement) const;
  Attachments attachments() const;
  /// Decodes a program, and checks that it fits the description.
  Program program(const Variant& variant) const;

 private:
  Blobs read(std::span<const Blob> table, const std::set<uint32_t>& numbers, Placement placement) const;
  [[noreturn]] void fail_as_damaged(std::string_view reason) const;

  OpenFile file_;
  uint32_t version_ = 0;
  Description description_;
};

class ModelWriter {
 public:
  explicit ModelWriter(const std::filesystem::path& path);

  /// The blob's number. Equal bytes are stored once.
  uint32_t add(std::string_view bytes);
  /// Fills in the description's blobs, and returns the size of the file.
  uint64_t finish(Description description);

 private:
  NewFile file_;
  std::vector<Blob> blobs_;
  std::map<std::pair<uint64_t, uint64_t>, uint32_t> by_digest_;
};

}  // namespace fusee
