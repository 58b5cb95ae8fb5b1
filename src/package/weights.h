#pragma once

#include "compile/recipes.h"
#include "format/model_file.h"
#include "import/archive.h"

namespace fusee {

/// Copies an archive's tensors into a `.fusee` file when a program first needs them, as they are or packed.
class Weights {
 public:
  /// `file` holds the archive. Its pages are dropped once they are read, so that it is never in memory whole.
  Weights(const pt2::Archive& archive, const MappedFile& file, ModelWriter& writer)
      : archive_(archive), file_(file), writer_(writer) {}

  /// The blob of one of the archive's stored tensors.
  uint32_t plain(size_t stored);
  StateTensor state(size_t stored);
  /// The blobs of all that the packings give. Their sources count the stored tensors from `first_stored`.
  std::vector<uint32_t> packed(const std::vector<Packing>& packings, size_t first_stored);

  /// A tensor's row-major elements: where they lie in the file if possible, and else a copy.
  struct Elements {
    std::optional<std::string_view> in_file;
    std::string copy;

    std::string_view bytes() const { return in_file.value_or(copy); }
  };

  Elements elements_of(size_t stored) const;

 private:
  void drop_pages(const Elements& elements) const;
  void compile_missing_recipes(const std::vector<Packing>& packings);
  std::vector<std::string> run(const Packing& packing, size_t first_stored);

  const pt2::Archive& archive_;
  const MappedFile& file_;
  ModelWriter& writer_;
  std::map<size_t, uint32_t> plain_;
  std::map<std::pair<std::string, std::vector<size_t>>, std::vector<uint32_t>> packed_;
  std::map<std::string, Recipe> recipes_;
};

}  // namespace fusee
