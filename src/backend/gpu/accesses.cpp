#include "backend/gpu/accesses.h"

#include <algorithm>
#include <bit>

#include "core/join.h"

namespace fusee::gpu {
namespace {

constexpr int word_bytes = 4;

/// Lanes that one instruction moves.
class Chunk {
 public:
  Chunk(Statements& out, const Access& access, int first, int count)
      : out_(out),
        access_(access),
        first_(first),
        count_(count),
        size_(static_cast<int>(byte_size(access.dtype))),
        words_(count * size_ / word_bytes) {}

  void load(Lanes& values) {
    const std::string_view type = type_name(access_.dtype);
    if (count_ == 1) return values.push_back(load_if(mask(0), type, "0", element(0)));
    if (is_uniform()) {
      const std::string words = load_if(mask(0), words_type(), as_words(Lanes(words_, "0u")), whole());
      for (int lane = 0; lane < count_; ++lane) values.push_back(out_.pure(type, unpacked(words, lane)));
      return;
    }
    for (int lane = 0; lane < count_; ++lane) values.push_back(out_.declare(type, "0"));
    whole_or_apart(
        [&] {
          const std::string words = out_.declare(words_type(), whole());
          for (int lane = 0; lane < count_; ++lane) out_.line("{} = {};", values[first_ + lane], unpacked(words, lane));
        },
        [&](int lane) { assign_if(mask(lane), values[first_ + lane], element(lane)); });
  }

  void store(const Lanes& values) {
    const auto one = [&](int lane) { assign_if(mask(lane), element(lane), values[first_ + lane]); };
    if (count_ == 1) return one(0);
    if (is_uniform()) return assign_if(mask(0), whole(), packed(values));
    whole_or_apart([&] { assign_if("true", whole(), packed(values)); }, one);
  }

 private:
  const std::string& mask(int lane) const { return access_.mask[first_ + lane]; }
  bool is_uniform() const { return std::count(&mask(0), &mask(0) + count_, mask(0)) == count_; }

  std::string place(std::string_view type, int lane) const {
    return fmt::format("*({} {}*)({} + {})", access_.space, type, access_.pointer, (first_ + lane) * size_);
  }
  std::string element(int lane) const { return place(type_name(access_.dtype), lane); }
  std::string words_type() const { return words_ == 1 ? "u32" : fmt::format("uint{}", words_); }
  std::string whole() const { return place(words_type(), 0); }
  std::string as_words(const Lanes& words) const {
    return words_ == 1 ? words[0] : fmt::format("WORDS{}({})", words_, join(words));
  }

  std::string unpacked(const std::string& words, int lane) {
    const auto word = [&](int number) { return words_ == 1 ? words : words + '.' + "xyzw"[number]; };
    const int number = lane * size_ / word_bytes;
    return out_.from_bits(access_.dtype, size_ > word_bytes
                                             ? fmt::format("(u64){} << 32 | {}", word(number + 1), word(number))
                                             : fmt::format("{} >> {}", word(number), lane * size_ % word_bytes * 8));
  }

  std::string packed(const Lanes& values) {
    Lanes words(words_);
    if (is_half(access_.dtype)) {
      for (int word = 0; word < words_; ++word)
        words[word] = out_.pair(access_.dtype, values[first_ + 2 * word], values[first_ + 2 * word + 1]);
      return as_words(words);
    }
    for (int lane = 0; lane < count_; ++lane) {
      const std::string bits = out_.to_bits(access_.dtype, values[first_ + lane]);
      const int number = lane * size_ / word_bytes;
      words[number] +=
          fmt::format("{}(u32){} << {}", words[number].empty() ? "" : " | ", bits, lane * size_ % word_bytes * 8);
      if (size_ > word_bytes) words[number + 1] = fmt::format("(u32)({} >> 32)", bits);
    }
    return as_words(words);
  }

  void assign_if(const std::string& condition, const std::string& place, const std::string& value) {
    out_.line("{}{} = {};", condition == "true" ? "" : fmt::format("if ({}) ", condition), place, value);
  }

  std::string load_if(const std::string& condition, std::string_view type, const std::string& zero,
                      const std::string& place) {
    if (condition == "true") return access_.never_changes ? out_.pure(type, place) : out_.declare(type, place);
    std::string name = out_.declare(type, zero);
    assign_if(condition, name, place);
    return name;
  }

  template <class Whole, class One>
  void whole_or_apart(Whole whole, One one) {
    std::string all = mask(0);
    for (int lane = 1; lane < count_; ++lane) all += " & " + mask(lane);
    out_.open(fmt::format("if ({})", all));
    whole();
    out_.close();
    out_.open("else");
    for (int lane = 0; lane < count_; ++lane) one(lane);
    out_.close();
  }

  Statements& out_;
  const Access& access_;
  const int first_;
  const int count_;
  const int size_;
  const int words_;
};

std::vector<Chunk> chunks_of(Statements& out, const Access& access) {
  const auto size = static_cast<int>(byte_size(access.dtype));
  const auto lanes = static_cast<int>(access.mask.size());
  std::vector<Chunk> chunks;
  for (int first = 0, count = 0; first < lanes; first += count) {
    count = std::clamp(access.alignment / size, 1, static_cast<int>(std::bit_floor<unsigned>(lanes - first)));
    if (count * size < word_bytes) count = 1;
    chunks.emplace_back(out, access, first, count);
  }
  return chunks;
}

}  // namespace

Lanes write_load(Statements& out, const Access& access) {
  Lanes values;
  for (Chunk& chunk : chunks_of(out, access)) chunk.load(values);
  return values;
}

void write_store(Statements& out, const Access& access, const Lanes& values) {
  for (Chunk& chunk : chunks_of(out, access)) chunk.store(values);
}

}  // namespace fusee::gpu
