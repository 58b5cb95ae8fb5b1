#pragma once

#include <map>

#include "core/launch_integer.h"
#include "graph/target.h"
#include "kernel/ir/builder.h"

namespace fusee::kernel {

struct Buffer {
  Value base;
  DType dtype = DType::f32;
  bool never_changes = false;
};

/// Elements up to so far apart, such as the channels of a pixel, may be read by a few loads instead of a gather.
inline constexpr int64_t widest_loaded_step = 4;

/// Part of a dimension: the positions from `begin` up to `end`, all of which are below `extent`.
struct Range {
  Sym begin;
  Sym end;
  Sym extent;

  Sym size() const { return end - begin; }
};

inline Range whole(const Sym& extent) { return {0, extent, extent}; }
/// The `number`-th piece of length `size`; the last may be shorter.
Range piece(const Sym& number, const Sym& size, const Sym& extent);

/// A builder whose loop counters are symbols, so that offsets are simplified before they become instructions.
/// Inside a vector loop the counter stands for all lanes, and each access becomes a broadcast, a plain vector access or
/// a gather, as its offset requires.
class Loops : public Builder {
 public:
  using Body = FunctionRef<void(const Sym&)>;

  Loops(std::string name, const Target& target) : Builder(std::move(name), target.gpu.has_value()), target(target) {}

  const Target& target;

  /// A symbol for a value that lies in [0, extent).
  Sym bind(Value value, const Sym& extent);
  /// The value of an expression, as i64.
  Value value_of(const Sym& expression);
  /// The same for a position, a count or an offset within the kernel's tensors, which may need only 32 bits.
  Value position_of(const Sym& expression);
  DType position_type() const { return position_type_; }
  /// Whether `a < b`, lane by lane.
  Value is_less(const Sym& a, const Sym& b);

  void loop(const Range& range, Body body);
  /// `range.begin` is a multiple of `lanes`.
  void vector_loop(const Range& range, int lanes, Body body);
  /// Only the `number`-th vector of a dimension. Lanes from `range.end` on are inactive.
  void one_vector(const Sym& number, const Range& range, int lanes, Body body);
  /// Runs `body` with only those lanes active for which `condition` holds.
  void with_lanes(Value condition, FunctionRef<void()> body);

  /// Runs `body`, in whose gathers the lanes are likely to read a little after the first one, as in resizing.
  void with_near_lanes(FunctionRef<void()> body);

  int lanes() const { return lanes_.count; }
  const Mask& mask() const { return lanes_.mask; }
  Value if_active(Value active, Value inactive) const { return mask() ? select(*mask(), active, inactive) : active; }

  Value address(const Buffer& buffer, const Sym& offset);
  /// The same inside a vector loop, for its first lane.
  Value first_address(const Buffer& buffer, const Sym& offset);
  Value read(const Buffer& buffer, const Sym& offset);
  void write(const Buffer& buffer, const Sym& offset, Value value);
  /// Starts to bring the first lane's line into level 1.
  void fetch(const Buffer& buffer, const Sym& offset) { prefetch(access(buffer, offset).pointer, 1); }
  /// Writes the inactive lanes too, as zeros.
  void write_padded(const Buffer& buffer, const Sym& offset, Value value);
  /// Combines `value` with memory by a `kind` of reduction, which on a GPU is a sum. Lanes, and a GPU's threads, may
  /// have the same offset.
  void accumulate(const Buffer& buffer, const Sym& offset, Value value, const std::string& kind = "sum");

  /// Runs `body` without its writes, and passes `note` the address of each access whose offset `is_wanted`.
  void only_note_addresses(FunctionRef<bool(const Sym&)> is_wanted, FunctionRef<void(Value)> note,
                           FunctionRef<void()> body);

  /// Every offset, value and comparison that was asked for so far.
  const std::vector<Sym>& expressions() const { return expressions_; }

 protected:
  DType position_type_ = DType::i64;
  /// What a GPU kernel asks of the host, as its integer parameters.
  std::vector<LaunchInteger> launch_integers_;
  /// On a CPU: the call's sizes by id, and memory that is always safe to read.
  std::vector<Value> sizes_;
  Value readable_;
  /// How many elements of a tensor can be read, by the id of its address.
  std::map<int, Sym> spans_;

 private:
  struct Binding {
    Value value;
    int depth = 0;
  };

  struct Lanes {
    int count = 1;
    /// The counter that the body sees, and the same in terms of the vector's number and `lane`.
    Sym counter;
    Sym expansion;
    Sym lane;
    Mask mask;
    bool may_be_empty = false;
    bool are_near = false;
  };

  /// Each lane lies `by_lane` elements from `pointer`.
  struct Access {
    Value pointer;
    Sym by_lane;
    int alignment = 1;
  };

  struct Noting {
    FunctionRef<bool(const Sym&)> is_wanted;
    FunctionRef<void(Value)> note;
  };

  void enter_vector(const Sym& number, const Range& range, int lanes, bool masked, Body body);
  Sym by_lane(const Sym& expression);
  bool varies(const Atom& atom) const;
  bool varies(const Term& term) const;
  bool varies(const Sym& expression) const;
  int depth_of(const Term& term) const;
  Value lower(const Sym& expression, DType dtype);
  Value lower(const Atom& atom, DType dtype);
  Value lower_narrowest(const Sym& expression);
  Value launch_integer(const LaunchInteger& wanted, DType dtype);
  Value divide(Value a, const Sym& divisor, bool may_be_negative);
  Access access(const Buffer& buffer, const Sym& offset);
  bool is_contiguous(const Access& place) const { return lanes() == 1 || place.by_lane == lanes_.lane; }
  std::optional<Value> read_in_runs(const Buffer& buffer, const Access& place);
  std::optional<Value> read_part(const Buffer& buffer, const Sym& offset, const Access& place);
  std::optional<Value> read_in_pattern(const Buffer& buffer, const Access& place);
  /// 0 if it is not known.
  Sym readable_span(const Buffer& buffer) const;
  Value read_near(const Buffer& buffer, Value origin, Value offsets, const Mask& active);

  std::vector<Binding> bindings_;
  int depth_ = 0;
  Lanes lanes_;
  std::optional<Noting> noting_;
  std::vector<Sym> expressions_;
};

}  // namespace fusee::kernel
