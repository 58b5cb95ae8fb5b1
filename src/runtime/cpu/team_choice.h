#pragma once

#include <cmath>
#include <cstdint>

namespace fusee {

/// Decides whether some launches go to a team of threads, or stay with the caller. The bits are the same either way.
///
/// A team costs under a microsecond if its threads spin on neighbouring cores, several if they lie far apart, and tens
/// if they sleep. No model foresees that, so both ways are timed in short rounds, and the quicker one is used.
class TeamChoice {
 public:
  bool wakes_team() const { return wakes_team_; }
  /// Whether the work is so small that only the lightest team can gain.
  bool is_tiny() const { return alone_ < 16e-6; }
  /// Takes the time of so many runs, which followed `wakes_team`.
  void record(double seconds, int64_t runs = 1);

 private:
  void end_round();

  bool wakes_team_ = true;
  bool is_trial_ = false;
  /// The quickest run of each way's last round.
  double together_ = INFINITY;
  double alone_ = INFINITY;
  double quickest_ = INFINITY;
  double warming_ = 0;
  int runs_ = 0;
  /// The slower way gets another trial after `patience_` rounds, which doubles each time that it loses.
  int rounds_ = 0;
  int patience_ = 2;
};

}  // namespace fusee
