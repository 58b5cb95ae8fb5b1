#include "example_layouts.h"

#include <algorithm>

namespace fusee::python {
namespace {

/// Nothing for a number that depends on data.
using Example = std::optional<int64_t>;

Example integer_example(nb::handle number) {
  const nb::object example = example_of(number);
  return example.is_none() ? std::nullopt : Example(nb::cast<int64_t>(nb::int_(example)));
}

std::vector<Example> examples_of(nb::handle numbers) {
  std::vector<Example> examples;
  for (const nb::handle number : numbers) examples.push_back(integer_example(number));
  return examples;
}

bool has(const std::vector<Example>& examples, Example wanted) { return std::ranges::count(examples, wanted) != 0; }

struct ByteRange {
  int64_t start;
  int64_t end;

  bool operator==(const ByteRange&) const = default;
};

/// The positions of a tensor's bytes in its storage, if it has any and there are no gaps or repeats among them.
std::optional<ByteRange> dense_range(const TorchTensor& fake) {
  const std::vector<Example> sizes = examples_of(fake.sizes()), strides = examples_of(fake.strides());
  const Example start = integer_example(fake.offset());
  if (!start || has(sizes, std::nullopt) || has(strides, std::nullopt) || has(sizes, 0)) return std::nullopt;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t dim = 0; dim < sizes.size(); ++dim) dims.emplace_back(*strides[dim], *sizes[dim]);
  std::ranges::sort(dims);
  int64_t count = 1;
  for (const auto& [stride, size] : dims) {
    if (size != 1 && stride != count) return std::nullopt;
    count *= size;
  }
  return ByteRange{*start * fake.element_bytes(), (*start + count) * fake.element_bytes()};
}

}  // namespace

bool has_sizes_of(const Tensor& value, const TorchTensor& fake) {
  const std::vector<Example> sizes = examples_of(fake.sizes());
  if (has(sizes, std::nullopt)) return sizes.size() == value.sizes().size();
  return std::ranges::equal(value.sizes(), sizes, [](const Sym& own, Example size) { return own.hint() == size; });
}

bool is_expanded(const TorchTensor& fake) {
  const std::vector<Example> sizes = examples_of(fake.sizes()), strides = examples_of(fake.strides());
  if (has(sizes, 0)) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] != 1 && strides[dim] == 0) return true;
  return false;
}

bool overlap_in_part(const TorchTensor& a, const TorchTensor& b) {
  if (a.is(b)) return false;
  const std::optional<ByteRange> first = dense_range(a), second = dense_range(b);
  if (!first || !second) return false;
  if (first == second) return examples_of(a.strides()) != examples_of(b.strides());
  return first->start < second->end && second->start < first->end;
}

nb::list example_sizes(const TorchTensor& fake) {
  nb::list sizes;
  for (const nb::handle size : fake.sizes()) sizes.append(example_of(size));
  return sizes;
}

}  // namespace fusee::python
