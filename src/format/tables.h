// What writing and reading all the tables of fusee.fbs have in common.
#pragma once

#include <unordered_map>

#include "core/error.h"
#include "core/shape.h"
#include "fusee_generated.h"

namespace fusee {

class TableWriter {
 public:
  /// The number of the expression.
  uint32_t size(const Sym& size);
  flatbuffers::Offset<flatbuffers::Vector<uint32_t>> shape(const Shape& shape);
  flatbuffers::Offset<stored::Type> type(const Type& type);
  flatbuffers::Offset<flatbuffers::String> text(const std::string& text) { return out.CreateString(text); }
  flatbuffers::Offset<flatbuffers::Vector<uint8_t>> bytes(const std::vector<std::byte>& bytes);
  /// All that `size` has been given, so this comes last.
  flatbuffers::Offset<stored::Expressions> expressions();

  template <class Item, class Convert>
  auto tables(const std::vector<Item>& items, Convert convert) {
    return out.CreateVector(converted(items, convert));
  }
  template <class Item, class Convert>
  auto structs(const std::vector<Item>& items, Convert convert) {
    return out.CreateVectorOfStructs(converted(items, convert));
  }
  template <class Root>
  std::string finish(flatbuffers::Offset<Root> root) {
    out.Finish(root);
    return {reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize()};
  }

  flatbuffers::FlatBufferBuilder out;

 private:
  template <class Item, class Convert>
  static auto converted(const std::vector<Item>& items, Convert convert) {
    std::vector<decltype(convert(items[0]))> results;
    results.reserve(items.size());
    for (const Item& item : items) results.push_back(convert(item));
    return results;
  }

  std::vector<int64_t> words_;
  std::unordered_multimap<uint64_t, std::pair<Sym, uint32_t>> numbers_;
};

/// Throws BadFile unless the condition holds.
void require_intact(bool condition, std::string_view what);

/// Checks each offset in `bytes`, which must be aligned to 8.
template <class Root>
const Root& verified_root(std::string_view bytes) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  require_intact(bytes.size() < FLATBUFFERS_MAX_BUFFER_SIZE, "a table is too large");
  constexpr int most_depth = 16;
  flatbuffers::Verifier verifier(data, bytes.size(), most_depth, bytes.size() / sizeof(uint32_t));
  require_intact(verifier.VerifyBuffer<Root>(), "a table points outside itself");
  return *flatbuffers::GetRoot<Root>(data);
}

/// Tables may share their contents, so it refuses to read more than the `bytes` that they have in all.
class TableReader {
 public:
  TableReader(const stored::Expressions& expressions, size_t bytes, int64_t size_count);

  const Sym& size(uint32_t number) const;
  Shape shape(const flatbuffers::Vector<uint32_t>* numbers);
  Type type(const stored::Type* type);
  std::string text(const flatbuffers::String* text);
  std::vector<std::byte> bytes(const flatbuffers::Vector<uint8_t>* bytes);
  const std::vector<Sym>& sizes() const { return sizes_; }

  template <class Enum>
  static Enum choice(uint8_t number, Enum last) {
    require_intact(number <= static_cast<uint8_t>(last), "a table has an unknown kind");
    return static_cast<Enum>(number);
  }

  template <class Item, class Convert>
  auto list(const flatbuffers::Vector<Item>* items, Convert convert) {
    std::vector<decltype(convert(items->Get(0)))> results;
    if (items == nullptr) return results;
    // FlatBuffers checks the alignment of a vector's length, but not that of its items.
    constexpr size_t alignment = std::is_pointer_v<Item> ? alignof(std::remove_pointer_t<Item>) : alignof(Item);
    require_intact(items->size() == 0 || reinterpret_cast<uintptr_t>(items->Data()) % alignment == 0,
                   "a list is not aligned");
    spend(items->size() * sizeof(uint32_t));
    results.reserve(items->size());
    for (uint32_t i = 0; i < items->size(); ++i) results.push_back(convert(items->Get(i)));
    return results;
  }

 private:
  void spend(size_t bytes);

  size_t bytes_left_;
  std::vector<Sym> sizes_;
};

}  // namespace fusee
