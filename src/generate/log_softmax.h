#pragma once

#include "generate/tokens.h"

namespace fusee::generate {

void log_softmax(Scores logits);

}  // namespace fusee::generate
