#include "kernel/ir/loops.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

Sym replace(const Sym& expression, const Sym& symbol, const Sym& replacement) {
  const uint64_t hash = symbol.symbol().hash;
  return recombine(substitute(
      expression, [&](const Atom& atom) { return atom.hash == hash ? std::optional(replacement) : std::nullopt; }));
}

/// Sums may wrap on the way, but what is divided or compared must fit.
bool fits_32_bits(const Sym& expression) {
  constexpr int64_t limit = INT32_MAX / 2;
  if (!proves_at_most(expression, limit) || !proves_at_most(-limit, expression)) return false;
  return std::ranges::all_of(expression.terms(), [](const Term& term) {
    return std::ranges::all_of(term.factors, [](const AtomPtr& atom) {
      return atom->is_symbol() || (fits_32_bits(atom->a) && fits_32_bits(atom->b));
    });
  });
}

Value reversed(Value vector) {
  std::vector<int> picks;
  for (int lane = vector.lanes(); lane-- > 0;) picks.push_back(lane);
  return shuffle(vector, vector, std::move(picks));
}

bool has_index(const Sym& expression) {
  return std::ranges::any_of(expression.terms(),
                             [](const Term& term) { return std::ranges::any_of(term.factors, &Atom::has_index); });
}

/// A GPU's kernel takes each size as a parameter, and CUDA has room for 512. So a long polynomial's terms are collected
/// by their positions, and each collected coefficient is made one atom, which the host evaluates.
Sym with_few_sizes(const Sym& expression) {
  constexpr size_t most_terms = 32;
  if (expression.terms().size() <= most_terms) return expression;
  std::vector<std::pair<Sym, std::vector<Term>>> collected;
  for (const Term& term : expression.terms()) {
    Term positions{1, {}};
    Term sizes{term.coefficient, {}};
    for (const AtomPtr& atom : term.factors) (atom->has_index ? positions : sizes).factors.push_back(atom);
    const Sym key(0, {std::move(positions)});
    const auto found = std::ranges::find(collected, key, &decltype(collected)::value_type::first);
    (found != collected.end() ? *found : collected.emplace_back(key, std::vector<Term>())).second.push_back(sizes);
  }
  Sym total = expression.constant();
  for (auto& [positions, terms] : collected) {
    const Sym coefficient(0, std::move(terms));
    total =
        total + positions * (coefficient.is_constant() ? coefficient : opaque(Atom::Kind::floordiv, coefficient, 1));
  }
  return total;
}

}  // namespace

Range piece(const Sym& number, const Sym& size, const Sym& extent) {
  const Sym end = (number + 1) * size;
  return {number * size, extent % size == 0 && proves_at_most(1, extent) ? end : min(end, extent), extent};
}

Sym Loops::bind(Value value, const Sym& extent) {
  if (extent == 1) return 0;
  bindings_.push_back({value, depth_});
  return Sym::index(static_cast<int>(bindings_.size()) - 1, extent);
}

Value Loops::value_of(const Sym& expression) {
  const Sym expanded = by_lane(expression);
  return cast(for_gpu ? lower(expanded, DType::i64) : lower_narrowest(expanded), DType::i64);
}

Value Loops::position_of(const Sym& expression) { return cast(lower_narrowest(by_lane(expression)), position_type_); }

Value Loops::is_less(const Sym& a, const Sym& b) {
  Sym difference = by_lane(a - b);
  // A boundary that falls between vectors leaves their loads whole.
  if (for_gpu && varies(difference) && !varies(difference / lanes())) difference = difference / lanes();
  if (const bool always = proves_at_most(difference, -1); always || proves_at_most(0, difference))
    return integer(always, DType::boolean);
  if (!for_gpu && varies(difference) && !fits_32_bits(difference) && slope(difference, lanes_.lane) == Sym(1))
    if (const Sym first = replace(difference, lanes_.lane, 0); !varies(first)) {
      const Value count = larger(smaller(lower(-first, DType::i64), integer(lanes())), integer(0));
      return lane_numbers(lanes(), DType::i32) < cast(count, DType::i32);
    }
  const Value value = lower_narrowest(difference);
  return value < value.like(0);
}

void Loops::loop(const Range& range, Body body) {
  if (range.size() == 0) return;
  if (range.size() == 1)
    return body(range.begin.is_constant() ? range.begin : bind(position_of(range.begin), range.extent));
  repeat(position_of(range.begin), position_of(range.end), [&](Value counter) {
    ++depth_;
    body(bind(counter, range.extent));
    --depth_;
  });
}

void Loops::vector_loop(const Range& range, int lanes, Body body) {
  if (lanes == 1 || range.extent == 1) return loop(range, body);
  const Sym count = ceil_div(range.extent, lanes);
  const auto run = [&](const Sym& begin, const Sym& end, bool masked) {
    loop({begin, end, count}, [&](const Sym& number) { enter_vector(number, range, lanes, masked, body); });
  };
  if (proves_multiple(range.end, lanes)) return run(range.begin / lanes, range.end / lanes, false);
  if (target.has_masked_stores) return run(range.begin / lanes, ceil_div(range.end, lanes), true);
  run(range.begin / lanes, range.end / lanes, false);
  run(range.end / lanes, ceil_div(range.end, lanes), true);
}

void Loops::one_vector(const Sym& number, const Range& range, int lanes, Body body) {
  if (lanes == 1) return body(number);
  if (range.extent == 1) return body(0);
  const bool whole_vectors = proves_multiple(range.end, lanes);
  if (whole_vectors || target.has_masked_stores || proves_at_most(range.end, lanes))
    return enter_vector(number, range, lanes, !whole_vectors, body);
  branch(
      is_less(range.end, (number + 1) * lanes), [&] { enter_vector(number, range, lanes, true, body); },
      [&] { enter_vector(number, range, lanes, false, body); });
}

void Loops::enter_vector(const Sym& number, const Range& range, int lanes, bool masked, Body body) {
  const Sym lane = bind(lane_numbers(lanes, DType::i32), lanes);
  bindings_.back().depth = 0;
  // The counter is always expanded before it is lowered, but until then it has the dimension's exact range.
  lanes_ = {.count = lanes,
            .counter = bind(bindings_.back().value, range.extent),
            .expansion = number * lanes + lane,
            .lane = lane};
  if (masked) lanes_.mask = is_less(lanes_.expansion, range.end);
  body(Sym(lanes_.counter));
  lanes_ = {};
}

void Loops::with_lanes(Value condition, FunctionRef<void()> body) {
  const Lanes outer = lanes_;
  lanes_.mask = mask() ? *mask() & condition : condition;
  lanes_.may_be_empty = true;
  body();
  lanes_ = outer;
}

void Loops::with_near_lanes(FunctionRef<void()> body) {
  const bool outer = std::exchange(lanes_.are_near, true);
  body();
  lanes_.are_near = outer;
}

Sym Loops::by_lane(const Sym& expression) {
  const Sym merged = expressions_.emplace_back(recombine(expression));
  return lanes() == 1 ? merged : replace(merged, lanes_.counter, lanes_.expansion);
}

bool Loops::varies(const Atom& atom) const {
  if (atom.kind == Atom::Kind::index) return bindings_[atom.id].value.lanes() > 1;
  return atom.has_index && (varies(atom.a) || varies(atom.b));
}

bool Loops::varies(const Term& term) const {
  return std::ranges::any_of(term.factors, [&](const AtomPtr& atom) { return varies(*atom); });
}

bool Loops::varies(const Sym& expression) const {
  return std::ranges::any_of(expression.terms(), [&](const Term& term) { return varies(term); });
}

int Loops::depth_of(const Term& term) const {
  int depth = 0;
  for (const AtomPtr& atom : term.factors) {
    if (atom->kind == Atom::Kind::index) {
      depth = std::max(depth, bindings_[atom->id].depth + 1);
      continue;
    }
    for (const Sym* operand : {&atom->a, &atom->b})
      for (const Term& inner : operand->terms()) depth = std::max(depth, depth_of(inner));
  }
  return depth;
}

// Sums and products start with what the outer loops know, so that those parts can be hoisted.
Value Loops::lower(const Sym& expression, DType dtype) {
  const Sym sum = for_gpu ? with_few_sizes(expression) : expression;
  std::vector<Term> terms(sum.terms().begin(), sum.terms().end());
  std::ranges::stable_sort(terms, {}, [&](const Term& term) { return std::pair(varies(term), depth_of(term)); });
  std::optional<Value> total;
  if (sum.constant() != 0 || terms.empty()) total = integer(sum.constant(), dtype);
  for (Term& term : terms) {
    std::ranges::stable_sort(term.factors, {}, [&](const AtomPtr& atom) { return depth_of({1, {atom}}); });
    std::optional<Value> product;
    if (term.coefficient != 1) product = integer(term.coefficient, dtype);
    for (const AtomPtr& atom : term.factors) product = product ? *product * lower(*atom, dtype) : lower(*atom, dtype);
    total = total ? *total + *product : *product;
  }
  return *total;
}

Value Loops::lower(const Atom& atom, DType dtype) {
  if (for_gpu && !atom.has_index) return launch_integer({Sym(std::make_shared<Atom>(atom))}, dtype);
  if (atom.is_symbol())
    return cast(atom.kind == Atom::Kind::size ? sizes_.at(atom.id) : bindings_[atom.id].value, dtype);
  const Value a = lower(atom.a, dtype);
  if (atom.kind == Atom::Kind::min) return smaller(a, lower(atom.b, dtype));
  if (atom.kind == Atom::Kind::max) return larger(a, lower(atom.b, dtype));
  const Value times = divide(a, atom.b, !proves_at_most(0, atom.a));
  return atom.kind == Atom::Kind::floordiv ? times : a - times * lower(max(atom.b, 1), dtype);
}

Value Loops::launch_integer(const LaunchInteger& wanted, DType dtype) {
  const int64_t number = std::ranges::find(launch_integers_, wanted) - launch_integers_.begin();
  if (number == std::ssize(launch_integers_)) launch_integers_.push_back(wanted);
  return cast(emit({.op = Op::parameter, .integer = number}), dtype);
}

Value Loops::divide(Value a, const Sym& divisor, bool may_be_negative) {
  const DType dtype = a.dtype();
  const Value b = lower(max(divisor, 1), dtype);
  // A CPU cannot divide vectors of integers. Positions are far below 2^53, so this is exact.
  if (!for_gpu && std::max(a.lanes(), b.lanes()) > 1 && !(divisor.is_constant() && dtype == DType::i32))
    return cast(arithmetic(Prim::floor, cast(a, DType::f64) / cast(b, DType::f64)), dtype);
  if (may_be_negative) {
    const Value sign = a >> (static_cast<int>(byte_size(dtype)) * 8 - 1);
    return divide(a ^ sign, divisor, false) ^ sign;
  }
  // The device's compiler turns a division by a constant into a product by itself.
  if (!for_gpu || divisor.is_constant() || has_index(divisor)) return quotient(a, b);
  using Form = LaunchInteger::Form;
  const Value multiplier =
      launch_integer({divisor, dtype == DType::i32 ? Form::multiplier32 : Form::multiplier64}, dtype);
  const Value shift = launch_integer({divisor, Form::shift}, dtype);
  std::vector<Value> quotients;
  for (int lane = 0; lane < a.lanes(); ++lane) {
    const Value n = extract(a, lane);
    const Value sum = intrinsic(Intrinsic::multiply_high, {n, multiplier}, {dtype}) + n;
    quotients.push_back(intrinsic(Intrinsic::shift_unsigned, {sum, shift}, {dtype}));
  }
  return vector_of(quotients);
}

Value Loops::lower_narrowest(const Sym& expression) {
  return lower(expression, varies(expression) && fits_32_bits(expression) ? DType::i32 : position_type_);
}

Value Loops::address(const Buffer& buffer, const Sym& offset) {
  const int64_t size = byte_size(buffer.dtype);
  if (position_type_ == DType::i64) return advance(buffer.base, lower(recombine(offset) * size, DType::i64));
  // Kept out of a sum that could wrap, the constant becomes part of the instruction.
  const Sym merged = recombine(offset);
  const Value elements = cast(lower(merged - merged.constant(), position_type_), DType::i64);
  return advance(advance(buffer.base, elements * integer(size)), merged.constant() * size);
}

Value Loops::first_address(const Buffer& buffer, const Sym& offset) {
  return address(buffer, lanes() == 1 ? offset : replace(by_lane(offset), lanes_.lane, 0));
}

void Loops::only_note_addresses(FunctionRef<bool(const Sym&)> is_wanted, FunctionRef<void(Value)> note,
                                FunctionRef<void()> body) {
  noting_ = {is_wanted, note};
  body();
  noting_.reset();
}

Loops::Access Loops::access(const Buffer& buffer, const Sym& offset) {
  const Sym expanded = by_lane(offset);
  std::vector<Term> terms(expanded.terms().begin(), expanded.terms().end());
  std::erase_if(terms, [&](const Term& term) { return !varies(term); });
  const Sym varying(0, std::move(terms));
  const Value pointer = address(buffer, expanded - varying);
  if (noting_ && noting_->is_wanted(offset)) noting_->note(pointer);
  int alignment = for_gpu ? target.vector_bytes : 1;
  while (!proves_multiple((expanded - varying) * byte_size(buffer.dtype), alignment)) alignment /= 2;
  return {pointer, varying, alignment};
}

Sym Loops::readable_span(const Buffer& buffer) const {
  const auto found = spans_.find(buffer.base.id);
  return found == spans_.end() ? 0 : found->second;
}

// A gather can take 50 cycles. Convolution and pooling read runs of neighbours, or of every second element, that break
// only at the ends of an image's rows, and a few masked loads fetch those.
std::optional<Value> Loops::read_in_runs(const Buffer& buffer, const Access& place) {
  // Only AVX-512 masks elements of fewer than 4 bytes.
  if (!target.has_masked_loads ||
      (byte_size(buffer.dtype) < 4 && (target.vector_bytes < 64 || !is_float(buffer.dtype))))
    return std::nullopt;
  // Takes the offset apart as `straight` + `jump` * (`position` / `length`).
  Sym position = lanes_.lane;
  Sym length = lanes();
  for (const Term& term : place.by_lane.terms())
    if (const Atom& atom = *term.factors[0]; atom.kind == Atom::Kind::mod)
      std::tie(position, length) = std::pair(atom.a, atom.b);
  const Sym run = opaque(Atom::Kind::floordiv, position, length);
  Sym straight = 0;
  int64_t jump = 0;
  for (const Term& term : place.by_lane.terms()) {
    const Sym factors(0, {Term{1, term.factors}});
    const bool is_remainder = factors == opaque(Atom::Kind::mod, position, length);
    if (is_remainder || factors == run) jump += term.coefficient * (is_remainder ? -length.constant() : 1);
    if (factors != run) straight = straight + (is_remainder ? position : factors) * term.coefficient;
  }
  constexpr int64_t most_runs = 4;
  const std::optional<Sym> step = slope(straight, lanes_.lane);
  const int64_t widest_step = jump == 0 && byte_size(buffer.dtype) == 4 && !for_gpu ? widest_loaded_step : 2;
  if (!step || !step->is_constant() || step->constant() < 1 || step->constant() > widest_step ||
      !length.is_constant() || slope(position, lanes_.lane) != Sym(1))
    return std::nullopt;
  const Sym start = replace(straight, lanes_.lane, 0);
  const Sym first_run = replace(position, lanes_.lane, 0) / length;
  const int64_t runs = jump == 0 ? 1 : (lanes() - 2) / length.constant() + 2;
  if (varies(start) || varies(first_run) || runs > most_runs) return std::nullopt;
  // The loads of a short table that repeats would start before it, which is slow if no page lies there.
  if (runs > 1 && proves_at_most(readable_span(buffer), lanes()) && readable_span(buffer) != 0) return std::nullopt;

  const int spacing = static_cast<int>(step->constant());
  std::vector<int> spread;
  std::vector<int> picks;
  for (int lane = 0; lane < lanes() * spacing; ++lane) spread.push_back(lane % spacing == 0 ? lane / spacing : lanes());
  for (int lane = 0; lane < lanes(); ++lane) picks.push_back(lane * spacing);
  std::optional<Value> merged;
  for (int64_t number = 0; number < runs; ++number) {
    Value active = mask().value_or(integer(1, DType::boolean));
    if (runs > 1)
      active = active & is_less((first_run + number) * length - 1, position) &
               is_less(position, (first_run + number + 1) * length);
    active = shuffle(splat(active, lanes()), splat(active.like(0), lanes()), spread);
    const Value loaded = load(address({place.pointer, buffer.dtype}, start + (first_run + number) * jump),
                              {buffer.dtype, active.lanes()}, active);
    merged = merged ? select(active, loaded, *merged) : loaded;
  }
  return shuffle(*merged, *merged, picks);
}

// Both parts of complex numbers come from the same load, if the buffer holds whole pairs.
std::optional<Value> Loops::read_part(const Buffer& buffer, const Sym& offset, const Access& place) {
  const Sym span = readable_span(buffer);
  if (for_gpu || place.by_lane != 2 * lanes_.lane || byte_size(buffer.dtype) < 4 || span == 0 ||
      !proves_multiple(span, 2))
    return std::nullopt;
  const Sym part = recombine(offset) % 2;
  if (!part.is_constant()) return std::nullopt;
  std::vector<int> owners;
  std::vector<int> picks;
  for (int lane = 0; lane < lanes(); ++lane) {
    owners.insert(owners.end(), {lane, lane});
    picks.push_back(2 * lane + static_cast<int>(part.constant()));
  }
  const Mask active = mask() ? Mask(shuffle(splat(*mask(), lanes()), splat(*mask(), lanes()), owners)) : Mask();
  const Value pairs =
      load(first_address(buffer, offset - part), {buffer.dtype, 2 * lanes()}, active, buffer.never_changes);
  return shuffle(pairs, pairs, picks);
}

// Interleaving reads each element for several neighbouring lanes, and complex numbers are read part by part. Wherever
// the lanes lie in a fixed pattern within two vectors, those are loaded and shuffled.
std::optional<Value> Loops::read_in_pattern(const Buffer& buffer, const Access& place) {
  if (for_gpu || !target.has_masked_loads || byte_size(buffer.dtype) < 4) return std::nullopt;
  std::vector<int64_t> offsets;
  for (int lane = 0; lane < lanes(); ++lane) {
    const Sym offset = replace(place.by_lane, lanes_.lane, lane);
    if (!offset.is_constant()) return std::nullopt;
    offsets.push_back(offset.constant());
  }
  const auto [first, last] = std::ranges::minmax(offsets);
  if (last - first >= int64_t{2} * lanes()) return std::nullopt;
  const int width = last - first < lanes() ? lanes() : 2 * lanes();

  // An element is loaded if an active lane reads it. Each list names another reader of each element, or no lane.
  std::vector<int> picks;
  std::vector<std::vector<int>> readers;
  for (int lane = 0; lane < lanes(); ++lane) {
    const auto element = static_cast<int>(offsets[lane] - first);
    const size_t earlier = std::ranges::count(picks, element);
    if (earlier == readers.size()) readers.emplace_back(width, lanes());
    readers[earlier][picks.emplace_back(element)] = lane;
  }
  const Value active = splat(mask().value_or(integer(1, DType::boolean)), lanes());
  Value wanted = active.like(0);
  for (const std::vector<int>& some : readers) wanted = wanted | shuffle(active, splat(active.like(0), lanes()), some);
  const Value loaded = load(advance(place.pointer, first * byte_size(buffer.dtype)), {buffer.dtype, width}, wanted);
  return shuffle(loaded, loaded, picks);
}

// If all lanes lie within a few vectors, those are loaded whole and the lanes picked from them.
Value Loops::read_near(const Buffer& buffer, Value origin, Value offsets, const Mask& active) {
  const int lanes = target.lanes();
  if (offsets.lanes() > lanes) {
    const auto half = [&](int which) {
      return read_near(buffer, origin, half_of(offsets, which), active ? Mask(half_of(*active, which)) : Mask());
    };
    std::vector<int> both(offsets.lanes());
    std::iota(both.begin(), both.end(), 0);
    const Value lower_half = half(0);
    return shuffle(lower_half, half(1), both);
  }
  constexpr int vectors = 4;
  const Value first = extract(offsets, 0);
  const Value distances = offsets - first;
  const auto is_outside = [](Value x, Value last) { return (x < x.like(0)) | (last < x); };
  const Value is_far = is_outside(distances, distances.like(vectors * lanes - 1));
  const Value start = origin + cast(first, DType::i64);
  const Variable result(splat(number(0, DType::f32), lanes));
  branch(
      any(active ? *active & is_far : is_far) |
          is_outside(start, lower(readable_span(buffer) - vectors * lanes, DType::i64)),
      [&] { result.set(gather(advance(buffer.base, origin * sizeof(float)), offsets, DType::f32, active)); },
      [&] {
        const Value picks = cast(distances, DType::i32);
        for (int skipped = 0; skipped < vectors * lanes; skipped += lanes) {
          const Value table = load(advance(buffer.base, (start + skipped) * sizeof(float)), {DType::f32, lanes});
          result.set(select(picks < picks.like(skipped), result.get(), lookup(table, picks)));
        }
      });
  return result.get();
}

Value Loops::read(const Buffer& buffer, const Sym& offset) {
  const Access place = access(buffer, offset);
  if (place.by_lane == 0 && for_gpu)
    return load(place.pointer, {buffer.dtype}, mask() ? Mask(any(*mask())) : Mask(), buffer.never_changes);
  if (place.by_lane == 0)
    return load(lanes_.may_be_empty ? select(any(*mask()), place.pointer, readable_) : place.pointer, {buffer.dtype},
                {}, buffer.never_changes);
  if (is_contiguous(place))
    return load(place.pointer, {buffer.dtype, lanes()}, mask(), buffer.never_changes, place.alignment);
  if (place.by_lane == -lanes_.lane && !for_gpu)
    return reversed(load(advance(place.pointer, (1 - lanes()) * byte_size(buffer.dtype)), {buffer.dtype, lanes()},
                         mask() ? Mask(reversed(splat(*mask(), lanes()))) : Mask(), buffer.never_changes));
  if (const std::optional<Value> value = read_part(buffer, offset, place)) return *value;
  if (const std::optional<Value> value = read_in_runs(buffer, place)) return *value;
  if (const std::optional<Value> value = read_in_pattern(buffer, place)) return *value;
  // Of the CPUs, only x86 has masked loads, and `lookup`.
  if (lanes_.are_near && !for_gpu && target.has_masked_loads && buffer.dtype == DType::f32 && lanes() >= target.lanes())
    return read_near(buffer, lower(by_lane(offset) - place.by_lane, DType::i64), lower_narrowest(place.by_lane),
                     mask() ? Mask(splat(*mask(), lanes())) : Mask());
  return gather(place.pointer, lower_narrowest(place.by_lane), buffer.dtype, mask());
}

void Loops::write(const Buffer& buffer, const Sym& offset, Value value) {
  const Access place = access(buffer, offset);
  if (noting_) return;
  if (is_contiguous(place)) return store(place.pointer, splat(value, lanes()), mask(), place.alignment);
  scatter(place.pointer, splat(lower_narrowest(place.by_lane), lanes()), value, mask());
}

void Loops::write_padded(const Buffer& buffer, const Sym& offset, Value value) {
  value = if_active(value, value.like(0));
  const Mask outer = std::exchange(lanes_.mask, std::nullopt);
  write(buffer, offset, value);
  lanes_.mask = outer;
}

void Loops::accumulate(const Buffer& buffer, const Sym& offset, Value value, const std::string& kind) {
  const auto add_at = [&](Value pointer, Value addend, const Mask& active) {
    const Value old = load(pointer, addend.type(), active);
    const DType wide = compute_type(buffer.dtype);
    store(pointer, cast(combine(kind, cast(old, wide), cast(addend, wide)), buffer.dtype), active);
  };
  const Access place = access(buffer, offset);
  if (for_gpu) {
    const Value bytes = cast(lower_narrowest(place.by_lane), DType::i64) * integer(byte_size(buffer.dtype));
    for (int lane = 0; lane < lanes(); ++lane)
      branch(mask() ? extract(*mask(), lane) : integer(1, DType::boolean), [&] {
        intrinsic(Intrinsic::atomic_add, {advance(place.pointer, extract(bytes, lane)), extract(value, lane)});
      });
    return;
  }
  if (is_contiguous(place)) return add_at(place.pointer, splat(value, lanes()), mask());
  const Value offsets = lower_narrowest(place.by_lane);
  repeat(integer(0), integer(lanes()), [&](Value lane) {
    branch(
        mask() ? equal(extract(cast(*mask(), DType::i32), lane), integer(1, DType::i32)) : integer(1, DType::boolean),
        [&] {
          const Value elements = cast(extract(offsets, lane), DType::i64);
          add_at(advance(place.pointer, elements * integer(byte_size(buffer.dtype))), extract(value, lane), {});
        });
  });
}

}  // namespace fusee::kernel
