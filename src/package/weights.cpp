#include "package/weights.h"

#include <algorithm>

#include "runtime/cpu/processor.h"

namespace fusee {

Weights::Elements Weights::elements_of(size_t stored) const {
  const pt2::StoredTensor& tensor = archive_.program().stored.at(stored);
  Elements elements{archive_.find_in_place(tensor, [&](std::string_view part) { file_.drop_pages(part); })};
  if (!elements.in_file) {
    elements.copy = archive_.read(tensor);
    file_.drop_pages(file_.bytes());
  }
  return elements;
}

void Weights::drop_pages(const Elements& elements) const {
  if (elements.in_file) file_.drop_pages(*elements.in_file);
}

uint32_t Weights::plain(size_t stored) {
  if (!plain_.contains(stored)) {
    const Elements elements = elements_of(stored);
    plain_.emplace(stored, writer_.add(elements.bytes()));
    drop_pages(elements);
  }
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
  std::vector<Elements> sources;
  for (size_t source : packing.sources) sources.push_back(elements_of(source - first_stored));
  std::vector<void*> inputs;
  for (const Elements& source : sources) inputs.push_back(const_cast<char*>(source.bytes().data()));
  return run_recipe(recipes_.at(packing.recipe), inputs, {.threads = usable_cores()}, [&] {
    for (const Elements& source : sources) drop_pages(source);
  });
}

void Weights::compile_missing_recipes(const std::vector<Packing>& packings) {
  std::vector<std::string> texts;
  for (const Packing& packing : packings)
    if (!recipes_.contains(packing.recipe)) texts.push_back(packing.recipe);
  std::vector<Recipe> compiled = compile_recipes(texts, {});
  for (size_t i = 0; i < texts.size(); ++i) recipes_.try_emplace(texts[i], std::move(compiled[i]));
}

std::vector<uint32_t> Weights::packed(const std::vector<Packing>& packings, size_t first_stored) {
  compile_missing_recipes(packings);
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
