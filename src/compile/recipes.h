// The programs that pack weights.
#pragma once

#include "compile/compile.h"
#include "core/function_ref.h"
#include "runtime/cpu/scheduler.h"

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

/// On a CPU, a large recipe takes several runs, so that its temporaries stay small, and recipes that differ only in
/// their tables, as those of calibrated layers do, are compiled once.
std::vector<Recipe> compile_recipes(const std::vector<std::string>& texts, const CompileOptions& options);

/// Runs a recipe for the CPU, and returns its results.
std::vector<std::string> run_recipe(const Recipe& recipe, std::span<void* const> weights, const Team& team,
                                    FunctionRef<void()> after_each_run);

}  // namespace fusee
