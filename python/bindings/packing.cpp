// Packs a model's frozen weights, into tensors of bytes.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>

#include "bindings.h"
#include "compile/recipes.h"
#include "core/counters.h"
#include "core/error.h"
#include "core/log.h"
#include "pytorch.h"
#include "runner.h"

namespace nb = nanobind;

namespace fusee {
namespace {

constexpr int64_t cache_line = 64;

/// A recipe's text, and its weights.
using Job = std::pair<std::string, nb::tuple>;

int64_t bytes_of(const Type& type) { return product(type.sizes).constant() * byte_size(type.dtype); }

/// Straight from the system, so that freeing it gives it back.
nb::object huge_pages(int64_t bytes) {
  const nb::object memory = nb::module_::import_("mmap").attr("mmap")(-1, bytes, MAP_PRIVATE | MAP_ANONYMOUS);
  const nb::module_ torch = nb::module_::import_("torch");
  nb::object tensor = torch.attr("frombuffer")(memory, nb::arg("dtype") = torch.attr("uint8"));
  // It fails harmlessly in a kernel that was built without them.
  madvise(PyTorch::address(tensor), bytes, MADV_HUGEPAGE);
  return tensor;
}

/// The results of each recipe. On the host they share huge pages, with the matrices first and in the order of their
/// use, so that prefetching runs on from one into the next.
std::vector<nb::list> allocate(const std::vector<const Recipe*>& recipes, nb::handle place) {
  const nb::module_ torch = nb::module_::import_("torch");
  const auto span_of = [](const Type& type) { return (bytes_of(type) + cache_line - 1) / cache_line * cache_line; };
  int64_t total = 0;
  size_t most_parts = 0;
  for (const Recipe* recipe : recipes) {
    most_parts = std::max(most_parts, recipe->results.size());
    for (const Type& type : recipe->results) total += span_of(type);
  }
  const bool is_host = nb::cast<std::string>(place.attr("type")) == "cpu";
  const nb::object shared = is_host ? huge_pages(std::max(total, cache_line)) : nb::object();
  std::vector<nb::list> results(recipes.size());
  int64_t offset = 0;
  for (size_t part = 0; part < most_parts; ++part)
    for (size_t job = 0; job < recipes.size(); ++job) {
      if (part >= recipes[job]->results.size()) continue;
      const Type& type = recipes[job]->results[part];
      results[job].append(is_host ? shared.attr("narrow")(0, offset, bytes_of(type))
                                  : torch.attr("empty")(bytes_of(type), nb::arg("dtype") = torch.attr("uint8"),
                                                        nb::arg("device") = place));
      offset += span_of(type);
    }
  return results;
}

/// A tuple of results for each job, or None if a weight is not laid out as it was traced.
nb::object pack(const std::vector<Job>& jobs, const CompileOptions& options, const nb::list& dtypes, Device* device) {
  Stopwatch stopwatch;
  std::vector<std::string> texts;
  for (const auto& [text, weights] : jobs)
    if (std::ranges::count(texts, text) == 0) texts.push_back(text);
  std::vector<Recipe> compiled;
  {
    const WithoutGil unlocked;
    compiled = compile_recipes(texts, options);
  }
  std::vector<const Recipe*> recipes;
  for (const auto& [text, weights] : jobs) recipes.push_back(&compiled[std::ranges::find(texts, text) - texts.begin()]);
  const std::vector<nb::list> results = allocate(recipes, jobs.at(0).second[0].attr("device"));

  // One recipe at a time, since each keeps the memory of its temporaries.
  for (const Recipe& recipe : compiled) {
    std::vector<std::pair<nb::tuple, nb::tuple>> uses;
    for (size_t job = 0; job < jobs.size(); ++job)
      if (recipes[job] == &recipe) uses.emplace_back(jobs[job].second, nb::tuple(results[job]));
    if (!run_on_tensors(recipe, uses, dtypes, device)) return nb::none();
  }
  nb::list packed;
  for (size_t job = 0; job < jobs.size(); ++job) {
    packed.append(nb::tuple(results[job]));
    for (const Type& type : recipes[job]->results) counter("packed_bytes") += static_cast<double>(bytes_of(type));
  }
  log_line(fmt::format("packed {} weights in {:.1f} ms", jobs.size(), 1e3 * stopwatch.lap()));
  return packed;
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("pack", pack, nb::arg("jobs"), nb::arg("options"), nb::arg("dtypes"), nb::arg("device").none());
}

}  // namespace fusee
