#include "tune/tune.h"

#include <numeric>

#include "compile/stages.h"
#include "core/join.h"
#include "core/log.h"
#include "measure/report.h"
#include "tune/store.h"
#include "tune/tunables.h"

namespace fusee::tune {
namespace {

/// A site with less of its graph's cost could not gain more than the noise.
constexpr double least_share = 0.005;
constexpr double share_for_algorithms = 0.35;

std::string describe(const Finding& finding) {
  if (finding.seconds == 0) return "not measured";
  const std::string usual = measure::describe_seconds(finding.seconds);
  if (finding.choices.empty()) return usual + ", and the default stays";
  return fmt::format("{}, and {:.2f} times as fast with {}", usual, finding.gain,
                     join(finding.choices, [](const auto& choice) { return choice.first + ' ' + choice.second; }));
}

class Tuner {
 public:
  Tuner(const CompileOptions& options, const Settings& settings)
      : settings_(settings), store_(describe_hardware(options)) {}

  /// Each site gets its share, by cost, of the time that is left until `end`.
  void search_all(std::vector<Tunable> sites, double graph_cost, double end) {
    std::erase_if(sites, [&](const Tunable& site) {
      const Result* known = store_.find(site.key);
      return site.cost < least_share * graph_cost || (known != nullptr && known->budget >= settings_.seconds);
    });
    double cost = std::transform_reduce(sites.begin(), sites.end(), 0.0, std::plus(), std::mem_fn(&Tunable::cost));
    for (size_t i = 0; i < sites.size(); cost -= sites[i++].cost) {
      const double left = end - (spent_ += watch_.lap());
      const Finding finding = left > 0 ? search(trials(), sites[i].build, left * sites[i].cost / cost) : Finding();
      keep(sites[i], finding);
      settings_.progress(fmt::format("tuning {} of {}, {}: {}", i + 1, sites.size(), sites[i].name, describe(finding)));
    }
  }

  Schedules schedules() const { return store_.schedules(); }

 private:
  Trials& trials() {
    if (!trials_) trials_.emplace(settings_.worker);
    return *trials_;
  }

  /// A site that the time did not reach is noted too, so that the next compile makes no trials.
  void keep(const Tunable& site, const Finding& finding) {
    const Result* known = store_.find(site.key);
    Result result =
        known != nullptr && known->gain > finding.gain ? *known : Result{site.name, finding.choices, finding.gain};
    result.budget = settings_.seconds;
    store_.add(site.key, std::move(result));
    try {
      if (can_save_) store_.save();
    } catch (const Error& error) {
      can_save_ = false;
      settings_.progress(fmt::format("the results of tuning will not be kept: {}", error.what()));
    }
  }

  const Settings& settings_;
  Store store_;
  bool can_save_ = true;
  std::optional<Trials> trials_;
  Stopwatch watch_;
  double spent_ = 0;
};

}  // namespace

Schedules stored_schedules(const CompileOptions& options) { return Store(describe_hardware(options)).schedules(); }

Schedules tune(const Graph& graph, CompileOptions options, const Settings& settings) {
  validate(options.passes);
  Tuner tuner(options, settings);
  options.schedules = tuner.schedules();
  Tunables sites = find_tunables(graph, options);
  tuner.search_all(sites.algorithms, sites.cost, share_for_algorithms * settings.seconds);
  if (Schedules now = tuner.schedules(); now.digest != options.schedules.digest) {
    options.schedules = std::move(now);
    sites = find_tunables(graph, options);
  }
  tuner.search_all(sites.kernels, sites.cost, settings.seconds);
  return tuner.schedules();
}

}  // namespace fusee::tune
