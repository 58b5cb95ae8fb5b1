// Eight bytes give the length of a JSON object, which says where each tensor lies in the rest.

#include <algorithm>
#include <cstring>

#include "runtime/places.h"
#include "runtime/strided.h"
#include "tensor_files/formats.h"
#include "tensor_files/json.h"

namespace fusee {
namespace {

/// In the order of DType. The format lacks the last one, c128.
constexpr std::string_view dtype_names[] = {"BOOL", "U8",      "I8",      "I16", "I32",  "I64", "U16", "U32",
                                            "U64",  "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64", "C64"};
/// The format's own limit.
constexpr uint64_t most_header_bytes = 100'000'000;

NamedTensor parse_entry(const std::string& name, const Json& entry, std::string_view data) {
  const auto* dtype = std::ranges::find(dtype_names, text_in(entry.at("dtype")));
  require<BadFile>(dtype != std::end(dtype_names), "'{}' has the dtype {}, which Fusee lacks", name,
                   text_in(entry.at("dtype")));
  NamedTensor tensor{name, static_cast<DType>(dtype - dtype_names)};
  require<BadFile>(entry.at("shape").size() <= most_dimensions, "'{}' has more than {} dimensions", name,
                   most_dimensions);
  for (const Json& size : items_of(entry.at("shape"))) tensor.sizes.push_back(integer_in(size));
  const int64_t start = integer_in(entry.at("data_offsets").at(0));
  const int64_t end = integer_in(entry.at("data_offsets").at(1));
  require<BadFile>(start >= 0 && start <= end && end <= std::ssize(data), "it is cut off in '{}'", name);
  require<BadFile>(checked_bytes(tensor.dtype, tensor.sizes) == static_cast<size_t>(end - start),
                   "the shape of '{}' does not fit its {} bytes", name, end - start);
  tensor.bytes = data.substr(start, end - start);
  return tensor;
}

}  // namespace

NamedTensors parse_safetensors(std::string_view bytes) try {
  uint64_t length = 0;
  require<BadFile>(bytes.size() >= sizeof length, "it is cut off in its header");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  require<BadFile>(length <= most_header_bytes, "its header has more than {} bytes", most_header_bytes);
  require<BadFile>(length <= bytes.size(), "it is cut off in its header");
  const Json header = Json::parse(bytes.substr(0, length));
  bytes.remove_prefix(length);
  NamedTensors tensors;
  size_t total = 0;
  for (const auto& [name, entry] : members_of(header)) {
    if (name == "__metadata__") continue;
    total += tensors.emplace_back(parse_entry(name, entry, bytes)).bytes.size();
    require<BadFile>(total <= bytes.size(), "its tensors overlap");
  }
  return tensors;
} catch (const Json::exception& error) {
  fail<BadFile>("its header is not that of safetensors ({})", reason_of(error));
}

void write_safetensors(NewFile& file, const NamedTensors& tensors) {
  // The format allows no padding between tensors, so the widest elements go first.
  std::vector<std::reference_wrapper<const NamedTensor>> order(tensors.begin(), tensors.end());
  std::ranges::stable_sort(order, std::greater(), [](const NamedTensor& tensor) { return byte_size(tensor.dtype); });
  Json entries = Json::object();
  size_t offset = 0;
  for (const NamedTensor& tensor : order) {
    entries[tensor.name] = {{"dtype", dtype_names[static_cast<size_t>(tensor.dtype)]},
                            {"shape", tensor.sizes},
                            {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = entries.dump();
  const uint64_t length = padded(std::ssize(text), sizeof length);
  text.resize(length, ' ');
  file.append(std::string(reinterpret_cast<const char*>(&length), sizeof length) + text);
  for (const NamedTensor& tensor : order) file.append(tensor.bytes);
}

}  // namespace fusee
