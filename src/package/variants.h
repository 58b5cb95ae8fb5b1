#pragma once

#include "import/importer.h"

namespace fusee {

/// A recording holds only for sizes that answer its questions as its example did: whether a batch is 1, say. So a model
/// has several, and a call takes the first whose guards accept it.
struct Variants {
  Interface interface;
  std::vector<pt2::Recorded> recordings;
  /// For people: the sizes in range that have no recording.
  std::vector<std::string> notes;
};

/// Records at the export's example, and then at each of some telling sizes that nothing accepts yet.
Variants record_variants(const pt2::Archive& archive, pt2::CustomOperators& custom);

/// For an archive of a `Generation`'s step: one for a single token, one for a prompt, and one for several rows.
Variants record_steps(const pt2::Archive& archive, pt2::CustomOperators& custom);

}  // namespace fusee
