// As numpy.lib.format describes it: a magic word, a version, a length, a dict in Python's syntax, and the elements.

#include <algorithm>
#include <charconv>
#include <cstring>

#include "core/error.h"
#include "runtime/places.h"
#include "runtime/strided.h"
#include "tensor_files/formats.h"

namespace fusee {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
/// In the order of DType.
constexpr std::string_view type_codes[] = {"b1", "u1", "i1", "i2", "i4", "i8", "u2", "u4", "u8",
                                           "",   "",   "f2", "",   "f4", "f8", "c8", "c16"};

std::string_view after(std::string_view text, std::string_view skipped) {
  return text.substr(std::min(text.find_first_not_of(skipped), text.size()));
}

/// From the key's value to the end of the header.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t start = header.find(key);
  require<BadFile>(start != std::string_view::npos, "its header lacks '{}'", key);
  return after(after(header.substr(start + key.size()), "'\" "), ": ");
}

std::vector<int64_t> parse_shape(std::string_view text) {
  require<BadFile>(text.starts_with('('), "its shape is no tuple");
  std::vector<int64_t> sizes;
  // Python 2 wrote an L after long integers.
  for (text = after(text.substr(1), " "); !text.starts_with(')'); text = after(text, "L, ")) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), sizes.emplace_back());
    require<BadFile>(error == std::errc() && sizes.size() <= most_dimensions, "its shape is not up to {} integers",
                     most_dimensions);
    text.remove_prefix(end - text.data());
  }
  return sizes;
}

std::string_view take_header(std::string_view& bytes) {
  require<BadFile>(bytes.starts_with(magic) && bytes.size() >= magic.size() + 6, "it does not begin as an array does");
  const int version = static_cast<unsigned char>(bytes[magic.size()]);
  require<BadFile>(version >= 1 && version <= 3, "it has version {} of NumPy's format, but Fusee reads up to 3",
                   version);
  const size_t width = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + magic.size() + 2, width);
  bytes.remove_prefix(magic.size() + 2 + width);
  require<BadFile>(length <= bytes.size(), "it is cut off in its header");
  return std::exchange(bytes, bytes.substr(length)).substr(0, length);
}

}  // namespace

bool numpy_has(DType dtype) { return !type_codes[static_cast<size_t>(dtype)].empty(); }

NamedTensor parse_npy(std::string_view bytes) {
  const std::string_view header = take_header(bytes);
  std::string_view type = after(value_of(header, "descr"), "'\"");
  require<BadFile>(!type.starts_with('['), "it holds records, not numbers");
  type = type.substr(0, type.find_first_of("'\""));
  require<BadFile>(type != "|O", "it holds pickled objects, as a ragged list or a dict becomes, and not numbers");
  const auto* code = std::ranges::find(type_codes, after(type, "<>|="));
  require<BadFile>(code != std::end(type_codes) && !code->empty(), "it has the dtype {}, which Fusee lacks",
                   type.substr(0, 20));

  NamedTensor tensor{"", static_cast<DType>(code - type_codes), parse_shape(value_of(header, "shape"))};
  const std::optional<size_t> size = checked_bytes(tensor.dtype, tensor.sizes);
  require<BadFile>(size && *size <= bytes.size(), "it is cut off: its {} bytes of elements are too few for its shape",
                   bytes.size());
  require<BadFile>(*size == bytes.size(), "it has {} bytes after its array. For several arrays, use numpy.savez",
                   bytes.size() - *size);
  tensor.bytes = bytes;
  if (value_of(header, "fortran_order").starts_with("True")) {
    TensorView stored =
        row_major_view(const_cast<char*>(bytes.data()), tensor.dtype, {tensor.sizes.rbegin(), tensor.sizes.rend()});
    std::ranges::reverse(stored.sizes);
    std::ranges::reverse(stored.strides);
    copy_elements(stored, tensor.view());
  }
  if (const int64_t width = byte_size(part_type(tensor.dtype)); type.starts_with('>'))
    for (auto part = tensor.bytes.begin(); part != tensor.bytes.end(); part += width) std::reverse(part, part + width);
  return tensor;
}

std::string npy_header(const NamedTensor& tensor) {
  std::string shape;
  for (int64_t size : tensor.sizes) shape += fmt::format("{}, ", size);
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                  byte_size(tensor.dtype) == 1 ? '|' : '<', type_codes[static_cast<size_t>(tensor.dtype)], shape);
  constexpr size_t start = magic.size() + 4;
  constexpr size_t alignment = 64;
  text.resize(padded(std::ssize(text) + start + 1, alignment) - start, ' ');
  text.back() = '\n';
  return std::string(magic) +
         std::string{1, 0, static_cast<char>(text.size() & 255), static_cast<char>(text.size() >> 8)} + text;
}

}  // namespace fusee
