#pragma once

#include "import/exported.h"
#include "tensor_files/zip_archive.h"

namespace fusee::pt2 {

/// What `torch.export.save` writes, in memory that outlives this. Nothing is unpickled.
/// Errors name the file. They are BadFile, or Unsupported if it is sound.
class Archive {
 public:
  Archive(std::string_view bytes, std::string name);

  const Program& program() const { return program_; }
  /// Its elements, row-major.
  std::string read(const StoredTensor& tensor) const;
  /// The same where they lie in the file, if they are row-major, aligned and not compressed there. `on_checked` gets
  /// each part of the file that the checksum covers.
  std::optional<std::string_view> find_in_place(const StoredTensor& tensor,
                                                FunctionRef<void(std::string_view)> on_checked) const;

  /// Runs `work`, and words what it throws as a fault of this file.
  void blaming(FunctionRef<void()> work) const;

 private:
  std::string name_;
  std::optional<ZipArchive> zip_;
  Program program_;
};

/// The entries of an archive, by their names below its one folder.
struct Entries {
  FunctionRef<std::string(const std::string&)> read;
  FunctionRef<uint64_t(const std::string&)> size;
};

/// Errors say only what is wrong.
Program read_program(const std::string& model, const Entries& entries);

}  // namespace fusee::pt2
