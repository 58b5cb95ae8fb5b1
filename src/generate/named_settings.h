// Settings as names and numbers, which is how they come from Python, from C and from a file.
#pragma once

#include <string>

#include "generate/settings.h"

namespace fusee::generate {

/// Without values, the setting is off. A switch is 0 or 1, and `early_stopping` is 2 for "never". In `bad_words_ids`,
/// -1 follows each word. In `sequence_bias`, -1 and the bias follow each list of tokens.
struct NamedSetting {
  std::string name;
  std::vector<double> values;
};

/// A later one overrides an earlier one. Throws BadInput for an unknown name, or values of a wrong kind.
Settings settings_from(std::span<const NamedSetting> named);

}  // namespace fusee::generate
