#pragma once

#include "runtime/program.h"

namespace fusee::tune {

/// One candidate for one site, as plain data and for any device. Its program holds the code or names the library, and
/// describes the tensors and the workspace. The tensors' contents are made up by whoever runs it.
struct Request {
  Program program;
  std::vector<int64_t> sizes;
  /// One for each of the program's packings.
  std::vector<Program> recipes;
  /// The inputs that the real model would have to fetch from memory at each call.
  std::vector<size_t> weights;
  /// The real model reads so many bytes of weights before it comes back to these.
  int64_t cold_bytes = 0;
  /// Whether integer inputs may be indices, and so must be 0.
  bool has_indices = false;
};

}  // namespace fusee::tune
