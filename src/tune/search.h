#pragma once

#include "graph/sites.h"
#include "tune/trials.h"

namespace fusee::tune {

struct Candidate {
  Request request;
  /// What else could have been chosen. One knob's value may change what another offers.
  std::vector<Offer> offers;
};

/// Compiles a site with these choices. It may throw.
using CandidateBuilder = std::function<Candidate(const Choices&)>;

struct Finding {
  /// Empty if the default stands.
  Choices choices;
  /// The default's time over theirs.
  double gain = 1;
  /// Of a call of the default, or 0 if it was never timed.
  double seconds = 0;
};

/// Turns one knob at a time and keeps each improvement, until none is left or the time is up. The best then meets the
/// default in a race of their own, since the samples that picked it are biased in its favour.
Finding search(Trials& trials, const CandidateBuilder& build, double seconds);

}  // namespace fusee::tune
