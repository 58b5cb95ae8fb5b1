#pragma once

#include <deque>
#include <list>

#include "generate/page_pool.h"

namespace fusee::generate {

/// Tokens that the model has read, or is about to, and where their keys, values and states lie.
struct CachedSequence {
  Tokens tokens;
  /// For each pool but the source's, with an entry for each token.
  std::vector<Slots> slots;

  size_t size() const { return tokens.size(); }
  void truncate(size_t count);
};

/// A model's pools, and the sequences that are kept for the prompts that may follow.
class KvCache {
 public:
  /// The pools share `budget` bytes.
  KvCache(const ModelTraits& traits, int64_t budget, size_t most_kept);

  CachedSequence empty();
  Slots empty_source() { return Slots(pools_.back()); }

  /// Adds a token. Its keys get slots if it `is_shown`, and the state after it if it `ends_step`. False if a pool is
  /// full, and then the sequence is as it was.
  bool append(CachedSequence& sequence, int64_t token, bool is_shown, bool ends_step, bool may_exceed);
  /// Frees the keys that have left their windows, and old states.
  void slide(CachedSequence& sequence) const;

  /// How many of `tokens` need not be read, given the first `count` of `known`.
  size_t reusable(const CachedSequence& known, size_t count, std::span<const int64_t> tokens) const;
  static CachedSequence prefix_of(const CachedSequence& sequence, size_t count);

  void keep(CachedSequence sequence);
  /// The longest start of `tokens` that a kept sequence has.
  CachedSequence find(std::span<const int64_t> tokens);
  /// Drops the kept sequence that was used longest ago. False if there is none.
  bool evict();

  /// Has the model's pools hold every slot that was handed out. True if any had to grow.
  bool grow(Model& model);
  int64_t pages_in_use() const;

 private:
  const ModelTraits& traits_;
  const size_t most_kept_;
  std::deque<PagePool> pools_;
  /// How many slots the model has for each.
  std::vector<int64_t> capacities_;
  /// The one that was used last comes first.
  std::list<CachedSequence> kept_;
};

}  // namespace fusee::generate
