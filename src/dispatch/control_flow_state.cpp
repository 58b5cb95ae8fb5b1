#include "dispatch/control_flow_state.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/size_ids.h"

namespace fusee {
namespace {

/// Half of what the runtime takes, which leaves room for the loops inside operators.
constexpr int most_nesting = 32;
/// As examples, sizes of 0 and 1 hide mistakes and give poor schedules.
constexpr int64_t least_ordinary_size = 2;

int last_size_in(const Sym& size) {
  const std::set<int> ids = size_ids(size);
  return ids.empty() ? -1 : *ids.rbegin();
}

}  // namespace

bool ControlFlow::depends_on_data(const Sym& size) const {
  return first_number_ && last_size_in(size) >= *first_number_;
}

Sym ControlFlow::add_number(std::optional<int64_t> lowest, int64_t guess) {
  if (!first_number_) first_number_ = static_cast<int>(graph_.sizes.size());
  const auto known = guesses_.find(static_cast<int>(graph_.sizes.size()) - *first_number_);
  const int64_t least = lowest.value_or(INT64_MIN);
  return graph_.add_size(least, std::max(known != guesses_.end() ? known->second.value : guess, least));
}

std::optional<Sym> ControlFlow::number_of(const Node* source, std::string_view topic) const {
  const auto found =
      std::ranges::find_if(numbers_, [&](const Number& it) { return it.source == source && it.topic == topic; });
  return found != numbers_.end() ? std::optional(found->size) : std::nullopt;
}

void ControlFlow::remember(const Node* source, std::string_view topic, const Sym& number) {
  numbers_.push_back({source, std::string(topic), number});
}

bool ControlFlow::is_established(const Sym& margin) const {
  const int last_size = last_size_in(margin);
  return std::ranges::any_of(passed_, [&](size_t check) {
    return checks_[check].last_size == last_size && proves_at_most(checks_[check].margin, margin);
  });
}

bool ControlFlow::is_waived(const Sym& margin) const { return std::ranges::count(waived_, margin) > 0; }

void ControlFlow::add_check(const Sym& margin, const std::string& problem) {
  graph_.add(Prim::check, {}, {margin, problem});
  passed_.push_back(checks_.size());
  checks_.push_back({margin, last_size_in(margin), !problem.empty()});
}

void ControlFlow::note_refusal(Shape margins) {
  if (std::ranges::any_of(margins, [&](const Sym& margin) { return depends_on_data(margin); }))
    refusals_.push_back({std::move(margins), checks_.size()});
}

std::optional<Guesses> ControlFlow::solve(const Refusal& refusal, const Guesses& guesses, int64_t least) const {
  Shape kept;
  for (size_t i = 0; i < refusal.checks_before; ++i) kept.push_back(checks_[i].margin);
  return solve_guesses(graph_.sizes, first_number_.value(), guesses, refusal.margins, kept, least);
}

bool ControlFlow::can_prefer(const Shape& margins) {
  Guesses settled = guesses_;
  for (auto& [number, guess] : settled) guess.is_fixed = true;
  const Refusal refusal{margins, checks_.size()};
  if (!solve(refusal, settled, least_ordinary_size)) return false;
  refusals_ = {refusal};
  return true;
}

std::optional<Guesses> ControlFlow::better_guesses() const {
  for (const int64_t least : {least_ordinary_size, INT64_MIN})
    for (auto refusal = refusals_.rbegin(); refusal != refusals_.rend(); ++refusal)
      if (std::optional<Guesses> found = solve(*refusal, guesses_, least)) return found;
  return std::nullopt;
}

std::vector<Guesses> ControlFlow::other_guesses() const {
  std::vector<Guesses> others;
  for (size_t i = 0; i < checks_.size(); ++i) {
    if (checks_[i].is_assertion) continue;
    std::optional<Guesses> found = solve({{-checks_[i].margin - 1}, i}, guesses_, INT64_MIN);
    if (!found) continue;
    for (const int id : size_ids(checks_[i].margin))
      if (id >= first_number_) (*found)[id - first_number_.value()].is_fixed = true;
    others.push_back(std::move(*found));
  }
  return others;
}

void ControlFlow::note_write(const std::shared_ptr<Storage>& storage) {
  if (body_ == nullptr || storage->region == region()) return;
  ++body_->write_count;
  if (std::ranges::find(body_->writes, storage, &Write::storage) == body_->writes.end())
    body_->writes.push_back({storage, storage->contents});
}

void ControlFlow::discard_from(size_t first) {
  Node* zero = graph_.full({DType::i64}, 0);
  std::rotate(graph_.nodes.begin() + static_cast<ptrdiff_t>(first), graph_.nodes.end() - 1, graph_.nodes.end());
  for (const auto& node : std::span(graph_.nodes).subspan(first)) {
    // Each size from data must still be read.
    if (node->op == Prim::read) node->operands = {zero};
    if (node->op == Prim::read || node->traits().family < Family::storage) continue;
    const Type type = node->type;
    *node = {Prim::full, {}, {type.dtype, type.sizes, is_float(type.dtype) ? Attribute(0.0) : Sym()}, type};
  }
}

ControlFlow::Body::Body(ControlFlow& flow)
    : flow_(flow),
      outer_(flow.body_),
      number_(++flow.body_count_),
      depth_(outer_ != nullptr ? outer_->depth_ + 1 : 1),
      checks_before_(flow.passed_.size()),
      numbers_before_(flow.numbers_.size()),
      views_before_(flow.possible_views_.size()) {
  require<Unsupported>(depth_ <= most_nesting, "branches and loops nest more than {} deep", most_nesting);
  flow.body_ = this;
}

ControlFlow::Body::~Body() {
  flow_.body_ = outer_;
  flow_.passed_.resize(checks_before_);
  flow_.numbers_.resize(numbers_before_);
  flow_.possible_views_.resize(views_before_);
}

bool Guesser::revise(const ControlFlow& failed) {
  constexpr size_t most_recordings = 256;
  const std::optional<Guesses> better = failed.better_guesses();
  if (!better || tried_.size() == most_recordings || !tried_.insert(*better).second) return false;
  guesses_ = *better;
  return true;
}

}  // namespace fusee
