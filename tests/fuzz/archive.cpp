// The JSON of a `.pt2`, from parsing to recording: an array of the graph, the weights' list and the constants' list.

#include <random>

#include "import/importer.h"
#include "tensor_files/json.h"

using namespace fusee;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

using Members = std::vector<std::pair<std::string, Json*>>;

void list_members(Json& value, const std::string& key, int depth, Members& members) {
  members.emplace_back(key, &value);
  if (!value.is_structured() || depth > 40) return;
  for (const auto& item : value.items())
    list_members(item.value(), value.is_object() ? item.key() : key + "[]", depth + 1, members);
}

}  // namespace

/// Changed bytes seldom stay JSON, so most changes put a number or a like member in the place of another.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  Json all = Json::parse(data, data + size, nullptr, false);
  if (random() % 8 == 0 || !all.is_array()) return LLVMFuzzerMutate(data, size, most);
  Members members;
  list_members(all, "", 0, members);
  const auto [key, value] = members[random() % members.size()];
  constexpr int64_t numbers[] = {-9, -2, -1, 0, 1, 2, 3, 5, 64, INT32_MAX, INT64_MAX, INT64_MIN};
  if (value->is_number()) {
    *value = numbers[random() % std::size(numbers)];
  } else if (value->is_array() && !value->empty() && random() % 2 == 0) {
    value->erase(random() % value->size());
  } else {
    std::erase_if(members, [&, &key = key](const auto& other) { return other.first != key; });
    *value = Json(*members[random() % members.size()].second);
  }
  const std::string text = all.dump();
  return text.size() <= most ? text.copy(reinterpret_cast<char*>(data), most) : size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  const Json all = Json::parse(data, data + size, [](int depth, auto, auto&) { return depth < 100; }, false);
  if (!all.is_array() || all.size() != 3) return 0;
  const auto read = [&](const std::string& entry) {
    return all[entry.starts_with("models") ? 0 : entry.starts_with("data/weights") ? 1 : 2].dump();
  };
  const pt2::Program program = pt2::read_program("model", {read, [](const std::string&) { return uint64_t{4096}; }});
  const pt2::Signature signature = pt2::signature_of(program);
  std::vector<int64_t> examples;
  for (const SizeRange& range : signature.interface.sizes) examples.push_back(range.example);
  const auto zeros = [](const pt2::StoredTensor& tensor) {
    return empty_tensor({tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}}).bytes();
  };
  pt2::CustomOperators custom;
  pt2::record(program, zeros, signature, examples, custom);
  return 0;
} catch (const Error&) {
  return 0;
}
