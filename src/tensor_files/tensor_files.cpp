#include "tensor_files/tensor_files.h"

#include <algorithm>

#include "core/error.h"
#include "format/files.h"
#include "runtime/strided.h"
#include "tensor_files/formats.h"
#include "tensor_files/zip_archive.h"

namespace fusee {
namespace {

constexpr std::string_view npy_suffix = ".npy";

NamedTensors parse_npz(std::string_view bytes) {
  const ZipArchive zip(bytes);
  NamedTensors tensors;
  for (const std::string& entry : zip.names()) {
    require<BadFile>(entry.ends_with(npy_suffix), "its entry {} is not an array", entry);
    try {
      tensors.push_back(parse_npy(zip.read(entry)));
    } catch (const BadFile& error) {
      fail<BadFile>("in {}, {}", entry, error.what());
    }
    tensors.back().name = entry.substr(0, entry.size() - npy_suffix.size());
  }
  return tensors;
}

std::string format_of(const std::filesystem::path& path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return extension;
}

}  // namespace

TensorView NamedTensor::view() { return row_major_view(bytes.data(), dtype, sizes); }

NamedTensors parse_tensors(std::string_view bytes, const std::string& name) {
  const std::string_view kind = guess_kind(bytes);
  try {
    if (kind == "a NumPy array") return {parse_npy(bytes)};
    if (kind == "a NumPy archive" || bytes.starts_with("PK\5\6")) return parse_npz(bytes);
    if (kind == "a safetensors file") return parse_safetensors(bytes);
  } catch (const BadFile& error) {
    fail<BadFile>("fusee: cannot read {}: {}.", name, error.what());
  }
  fail<BadFile>("fusee: {} is {}{}not a file of tensors. Save them with safetensors, numpy.save or numpy.savez.", name,
                kind, kind.empty() ? "" : ", ");
}

NamedTensors read_tensors(const std::filesystem::path& path) { return parse_tensors(MappedFile(path).bytes(), path); }

void check_writable(const std::filesystem::path& path, const std::vector<DType>& dtypes) {
  const std::string format = format_of(path);
  require<BadInput>(format != ".safetensors" || std::ranges::count(dtypes, DType::c128) == 0,
                    "fusee: {} cannot hold a tensor of c128, which safetensors lacks. Use .npz.", path.string());
  if (format == ".safetensors") return;
  require<BadInput>(format == ".npz" || format == npy_suffix,
                    "fusee: the name {} must end in .safetensors, .npz or .npy.", path.string());
  require<BadInput>(format == ".npz" || dtypes.size() == 1,
                    "fusee: {} can hold one tensor, but there are {}. Use .safetensors or .npz.", path.string(),
                    dtypes.size());
  for (const DType dtype : dtypes)
    require<BadInput>(numpy_has(dtype), "fusee: {} cannot hold a tensor of {}, which NumPy lacks. Use .safetensors.",
                      path.string(), name_of(dtype));
}

void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  NewFile file(path);
  if (format_of(path) == ".npz") {
    std::vector<std::pair<std::string, std::string>> entries;
    for (const NamedTensor& tensor : tensors)
      entries.emplace_back(tensor.name + std::string(npy_suffix), npy_header(tensor) + tensor.bytes);
    write_zip(file.unfinished_path(), entries);
  } else if (format_of(path) == npy_suffix) {
    file.append(npy_header(tensors.at(0)));
    file.append(tensors[0].bytes);
  } else {
    write_safetensors(file, tensors);
  }
  file.finish();
}

}  // namespace fusee
