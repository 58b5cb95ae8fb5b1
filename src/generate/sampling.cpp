#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/error.h"

namespace fusee::generate {
namespace {

/// A whole vocabulary of tokens that lie this far below the best is less likely than one draw in 10^7.
constexpr float negligible_gap = 30;

struct Candidate {
  float weight;
  int64_t token;

  bool operator<(const Candidate& other) const {
    return weight != other.weight ? weight > other.weight : token < other.token;
  }
};

/// Calls `visit` for every logit that is NaN or above `floor`, which it may raise. Few are, so they are tested in runs.
template <class Visit>
void for_each_above(std::span<const float> logits, const float& floor, Visit visit) {
  using Floats = float __attribute__((vector_size(16)));
  constexpr size_t run = 16;
  for (size_t first = 0; first < logits.size(); first += run) {
    if (first + run <= logits.size()) {
      Floats parts[4];
      std::memcpy(parts, &logits[first], sizeof parts);
      const auto below = (parts[0] <= floor) & (parts[1] <= floor) & (parts[2] <= floor) & (parts[3] <= floor);
      if ((below[0] & below[1] & below[2] & below[3]) != 0) continue;
    }
    for (size_t token = first; token < std::min(first + run, logits.size()); ++token)
      if (!(logits[token] <= floor)) visit(static_cast<int64_t>(token));
  }
}

/// As `argmax`: NaN wins, and ties go to the first.
int64_t likeliest(std::span<const float> logits) {
  float highest = -INFINITY;
  int64_t best = 0;
  for_each_above(logits, highest, [&](int64_t token) {
    if (std::isnan(logits[best])) return;
    best = token;
    highest = logits[token];
  });
  return best;
}

/// Those that `top_k` leaves, with their logits.
std::vector<Candidate> candidates_in(std::span<const float> logits, float floor, int64_t top_k) {
  std::vector<Candidate> candidates;
  const auto prune = [&] {
    if (top_k == 0 || std::ssize(candidates) <= top_k) return;
    std::nth_element(candidates.begin(), candidates.begin() + top_k - 1, candidates.end());
    floor = std::nextafter(candidates[top_k - 1].weight, -INFINITY);
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight <= floor; });
  };
  size_t next_pruning = 0;
  for_each_above(logits, floor, [&](int64_t token) {
    require(!std::isnan(logits[token]), "fusee: cannot rank the tokens, since a score is NaN");
    candidates.push_back({logits[token], token});
    if (candidates.size() < next_pruning) return;
    prune();
    next_pruning = 2 * candidates.size();
  });
  prune();
  return candidates;
}

double total_of(const std::vector<Candidate>& candidates) {
  return std::accumulate(candidates.begin(), candidates.end(), 0.0,
                         [](double sum, const Candidate& x) { return sum + x.weight; });
}

void keep_nucleus(std::vector<Candidate>& candidates, float top_p) {
  const double total = total_of(candidates);
  // Together these have too little to reach into the nucleus, and need no sorting.
  const double slight = (1 - top_p) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < std::min(slight, 1.0); });
  std::sort(candidates.begin(), candidates.end());
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && (kept == 0 || sum < top_p * total);)
    sum += candidates[kept++].weight;
  candidates.resize(kept);
}

}  // namespace

Tokens likeliest_tokens(std::span<const float> scores, size_t count) {
  if (scores.empty()) return {};
  std::vector<Candidate> candidates = candidates_in(scores, -INFINITY, static_cast<int64_t>(count));
  std::sort(candidates.begin(), candidates.end());
  Tokens tokens;
  for (size_t i = 0; i < std::min(count, candidates.size()); ++i) tokens.push_back(candidates[i].token);
  return tokens;
}

int64_t choose_token(std::span<const float> logits, const Sampling& sampling, std::mt19937_64& random) {
  const int64_t best = likeliest(logits);
  if (sampling.temperature == 0) return best;
  const float highest = logits[best];
  require(std::isfinite(highest), "fusee: cannot sample a token, since the highest logit is {}", highest);
  const float floor = std::nextafter(highest - negligible_gap * sampling.temperature, -INFINITY);
  std::vector<Candidate> candidates = candidates_in(logits, floor, sampling.top_k);
  for (Candidate& candidate : candidates)
    candidate.weight = std::exp((candidate.weight - highest) / sampling.temperature);
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < sampling.min_p; });
  // The standard's distributions differ between libraries, and a seed should not.
  double rest = std::ldexp(static_cast<double>(random() >> 11), -53) * total_of(candidates);
  for (const Candidate& candidate : candidates) {
    rest -= candidate.weight;
    if (rest < 0) return candidate.token;
  }
  return best;
}

}  // namespace fusee::generate
