#pragma once

#include "generate/engine.h"

namespace fusee::generate {

/// A job's `draft` from a smaller model with the same tokens. Its kept prefixes spare it the sequence's start.
decltype(Job::draft) drafts_of(std::shared_ptr<Engine> assistant);

}  // namespace fusee::generate
