#include "package/weights.h"

#include <algorithm>

#include "compile/compile.h"
#include "runtime/processor.h"

namespace fusee {

uint32_t Weights::plain(size_t stored) {
  if (!plain_.contains(stored)) plain_.emplace(stored, writer_.add(archive_.read(archive_.program().stored[stored])));
  return plain_.at(stored);
}

StateTensor Weights::state(size_t stored) {
  const pt2::StoredTensor& tensor = archive_.program().stored[stored];
  for (const pt2::StoredTensor& other : archive_.program().stored)
    require<Unsupported>(&other == &tensor || other.entry != tensor.entry || std::ranges::count(other.sizes, 0) > 0,
                         "it writes '{}', which shares its storage with '{}'. Clone one of them", tensor.name,
                         other.name);
  const std::string bytes = archive_.read(tensor);
  const bool is_zero = bytes.find_first_not_of('\0') == std::string::npos;
  return {tensor.name,
          {tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}},
          is_zero ? std::nullopt : std::optional(writer_.add(bytes))};
}

std::vector<std::string> Weights::run(const Packing& packing, size_t first_stored) {
  if (!recipes_.contains(packing.recipe)) recipes_.try_emplace(packing.recipe, compile_recipe(packing.recipe, {}));
  const Executable& recipe = recipes_.at(packing.recipe);
  std::vector<std::string> sources;
  std::vector<std::string> results;
  for (size_t source : packing.sources)
    sources.push_back(archive_.read(archive_.program().stored.at(source - first_stored)));
  for (const BufferView& output : recipe.program().outputs)
    results.emplace_back(product(output.type.sizes).constant() * byte_size(output.type.dtype), '\0');
  const auto addresses = [](std::vector<std::string>& all) {
    std::vector<void*> found;
    for (std::string& bytes : all) found.push_back(bytes.data());
    return found;
  };
  recipe.run({.inputs = addresses(sources), .outputs = addresses(results), .team = {.threads = usable_cores()}});
  return results;
}

std::vector<uint32_t> Weights::packed(const std::vector<Packing>& packings, size_t first_stored) {
  // The matrices come first, in the order of their use, so that fetching ahead runs on from one into the next.
  std::vector<std::pair<std::vector<uint32_t>*, std::string>> scales;
  for (const Packing& packing : packings) {
    std::vector<uint32_t>& blobs = packed_[{packing.recipe, packing.sources}];
    if (!blobs.empty()) continue;
    std::vector<std::string> parts = run(packing, first_stored);
    blobs.push_back(writer_.add(parts.at(0)));
    for (size_t part = 1; part < parts.size(); ++part) scales.emplace_back(&blobs, std::move(parts[part]));
  }
  for (const auto& [blobs, bytes] : scales) blobs->push_back(writer_.add(bytes));
  std::vector<uint32_t> all;
  for (const Packing& packing : packings)
    std::ranges::copy(packed_.at({packing.recipe, packing.sources}), std::back_inserter(all));
  return all;
}

}  // namespace fusee
