// The conditions are nearly always linear in a few numbers, so a small search does: it gives all the numbers that hang
// together one value, and then moves one of them.

#include "dispatch/guesses.h"

#include <algorithm>

#include "core/size_ids.h"

namespace fusee {
namespace {

/// Conditions that are not linear, such as divisibility, are solved by trying values up to this.
constexpr int64_t largest_tried = 1024;

class Search {
 public:
  Search(const Shape& sizes, int first_number, const Guesses& guesses, const Shape& wanted, const Shape& kept,
         int64_t least)
      : sizes_(sizes), margins_(wanted), least_(least) {
    for (const Sym& size : sizes) values.push_back(size.hint());
    const auto is_free = [&](int id) {
      const auto guess = guesses.find(id - first_number);
      return id >= first_number && (guess == guesses.end() || !guess->second.is_fixed);
    };
    std::ranges::copy_if(size_ids(wanted), std::inserter(free, free.end()), is_free);
    for (Shape rest = kept; std::erase_if(rest, [&](const Sym& margin) {
                              const std::set<int> ids = size_ids(margin);
                              if (std::ranges::find_first_of(ids, free) == ids.end()) return false;
                              std::ranges::copy_if(ids, std::inserter(free, free.end()), is_free);
                              margins_.push_back(margin);
                              return true;
                            }) > 0;) {
    }
  }

  bool run() {
    if (free.empty()) return false;
    std::vector<int64_t> common = roots_for(*free.rbegin());
    if (move_one()) return true;
    common.insert(common.end(), {32, 16, 8, 4, 3, 2, 1, 0});
    return free.size() > 1 && std::ranges::any_of(common, [&](int64_t value) {
             if (!std::ranges::all_of(free, [&](int id) { return allows(id, value); })) return false;
             for (const int id : free) values[id] = value;
             return is_solved() || move_one();
           });
  }

  std::vector<int64_t> values;
  std::set<int> free;

 private:
  bool allows(int id, int64_t value) const { return value >= std::max(least_, sizes_[id].symbol().lowest); }

  bool is_solved() const {
    return std::ranges::all_of(margins_, [&](const Sym& margin) { return margin.evaluate(values) >= 0; });
  }

  /// Where each margin would be 0 if it were linear in this number.
  std::vector<int64_t> roots_for(int id) {
    std::vector<int64_t> roots;
    for (const Sym& margin : margins_) {
      const __int128 here = margin.evaluate(values);
      ++values[id];
      const __int128 slope = margin.evaluate(values) - here;
      --values[id];
      if (here < 0 && slope != 0)
        for (const int step : {0, -1, 1}) roots.push_back(static_cast<int64_t>(values[id] - here / slope + step));
    }
    return roots;
  }

  bool move_one() {
    for (auto id = free.rbegin(); id != free.rend(); ++id) {
      const int64_t before = values[*id];
      std::vector<int64_t> candidates = roots_for(*id);
      for (int64_t distance = 1; distance <= largest_tried; ++distance)
        candidates.insert(candidates.end(), {before - distance, before + distance});
      for (const int64_t value : candidates)
        if (values[*id] = value; allows(*id, value) && is_solved()) return true;
      values[*id] = before;
    }
    return false;
  }

  const Shape& sizes_;
  Shape margins_;
  int64_t least_;
};

}  // namespace

std::optional<Guesses> solve_guesses(const Shape& sizes, int first_number, Guesses guesses, const Shape& wanted,
                                     const Shape& kept, int64_t least) {
  Search search(sizes, first_number, guesses, wanted, kept, least);
  if (!search.run()) return std::nullopt;
  for (const int id : search.free) guesses[id - first_number] = {search.values[id]};
  return guesses;
}

}  // namespace fusee
