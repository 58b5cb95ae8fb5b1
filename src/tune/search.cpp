#include "tune/search.h"

#include <set>

#include "core/counters.h"
#include "core/log.h"
#include "measure/race.h"

namespace fusee::tune {
namespace {

/// So many of a knob's values meet the best so far. The rest wait until each knob has had its turn.
constexpr size_t most_rivals = 3;
constexpr double least_step = 1.01;
/// The share of a site's time that is kept for the last race.
constexpr double final_share = 0.25;

constexpr measure::Rules heat_rules{.most_rounds = 9, .sample_seconds = 5e-4, .drops_stragglers = true};
constexpr int final_rounds[] = {9, 41};

class Search {
 public:
  Search(Trials& trials, const CandidateBuilder& build, double seconds)
      : trials_(trials), build_(build), seconds_(seconds) {}

  Finding run() {
    trials_.begin_site();
    const std::optional<Entrant> usual = enter({});
    if (!usual) return {};
    best_ = *usual;
    for (bool has_rivals = true; has_rivals;) {
      has_rivals = false;
      for (size_t knob = 0; knob < best_.offers.size(); ++knob) has_rivals |= turn(best_.offers[knob]);
    }
    if (best_.choices.empty()) return {.seconds = usual_seconds_};
    const measure::Outcome last = race({*usual, best_}, {.seconds = final_share * seconds_,
                                                         .fewest_rounds = final_rounds[0],
                                                         .most_rounds = final_rounds[1],
                                                         .sample_seconds = heat_rules.sample_seconds});
    if (!last.is_clear || last.fastest != 1) return {.seconds = usual_seconds_};
    return {best_.choices, last.standings[0].over_fastest.middle, usual_seconds_};
  }

 private:
  struct Entrant {
    Choices choices;
    size_t number = 0;
    std::vector<Offer> offers;
  };

  double seconds_left() { return (1 - final_share) * seconds_ - (spent_ += watch_.lap()); }

  std::optional<Entrant> enter(const Choices& choices) {
    tried_.insert(choices);
    Candidate candidate;
    try {
      candidate = build_(choices);
    } catch (const Error& error) {
      log_line(fmt::format("tuning: a candidate does not compile: {}", error.what()));
      counter("tuning_failures") += 1;
      return std::nullopt;
    }
    const std::optional<size_t> number = candidate.offers.empty() ? std::nullopt : trials_.enter(candidate.request);
    if (!number) return std::nullopt;
    return Entrant{choices, *number, std::move(candidate.offers)};
  }

  measure::Outcome race(const std::vector<Entrant>& field, const measure::Rules& rules) {
    std::vector<measure::Contestant> contestants;
    for (const Entrant& entrant : field)
      contestants.push_back({"", [&](int64_t calls) { return trials_.time(entrant.number, calls); }});
    measure::Outcome outcome = measure::race(contestants, rules);
    if (field[0].choices.empty()) usual_seconds_ = outcome.standings[0].seconds.middle;
    return outcome;
  }

  /// Whether it found any value to try.
  bool turn(const Offer& offer) {
    std::vector<Entrant> field{best_};
    const size_t tried_before = tried_.size();
    for (const std::string& value : offer.values) {
      Choices choices = best_.choices;
      choices[offer.knob] = value;
      if (value == offer.values[0]) choices.erase(offer.knob);
      // However short the time, the default gets one rival.
      if (tried_.contains(choices) || field.size() > most_rivals || (tried_.size() > 1 && seconds_left() <= 0))
        continue;
      if (std::optional<Entrant> entrant = enter(choices)) field.push_back(std::move(*entrant));
    }
    if (field.size() > 1) {
      measure::Rules rules = heat_rules;
      rules.seconds = seconds_left();
      const measure::Outcome outcome = race(field, rules);
      const measure::Standing& holder = outcome.standings[0];
      if (outcome.fastest && (holder.end == measure::Standing::End::failed || holder.over_fastest.middle > least_step))
        best_ = field[*outcome.fastest];
    }
    return tried_.size() > tried_before;
  }

  Trials& trials_;
  const CandidateBuilder& build_;
  const double seconds_;
  Stopwatch watch_;
  double spent_ = 0;
  double usual_seconds_ = 0;
  std::set<Choices> tried_;
  Entrant best_;
};

}  // namespace

Finding search(Trials& trials, const CandidateBuilder& build, double seconds) {
  return Search(trials, build, seconds).run();
}

}  // namespace fusee::tune
