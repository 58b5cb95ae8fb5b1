#include "format/tables.h"

#include <algorithm>

namespace fusee {
namespace {

static_assert(static_cast<int>(DType::c128) == stored::DType_c128 && static_cast<int>(Atom::Kind::floordiv) == 2 &&
                  static_cast<int>(Atom::Kind::max) == 5,
              "files hold these numbers");

/// How many factors it may take to evaluate one expression. That also bounds its depth.
constexpr int64_t most_factors = 100'000;
constexpr int most_depth = 200;

}  // namespace

uint32_t TableWriter::size(const Sym& size) {
  const uint64_t hash = size.hash();
  for (auto [entry, end] = numbers_.equal_range(hash); entry != end; ++entry)
    if (entry->second.first == size) return entry->second.second;
  std::vector<int64_t> words{size.constant(), std::ssize(size.terms())};
  for (const Term& term : size.terms()) {
    words.insert(words.end(), {term.coefficient, std::ssize(term.factors)});
    for (const AtomPtr& atom : term.factors) {
      const auto kind = static_cast<int64_t>(atom->kind);
      if (atom->is_symbol()) {
        words.insert(words.end(), {kind, atom->id, atom->lowest, atom->hint});
      } else {
        words.insert(words.end(), {kind, this->size(atom->a), this->size(atom->b), 0});
      }
    }
  }
  words_.insert(words_.end(), words.begin(), words.end());
  return numbers_.emplace(hash, std::pair(size, numbers_.size()))->second.second;
}

flatbuffers::Offset<flatbuffers::Vector<uint32_t>> TableWriter::shape(const Shape& shape) {
  return tables(shape, [&](const Sym& item) { return size(item); });
}

flatbuffers::Offset<stored::Type> TableWriter::type(const Type& type) {
  return stored::CreateType(out, static_cast<stored::DType>(type.dtype), shape(type.sizes));
}

flatbuffers::Offset<flatbuffers::Vector<uint8_t>> TableWriter::bytes(const std::vector<std::byte>& bytes) {
  return out.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
}

flatbuffers::Offset<stored::Expressions> TableWriter::expressions() {
  return stored::CreateExpressions(out, out.CreateVector(words_));
}

void require_intact(bool condition, std::string_view what) { require<BadFile>(condition, "{}", what); }

TableReader::TableReader(const stored::Expressions& expressions, size_t bytes, int64_t size_count)
    : bytes_left_(bytes) {
  const std::vector<int64_t> words = list(expressions.words(), [](int64_t word) { return word; });
  size_t position = 0;
  const auto next = [&] {
    require_intact(position < words.size(), "an expression is cut off");
    return words[position++];
  };
  struct Cost {
    int64_t factors = 0;
    int depth = 0;
  };
  std::vector<Cost> costs;
  const auto factor = [&](Cost& cost) {
    const int64_t kind = next();
    const int64_t a = next();
    const int64_t b = next();
    const int64_t hint = next();
    ++cost.factors;
    if (kind == 0) {
      require_intact(a >= 0 && a < size_count, "an expression names a missing size");
      return Sym::size(static_cast<int>(a), b, hint);
    }
    require_intact(kind >= 2 && kind <= 5 && std::min(a, b) >= 0 && std::max(a, b) < std::ssize(sizes_),
                   "an expression has an unknown part");
    cost.factors += costs[a].factors + costs[b].factors;
    cost.depth = std::max({cost.depth, costs[a].depth + 1, costs[b].depth + 1});
    require_intact(cost.factors <= most_factors && cost.depth <= most_depth, "an expression is too large");
    return opaque(static_cast<Atom::Kind>(kind), sizes_[a], sizes_[b]);
  };
  while (position < words.size()) {
    const int64_t constant = next();
    std::vector<Term> terms;
    Cost cost;
    for (int64_t count = next(); count > 0; --count) {
      Term& term = terms.emplace_back(Term{next(), {}});
      for (int64_t factors = next(); factors > 0; --factors) term.factors.push_back(factor(cost).terms()[0].factors[0]);
      std::ranges::sort(term.factors, {}, &Atom::hash);
    }
    sizes_.emplace_back(constant, std::move(terms));
    costs.push_back(cost);
  }
}

void TableReader::spend(size_t bytes) {
  require_intact(bytes <= bytes_left_, "its tables overlap");
  bytes_left_ -= bytes;
}

const Sym& TableReader::size(uint32_t number) const {
  require_intact(number < sizes_.size(), "a table names a missing expression");
  return sizes_[number];
}

Shape TableReader::shape(const flatbuffers::Vector<uint32_t>* numbers) {
  return list(numbers, [&](uint32_t number) { return size(number); });
}

Type TableReader::type(const stored::Type* type) { return {choice(type->dtype(), DType::c128), shape(type->sizes())}; }

std::string TableReader::text(const flatbuffers::String* text) {
  if (text == nullptr) return "";
  spend(text->size());
  return text->str();
}

std::vector<std::byte> TableReader::bytes(const flatbuffers::Vector<uint8_t>* bytes) {
  if (bytes == nullptr) return {};
  spend(bytes->size());
  const auto* first = reinterpret_cast<const std::byte*>(bytes->data());
  return {first, first + bytes->size()};
}

}  // namespace fusee
