#include "runtime/cpu/team_choice.h"

#include <algorithm>
#include <utility>

namespace fusee {
namespace {

/// A round's runs count only after so long, when the caches are filled and the threads are awake.
constexpr double seconds_to_warm = 200e-6;
constexpr int runs_per_round = 4;
constexpr int least_patience = 2;
constexpr int most_patience = 64;
/// Work that takes a team longer than this is worth waking it for.
constexpr double longest_in_doubt = 150e-6;
/// Warm caches do not make up for such a ratio.
constexpr double hopeless = 4;

}  // namespace

void TeamChoice::record(double seconds, int64_t runs) {
  const double each = seconds / static_cast<double>(runs);
  const bool gives_up = is_trial_ && !wakes_team_ && each > hopeless * longest_in_doubt;
  if (warming_ < seconds_to_warm && !gives_up) {
    warming_ += seconds;
    return;
  }
  quickest_ = std::min(quickest_, each);
  if (++runs_ == runs_per_round || gives_up) end_round();
}

void TeamChoice::end_round() {
  (wakes_team_ ? together_ : alone_) = std::exchange(quickest_, INFINITY);
  warming_ = 0;
  runs_ = 0;
  const bool team_wins = together_ < alone_;
  const bool had_won = wakes_team_ != is_trial_;
  if (team_wins != had_won) {
    patience_ = least_patience;
  } else if (is_trial_) {
    patience_ = std::min(2 * patience_, most_patience);
  }
  rounds_ = is_trial_ || team_wins != had_won ? 0 : std::min(rounds_ + 1, most_patience);
  const bool is_in_doubt = together_ < longest_in_doubt && (std::isinf(alone_) || alone_ < hopeless * together_);
  is_trial_ = rounds_ >= patience_ && (!team_wins || is_in_doubt);
  wakes_team_ = team_wins != is_trial_;
}

}  // namespace fusee
