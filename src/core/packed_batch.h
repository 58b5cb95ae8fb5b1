#pragma once

#include "core/sym.h"

namespace fusee {

/// How many tokens a padded batch has, and how many of them are computed, which depends on data.
struct PackedBatch {
  Sym padded;
  Sym packed;
};

}  // namespace fusee
