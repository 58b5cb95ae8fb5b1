#include "runtime/bound_launches.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "runtime/places.h"

namespace fusee {

BoundLaunches::BoundLaunches(const Program& program, std::span<const int64_t> sizes) {
  const Places places(program);
  bound_.resize(places.count);
  uses_.resize(places.count);
  for (const Step& any_step : program.steps) {
    const auto* step = std::get_if<LaunchStep>(&any_step);
    if (step == nullptr) {
      segments.push_back({.step = &any_step});
      continue;
    }
    BoundLaunch launch{step, step->blocks.evaluate(sizes), std::vector<uint64_t>(step->buffers.size())};
    if (launch.blocks <= 0) continue;
    launch.position = &any_step - program.steps.data();
    require(launch.blocks <= INT32_MAX, "fusee: the kernel {} would need {} blocks, more than a GPU can number",
            program.device_functions[step->function].name, launch.blocks);
    for (const LaunchInteger& integer : step->integers) launch.arguments.push_back(integer.evaluate(sizes));
    if (segments.empty() || segments.back().step != nullptr) segments.emplace_back();
    for (size_t i = 0; i < step->buffers.size(); ++i)
      uses_[places.of(step->buffers[i])].push_back({segments.size() - 1, segments.back().launches.size(), i});
    segments.back().launches.push_back(std::move(launch));
  }
}

bool BoundLaunches::resize(const Program& program, std::span<const int64_t> sizes) {
  const BoundLaunches resized(program, sizes);
  const auto has_same_steps = [](const Segment& a, const Segment& b) {
    return a.step == b.step && std::ranges::equal(a.launches, b.launches, {}, &BoundLaunch::step, &BoundLaunch::step);
  };
  if (!std::ranges::equal(segments, resized.segments, has_same_steps)) return false;
  for (size_t segment = 0; segment < segments.size(); ++segment)
    for (size_t i = 0; i < segments[segment].launches.size(); ++i) {
      BoundLaunch& launch = segments[segment].launches[i];
      const BoundLaunch& wanted = resized.segments[segment].launches[i];
      launch.is_stale |= std::exchange(launch.blocks, wanted.blocks) != wanted.blocks;
      for (size_t integer = launch.step->buffers.size(); integer < launch.arguments.size(); ++integer)
        launch.is_stale |=
            std::exchange(launch.arguments[integer], wanted.arguments[integer]) != wanted.arguments[integer];
    }
  return true;
}

void BoundLaunches::bind(std::span<const uint64_t> addresses) {
  for (size_t place = 0; place < addresses.size(); ++place) {
    if (addresses[place] == bound_[place]) continue;
    bound_[place] = addresses[place];
    for (const Use& use : uses_[place]) {
      BoundLaunch& launch = segments[use.segment].launches[use.launch];
      launch.arguments[use.argument] = addresses[place];
      launch.is_stale = true;
    }
  }
}

}  // namespace fusee
