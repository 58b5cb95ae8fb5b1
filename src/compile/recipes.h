// The programs that pack weights.
#pragma once

#include "compile/compile.h"

namespace fusee {

/// A packing's recipe, compiled. Each run takes the whole weights, and writes a slice of each result.
struct Recipe {
  struct Run {
    std::vector<int64_t> sizes;
    /// The bytes of each result before its slice.
    std::vector<int64_t> offsets;
  };

  Program program;
  /// They are row-major.
  std::vector<Type> results;
  std::vector<Run> runs;
};

/// The program that makes the results in one run. A recipe is Fusee's own, so the options' passes do not apply.
Program compile_whole_recipe(const std::string& text, const CompileOptions& options);

/// On a CPU, a large recipe takes several runs, so that its temporaries stay small.
Recipe compile_recipe(const std::string& text, const CompileOptions& options);
/// The same for several, on several threads.
std::vector<Recipe> compile_recipes(const std::vector<std::string>& texts, const CompileOptions& options);

}  // namespace fusee
