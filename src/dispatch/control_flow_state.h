#pragma once

#include <set>

#include "dispatch/alias.h"
#include "dispatch/guesses.h"
#include "dispatch/possible_view.h"

namespace fusee {

/// What a Recording knows of the numbers that it has read, and of the branches and loops that it is in.
class ControlFlow {
 public:
  ControlFlow(Graph& graph, Guesses guesses) : graph_(graph), guesses_(std::move(guesses)) {}

  bool reads_numbers() const { return first_number_.has_value(); }
  bool depends_on_data(const Sym& size) const;
  /// Adds a size for a number that is about to be read.
  Sym add_number(std::optional<int64_t> lowest, int64_t guess);
  std::optional<Sym> number_of(const Node* source, std::string_view topic) const;
  void remember(const Node* source, std::string_view topic, const Sym& number);

  /// Whether the checks that a call has passed at this point prove `margin >= 0`.
  bool is_established(const Sym& margin) const;
  void waive(const Sym& margin) { waived_.push_back(margin); }
  bool is_waived(const Sym& margin) const;
  void add_check(const Sym& margin, const std::string& problem);

  /// An operator would have liked all these margins not to be negative, but the guesses say otherwise.
  void note_refusal(Shape margins);
  void forget_refusals() { refusals_.clear(); }
  /// Notes such a refusal if it can be met by changing only guesses that no earlier recording has chosen.
  bool can_prefer(const Shape& margins);
  /// After an operator has failed: guesses that might let it succeed, if the present ones may be to blame.
  std::optional<Guesses> better_guesses() const;

  /// For each check that other data might fail without being wrong, guesses that fail it.
  std::vector<Guesses> other_guesses() const;

  /// A storage from outside a body that was written in it, and what it held before.
  struct Write {
    std::shared_ptr<Storage> storage;
    Node* before;
  };

  /// While it lives, a body is being recorded. What is checked or read in it is forgotten at its end.
  class Body {
   public:
    explicit Body(ControlFlow& flow);
    Body(const Body&) = delete;
    ~Body();

    /// One for each storage, and how many there have been in all.
    std::vector<Write> writes;
    int write_count = 0;

   private:
    friend class ControlFlow;
    ControlFlow& flow_;
    Body* const outer_;
    const int number_;
    const int depth_;
    const size_t checks_before_;
    const size_t numbers_before_;
    const size_t views_before_;
  };

  /// The number of the innermost body, or 0.
  int region() const { return body_ != nullptr ? body_->number_ : 0; }
  /// Call it before the storage gets its new contents.
  void note_write(const std::shared_ptr<Storage>& storage);
  /// Those that were made in a body end with it.
  std::vector<PossibleView>& possible_views() { return possible_views_; }
  /// Takes back the nodes from this position on. Aliases may point to them, so they stay, but have no effect.
  void discard_from(size_t first);

 private:
  struct Check {
    Sym margin;
    /// The highest id among its sizes.
    int last_size;
    bool is_assertion;
  };

  struct Number {
    const Node* source;
    std::string topic;
    Sym size;
  };

  struct Refusal {
    Shape margins;
    size_t checks_before;
  };

  std::optional<Guesses> solve(const Refusal& refusal, const Guesses& guesses, int64_t least) const;

  Graph& graph_;
  Guesses guesses_;
  /// The id of the first size that depends on data.
  std::optional<int> first_number_;
  /// All checks, and the positions among them of those that a call has passed at this point.
  std::vector<Check> checks_;
  std::vector<size_t> passed_;
  Shape waived_;
  std::vector<Number> numbers_;
  std::vector<Refusal> refusals_;
  std::vector<PossibleView> possible_views_;
  Body* body_ = nullptr;
  int body_count_ = 0;
};

/// The guesses for one recording after another of the same graph.
class Guesser {
 public:
  explicit Guesser(Guesses first = {}) : guesses_(std::move(first)), tried_{guesses_} {}

  const Guesses& guesses() const { return guesses_; }
  /// After an operator has failed. Returns whether there are new guesses, with which to record again.
  bool revise(const ControlFlow& failed);

 private:
  Guesses guesses_;
  std::set<Guesses> tried_;
};

}  // namespace fusee
