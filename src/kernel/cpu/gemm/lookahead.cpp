#include "kernel/cpu/gemm/lookahead.h"

#include <algorithm>
#include <bit>

#include "kernel/cpu/gemm/tiles.h"

namespace fusee::kernel {
namespace {

/// The state is these words, and then the list.
enum Word : uint8_t { next_entry, end_of_list, idle_turns_mask, row_spacing, row_step, other_side, word_count };

constexpr int64_t word_bytes = 8;
constexpr int64_t cache_line = 64;
/// More would push what is in use out of level 2.
constexpr int64_t longest_list = 1024;
/// A turn's 8 steps use up 3 lines of f32 from the 6 rows.
constexpr int row_fetches_per_turn = 3;

Value place_of(Value state, Word word) { return advance(state, word * word_bytes); }
Value read_word(Value state, Word word) { return load(place_of(state, word), {}); }
Value entry(Value state, Value number) { return advance(place_of(state, word_count), number * word_bytes); }

}  // namespace

Lookahead::Lookahead(Emitter& out, int64_t segments, int64_t steps)
    : out_(out), state_(out.scratch(DType::i64, word_count + longest_list + 1).base) {
  const auto turns_per_segment = static_cast<uint64_t>(steps / steps_per_turn / std::max<int64_t>(segments, 1));
  store(place_of(state_, idle_turns_mask),
        out.integer(static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(turns_per_segment, 1))) - 1));
  for (Word word : {next_entry, end_of_list}) store(place_of(state_, word), out.integer(0));
}

void Lookahead::add(const Range& lines, const Range& positions, DType dtype,
                    FunctionRef<void(const Sym&, const Sym&)> touch) {
  if (positions.extent == 1) return;
  const int64_t segment = segment_bytes / byte_size(dtype);
  const Variable count(read_word(state_, end_of_list));
  const auto append = [&](Value address) {
    store(entry(state_, count.get()), address);
    count.set(smaller(count.get() + 1, out_.integer(longest_list)));
  };
  out_.loop(lines, [&](const Sym& line) {
    out_.loop({0, ceil_div(positions.size(), segment), ceil_div(positions.extent, segment)}, [&](const Sym& number) {
      const Sym position = out_.bind(out_.value_of(positions.begin + number * segment), positions.extent);
      out_.only_note_addresses(position, append, [&] { touch(line, position); });
    });
  });
  store(place_of(state_, end_of_list), count.get());
}

Sym Lookahead::follow_rows(const Sym& stride, const Sym& length, const Sym& calls, DType dtype) {
  // Rows that follow one another are fetched in the order of their addresses, which memory serves fastest. Otherwise
  // the turns alternate between the first three rows and the last three.
  const bool adjacent = stride == length;
  const Sym pace = steps_per_turn * byte_size(dtype) * (adjacent ? tile_rows : 1) / calls;
  store(place_of(state_, row_step), out_.value_of(pace));
  store(place_of(state_, row_spacing), out_.value_of(adjacent ? pace / row_fetches_per_turn : stride));
  store(place_of(state_, other_side), out_.value_of(adjacent ? 0 : stride * row_fetches_per_turn));
  const Sym total = adjacent ? length * tile_rows : length;
  return out_.bind(out_.value_of(total / calls), total + 1);
}

Fetcher::Fetcher(Value state, Value rows, Value distance)
    : state_(state),
      follows_rows_(!equal(distance, distance.like(0))),
      ahead_(advance(rows, distance)),
      side_(distance.like(0)) {}

void Fetcher::take_turn(Value number) const {
  Builder& out = *state_.builder;
  out.branch(follows_rows_, [&] {
    const Value first = advance(ahead_.get(), side_.get());
    const Value spacing = read_word(state_, row_spacing);
    for (int i = 0; i < row_fetches_per_turn; ++i) prefetch(advance(first, spacing * i), 2);
    ahead_.set(advance(ahead_.get(), read_word(state_, row_step)));
    side_.set(arithmetic(Prim::bit_xor, side_.get(), read_word(state_, other_side)));
  });
  out.branch(equal(number & read_word(state_, idle_turns_mask), number.like(0)), [&] {
    const Value next = read_word(state_, next_entry);
    out.branch(next < read_word(state_, end_of_list), [&] {
      const Value segment = load(entry(state_, next), pointer_type);
      for (int64_t line = 0; line < Lookahead::segment_bytes; line += cache_line) prefetch(advance(segment, line), 2);
      store(place_of(state_, next_entry), next + 1);
    });
  });
}

}  // namespace fusee::kernel
