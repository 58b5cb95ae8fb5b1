#include "graph/sites.h"

#include <algorithm>
#include <cmath>

#include "core/counters.h"

namespace fusee {

size_t Knobs::pick(const std::string& knob, std::vector<std::string> values) const {
  if (site_ == nullptr || values.size() < 2) return 0;
  const auto wanted = site_->wanted.find(knob);
  const auto found = wanted == site_->wanted.end() ? values.end() : std::ranges::find(values, wanted->second);
  const size_t position = found == values.end() ? 0 : found - values.begin();
  if (position != 0) counter("tuned_choices") += 1;
  if (std::ranges::count(site_->offers, knob, &Offer::knob) == 0) site_->offers.push_back({knob, std::move(values)});
  return position;
}

int64_t Knobs::pick(const std::string& knob, int64_t usual, std::vector<int64_t> others) const {
  if (site_ == nullptr) return usual;
  const auto distance = [&](int64_t value) {
    return std::pair(std::abs(std::log1p(static_cast<double>(value)) - std::log1p(static_cast<double>(usual))), value);
  };
  others.push_back(usual);
  std::ranges::sort(others, {}, distance);
  others.erase(std::ranges::unique(others).begin(), others.end());
  std::vector<std::string> values;
  for (const int64_t value : others) values.push_back(std::to_string(value));
  return others[pick(knob, std::move(values))];
}

bool Knobs::pick_switch(const std::string& knob, bool usual) const {
  return usual == (pick(knob, {usual ? "on" : "off", usual ? "off" : "on"}) == 0);
}

void Knobs::withdraw() {
  if (site_ != nullptr) --site_->uses;
  site_ = nullptr;
}

Knobs Sites::visit(const std::string& key, const Node* node, size_t note) {
  const auto [entry, is_new] = visited.try_emplace(key);
  if (is_new) entry->second = {.wanted = look_up ? look_up(key) : Choices(), .node = node, .note = note};
  ++entry->second.uses;
  return Knobs(entry->second);
}

}  // namespace fusee
