#include "kernel/cpu/gemm/prefetcher.h"

#include <algorithm>
#include <bit>

namespace fusee::kernel {
namespace {

/// The state is these words, and then the queue, which is a ring.
enum Word : uint8_t { stream_base, stream_cursor, stream_pace, queue_front, queue_back, idle_turns_mask, word_count };

constexpr int64_t word_bytes = 8;
/// More would push what is in use out of level 2.
constexpr int64_t queue_length = 1024;
/// The pace is in bytes per unit of work, with so many bits after the point.
constexpr int pace_bits = 12;
/// A core reads 1.5 times as fast from four pages at once as from one, so the stream takes each window as four strands.
constexpr int strands = segment_bytes / line_bytes;
constexpr int64_t strand_bytes = 4096;
constexpr int64_t window_bytes = strands * strand_bytes;

Value place_of(Value state, Word word) { return advance(state, word * word_bytes); }
Value read_word(Value state, Word word) { return load(place_of(state, word), {}); }
Value entry(Value state, Value number) {
  return advance(place_of(state, word_count), (number & number.like(queue_length - 1)) * word_bytes);
}

/// A cursor that runs through the bytes of `base` has fetched a window by the time that it leaves it.
void fetch_bursts(Value base, Value cursor, int count) {
  const Value within = quotient(cursor & cursor.like(window_bytes - 1), cursor.like(strands));
  const Value first = advance(base, (cursor & cursor.like(-window_bytes)) + within);
  for (int burst = 0; burst < count; ++burst)
    for (int strand = 0; strand < strands; ++strand)
      prefetch(advance(first, strand * strand_bytes + burst * line_bytes), 2);
}

}  // namespace

Prefetcher::Prefetcher(Emitter& out, int64_t segments, int64_t turns)
    : out_(out), state_(out.scratch(DType::i64, word_count + queue_length).base) {
  const auto turns_per_segment = static_cast<uint64_t>(std::max<int64_t>(turns / std::max<int64_t>(segments, 1), 1));
  store(place_of(state_, idle_turns_mask), out.integer(static_cast<int64_t>(std::bit_floor(turns_per_segment)) - 1));
  for (Word word : {stream_cursor, stream_pace, queue_front, queue_back}) store(place_of(state_, word), out.integer(0));
}

void Prefetcher::queue(const Range& lines, const Range& positions, DType dtype,
                       FunctionRef<void(const Sym&, const Sym&)> touch) {
  if (positions.extent == 1) return;
  const int64_t segment = segment_bytes / byte_size(dtype);
  const Variable back(read_word(state_, queue_back));
  const auto append = [&](Value address) {
    store(entry(state_, back.get()), address);
    back.set(back.get() + 1);
  };
  out_.loop(lines, [&](const Sym& line) {
    out_.loop({0, ceil_div(positions.size(), segment), ceil_div(positions.extent, segment)}, [&](const Sym& number) {
      const Sym position = out_.bind(out_.value_of(positions.begin + number * segment), positions.extent);
      // What is the same for all lines, such as a bias, is in the cache after the first.
      const auto is_wanted = [&](const Sym& offset) {
        return mentions(offset, position) && (line.is_constant() || mentions(offset, line));
      };
      out_.only_note_addresses(is_wanted, append, [&] { touch(line, position); });
    });
  });
  store(place_of(state_, queue_back), back.get());
}

void Prefetcher::stream(Value base, const Sym& position, const Sym& lead, const Sym& bytes, const Sym& work) {
  store(place_of(state_, stream_base), base);
  store(place_of(state_, stream_cursor), out_.value_of(position + lead + stream_lead));
  store(place_of(state_, stream_pace), out_.value_of(ceil_div(bytes * (1 << pace_bits), max(work, 1))));
}

void Prefetcher::start_stream(Value base, const Sym& position, const Sym& lead) {
  out_.repeat(out_.value_of(position / window_bytes * (window_bytes / segment_bytes)),
              out_.value_of((position + lead + stream_lead) / segment_bytes),
              [&](Value burst) { fetch_bursts(base, burst * segment_bytes, 1); });
}

void Prefetcher::pause_stream() { store(place_of(state_, stream_pace), out_.integer(0)); }

PrefetchTurns::PrefetchTurns(Value state, int work, int bursts, bool reads_queue)
    : state_(state),
      bursts_(bursts),
      reads_queue_(reads_queue),
      pace_((read_word(state, stream_pace) * work + ((1 << pace_bits) - 1)) >> pace_bits),
      cursor_(read_word(state, stream_cursor)) {}

void PrefetchTurns::take(Value number) const {
  if (bursts_ > 0)
    state_.builder->branch(!equal(pace_, pace_.like(0)), [&] {
      fetch_bursts(load(place_of(state_, stream_base), pointer_type), cursor_.get(), bursts_);
      cursor_.set(cursor_.get() + pace_);
    });
  if (reads_queue_) fetch_from_queue(number);
}

void PrefetchTurns::fetch_from_queue(Value number) const {
  Builder& out = *state_.builder;
  out.branch(equal(number & read_word(state_, idle_turns_mask), number.like(0)), [&] {
    const Value front = read_word(state_, queue_front);
    out.branch(front < read_word(state_, queue_back), [&] {
      const Value segment = load(entry(state_, front), pointer_type);
      for (int64_t line = 0; line < segment_bytes; line += line_bytes) prefetch(advance(segment, line), 2);
      store(place_of(state_, queue_front), front + 1);
    });
  });
}

void PrefetchTurns::finish() const {
  if (bursts_ > 0) store(place_of(state_, stream_cursor), cursor_.get());
}

}  // namespace fusee::kernel
