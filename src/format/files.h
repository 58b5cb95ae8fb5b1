// Whole files, to read and to write.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "core/handle.h"

namespace fusee {

/// A file that is open for reading. It stays the same file if another takes its name.
class OpenFile {
 public:
  /// Throws BadFile unless it is a regular file that can be read.
  explicit OpenFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  int descriptor() const { return descriptor_; }
  /// When it was opened.
  size_t size() const { return size_; }
  /// False if the file ends too soon, or cannot be read. Threads may call it at once.
  bool read_at(uint64_t offset, std::span<char> bytes) const;
  /// Whether its size or its time of modification differs from when it was opened.
  bool has_changed() const;

 private:
  std::string name_;
  int descriptor_;
  Handle closing_;
  size_t size_ = 0;
  timespec modified_{};
};

/// A file's bytes, which processes share. Reading them raises SIGBUS if the file has been truncated.
class MappedFile {
 public:
  explicit MappedFile(const OpenFile& file);
  explicit MappedFile(const std::filesystem::path& path) : MappedFile(OpenFile(path)) {}

  std::string_view bytes() const { return {mapping_.get(), size_}; }
  /// Takes the pages around a part of those bytes out of the process's resident memory. Reading maps them again.
  void drop_pages(std::string_view part) const;

 private:
  std::shared_ptr<const char> mapping_;
  size_t size_ = 0;
};

/// What the first bytes suggest, such as "an ONNX model", for a file that is given by mistake. Empty if they do not.
std::string_view guess_kind(std::string_view bytes);

/// Takes the place of `path` when it is finished. Until then, and after any failure, what was there stays whole.
class NewFile {
 public:
  explicit NewFile(const std::filesystem::path& path);
  NewFile(const NewFile&) = delete;
  ~NewFile();

  void write_at(uint64_t offset, std::string_view bytes);
  void append(std::string_view bytes) { write_at(size_, bytes); }
  uint64_t size() const { return size_; }
  /// Where it lies until it is finished, for a library that writes by name.
  const std::string& unfinished_path() const { return unfinished_; }
  void finish();

  /// Removes the one that was begun last, unless it is finished. A signal's handler may call it.
  static void abandon();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::string unfinished_;
  int descriptor_ = -1;
  uint64_t size_ = 0;
};

}  // namespace fusee
