#include "generate/kv_cache.h"

#include <algorithm>

namespace fusee::generate {
namespace {

using Kind = PoolTraits::Kind;

/// With heads of 64 halves, a page has 2 KB of each head, which the hardware prefetches as one stream.
constexpr int64_t keys_per_page = 16;
/// A window keeps so many keys more than it needs, for a prompt that differs in the last few tokens.
constexpr int64_t window_slack = 32;
/// The budget is divided as a sequence of this length would use it.
constexpr int64_t usual_length = 2048;
/// Reading fewer tokens again takes about as long as one step.
constexpr size_t shortest_prefix = 16;

int64_t page_slots(const PoolTraits& pool) { return pool.kind == Kind::state ? 1 : keys_per_page; }

double usual_slots(const PoolTraits& pool, const ModelTraits& traits) {
  const int64_t length = traits.context > 0 ? std::min(traits.context, usual_length) : usual_length;
  if (pool.kind == Kind::state) return 2;
  return static_cast<double>(pool.window > 0 ? std::min(pool.window + window_slack + traits.chunk, length) : length);
}

}  // namespace

void CachedSequence::truncate(size_t count) {
  if (count < tokens.size()) tokens.resize(count);
  for (Slots& own : slots) own.truncate(count);
}

KvCache::KvCache(const ModelTraits& traits, int64_t budget, size_t most_kept)
    : traits_(traits), most_kept_(most_kept), capacities_(traits.pools.size()) {
  double usual_bytes = 1;
  for (const PoolTraits& pool : traits.pools)
    usual_bytes += usual_slots(pool, traits) * static_cast<double>(pool.slot_bytes);
  for (const PoolTraits& pool : traits.pools)
    pools_.emplace_back(
        page_slots(pool),
        std::min<double>(usual_slots(pool, traits) * static_cast<double>(budget) / usual_bytes, INT32_MAX));
}

CachedSequence KvCache::empty() {
  CachedSequence sequence;
  for (size_t pool = 0; pool < pools_.size(); ++pool)
    if (traits_.pools[pool].kind != Kind::source) sequence.slots.emplace_back(pools_[pool]);
  return sequence;
}

bool KvCache::append(CachedSequence& sequence, int64_t token, bool is_shown, bool ends_step, bool may_exceed) {
  for (size_t pool = 0; pool < sequence.slots.size(); ++pool) {
    Slots& slots = sequence.slots[pool];
    if (!(traits_.pools[pool].kind == Kind::state ? ends_step : is_shown)) {
      slots.append_blank();
    } else if (!slots.append(may_exceed)) {
      sequence.truncate(sequence.size());
      return false;
    }
  }
  sequence.tokens.push_back(token);
  return true;
}

void KvCache::slide(CachedSequence& sequence) const {
  for (size_t pool = 0; pool < sequence.slots.size(); ++pool) {
    const PoolTraits& traits = traits_.pools[pool];
    if (traits.kind == Kind::keys && traits.window == 0) continue;
    const size_t held = traits.kind == Kind::state ? 1 : traits.window + window_slack;
    sequence.slots[pool].release_before(sequence.size() - std::min(held, sequence.size()));
  }
}

size_t KvCache::reusable(const CachedSequence& known, size_t count, std::span<const int64_t> tokens) const {
  const size_t common = std::ranges::mismatch(tokens, std::span(known.tokens).first(count)).in1 - tokens.begin();
  if (common < shortest_prefix) return 0;
  for (size_t pool = 0; pool < known.slots.size(); ++pool) {
    const Slots& slots = known.slots[pool];
    const PoolTraits& traits = traits_.pools[pool];
    if (traits.kind == Kind::state ? slots.all()[common - 1] == blank_slot
                                   : slots.first_held() > 0 && slots.first_held() + traits.window > common + 1)
      return 0;
  }
  return common;
}

CachedSequence KvCache::prefix_of(const CachedSequence& sequence, size_t count) {
  CachedSequence prefix{{sequence.tokens.begin(), sequence.tokens.begin() + static_cast<ptrdiff_t>(count)}};
  for (const Slots& slots : sequence.slots) prefix.slots.emplace_back(slots, count);
  return prefix;
}

void KvCache::keep(CachedSequence sequence) {
  if (sequence.size() < shortest_prefix) return;
  std::erase_if(
      kept_, [&](const CachedSequence& old) { return reusable(sequence, sequence.size(), old.tokens) == old.size(); });
  kept_.push_front(std::move(sequence));
  if (kept_.size() > most_kept_) evict();
}

CachedSequence KvCache::find(std::span<const int64_t> tokens) {
  const auto length_in = [&](const CachedSequence& known) { return reusable(known, known.size(), tokens); };
  const auto best = std::ranges::max_element(kept_, {}, length_in);
  if (best == kept_.end() || length_in(*best) == 0) return empty();
  kept_.splice(kept_.begin(), kept_, best);
  return prefix_of(*best, length_in(*best));
}

bool KvCache::evict() {
  if (kept_.empty()) return false;
  kept_.pop_back();
  return true;
}

bool KvCache::grow(Model& model) {
  bool has_grown = false;
  for (size_t number = 0; number < pools_.size(); ++number) {
    const PagePool& pool = pools_[number];
    if (pool.reach() <= capacities_[number]) continue;
    // Growing copies the pool, and so has to be rare.
    const int64_t roomy = 2 * pool.reach();
    const int64_t slots = pool.reach() <= pool.most_slots ? std::min(roomy, pool.most_slots) : pool.reach() * 5 / 4;
    model.resize(number, slots);
    capacities_[number] = slots;
    has_grown = true;
  }
  return has_grown;
}

int64_t KvCache::pages_in_use() const {
  int64_t pages = 0;
  for (const PagePool& pool : pools_) pages += pool.pages_in_use();
  return pages;
}

}  // namespace fusee::generate
