#include "import/archive.h"

#include <algorithm>

#include "core/join.h"
#include "format/files.h"
#include "runtime/strided.h"

namespace fusee::pt2 {
namespace {

constexpr std::string_view how_to_export =
    "Make one with torch.export.save(torch.export.export(model, args), \"model.pt2\").";

[[noreturn]] void refuse_other_kind(const std::string& name, std::string_view kind) {
  if (kind == "a .fusee file") fail<BadFile>("fusee: {} is a .fusee file, which is compiled already.", name);
  fail<BadFile>(
      "fusee: {} is {}{}not a .pt2 archive. {}{}", name, kind, kind.empty() ? "" : ", ",
      kind.starts_with("a torch.save") || kind.starts_with("an ONNX") ? "Fusee needs the model in PyTorch. " : "",
      how_to_export);
}

/// The one program in the folder, or the one that is called "model".
std::string model_in(const ZipArchive& zip, const std::string& folder) {
  const std::string start = folder + "models/";
  constexpr std::string_view end = ".json";
  std::vector<std::string> models;
  for (const std::string& name : zip.names())
    if (name.starts_with(start) && name.ends_with(end))
      models.push_back(name.substr(start.size(), name.size() - start.size() - end.size()));
  if (std::ranges::count(models, "model") > 0) return "model";
  require<Unsupported>(!models.empty(), "it holds no exported program. If AOTInductor made it, use torch.export.save");
  require<Unsupported>(models.size() == 1, "it holds several programs: {}. Save each by itself", join(models));
  return models[0];
}

}  // namespace

Archive::Archive(std::string_view bytes, std::string name) : name_(std::move(name)) {
  const std::string_view kind = guess_kind(bytes);
  if (!bytes.starts_with("PK") || kind == "a torch.save checkpoint") refuse_other_kind(name_, kind);
  blaming([&] { zip_.emplace(bytes); });
  const auto marker = std::ranges::find_if(zip_->names(), [](const std::string& entry) {
    return entry == "archive_format" || entry.ends_with("/archive_format");
  });
  if (marker == zip_->names().end()) {
    require<Unsupported>(!zip_->has("serialized_exported_program.json"),
                         "fusee: {} is from a PyTorch before 2.8. Export it again with PyTorch 2.11 or later.", name_);
    const auto is_pickle = [](const std::string& entry) { return entry.ends_with("/data.pkl"); };
    refuse_other_kind(name_, std::ranges::any_of(zip_->names(), is_pickle) ? "a torch.save or TorchScript file"
                             : kind == "a NumPy archive"                   ? kind
                                                                           : "a zip archive");
  }
  const std::string folder = marker->substr(0, marker->rfind('/') + 1);
  const auto read = [&](const std::string& entry) { return zip_->read(folder + entry); };
  const auto size = [&](const std::string& entry) { return zip_->size(folder + entry); };
  blaming([&] {
    require<Unsupported>(read("archive_version") == "0", "it has a later version of the archive. Upgrade Fusee");
    require<Unsupported>(!zip_->has(folder + "byteorder") || read("byteorder") == "little",
                         "it is from a big-endian machine");
    const std::string model = model_in(*zip_, folder);
    require<Unsupported>(!zip_->has(fmt::format("{}data/weights/{}.pt", folder, model)),
                         "its weights are pickled, and Fusee never unpickles. Export it with PyTorch 2.11 or later");
    program_ = read_program(model, {read, size});
  });
  for (StoredTensor& tensor : program_.stored) tensor.entry.insert(0, folder);
}

void Archive::blaming(FunctionRef<void()> work) const {
  const auto is_worded = [](const Error& error) { return without_prefix(error.what()) != error.what(); };
  try {
    work();
  } catch (const Unsupported& error) {
    if (is_worded(error)) throw;
    fail<Unsupported>("fusee: {} cannot be compiled: {}.", name_, error.what());
  } catch (const Error& error) {
    if (is_worded(error)) throw;
    fail<BadFile>("fusee: {} is damaged: {}. Copy or export it again.", name_, error.what());
  }
}

std::string Archive::read(const StoredTensor& tensor) const {
  const size_t bytes = *checked_bytes(tensor.dtype, tensor.sizes);
  if (bytes == 0) return "";
  std::string entry;
  blaming([&] { entry = zip_->read(tensor.entry); });
  const TensorView stored{reinterpret_cast<std::byte*>(entry.data()) + tensor.offset * byte_size(tensor.dtype),
                          tensor.dtype, tensor.sizes, tensor.strides};
  if (bytes == entry.size() && is_row_major(stored)) return entry;
  std::string elements(bytes, '\0');
  copy_elements(stored, row_major_view(elements.data(), tensor.dtype, tensor.sizes));
  return elements;
}

std::optional<std::string_view> Archive::find_in_place(const StoredTensor& tensor,
                                                       FunctionRef<void(std::string_view)> on_checked) const {
  const size_t bytes = *checked_bytes(tensor.dtype, tensor.sizes);
  if (bytes == 0 || !is_row_major({nullptr, tensor.dtype, tensor.sizes, tensor.strides})) return std::nullopt;
  std::optional<std::string_view> entry;
  blaming([&] { entry = zip_->find_in_place(tensor.entry, on_checked); });
  const size_t element = byte_size(tensor.dtype);
  if (!entry || reinterpret_cast<uintptr_t>(entry->data()) % element != 0) return std::nullopt;
  return entry->substr(tensor.offset * element, bytes);
}

}  // namespace fusee::pt2
