#pragma once

#include "format/model_file.h"
#include "import/archive.h"
#include "runtime/executable.h"

namespace fusee {

/// Copies an archive's tensors into a `.fusee` file when a program first needs them, as they are or packed.
class Weights {
 public:
  Weights(const pt2::Archive& archive, ModelWriter& writer) : archive_(archive), writer_(writer) {}

  /// The blob of one of the archive's stored tensors.
  uint32_t plain(size_t stored);
  StateTensor state(size_t stored);
  /// The blobs of all that the packings give. Their sources count the stored tensors from `first_stored`.
  std::vector<uint32_t> packed(const std::vector<Packing>& packings, size_t first_stored);

 private:
  std::vector<std::string> run(const Packing& packing, size_t first_stored);

  const pt2::Archive& archive_;
  ModelWriter& writer_;
  std::map<size_t, uint32_t> plain_;
  std::map<std::pair<std::string, std::vector<size_t>>, std::vector<uint32_t>> packed_;
  std::map<std::string, Executable> recipes_;
};

}  // namespace fusee
