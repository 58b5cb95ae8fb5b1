#pragma once

#include <optional>
#include <set>

#include "generate/model.h"

namespace fusee::generate {

/// Hands out the slots of one pool. A sequence fills a page before it takes another, so that its keys lie together.
/// Each slot counts its owners, so sequences share any prefix without copying, even part of a page.
class PagePool {
 public:
  PagePool(int64_t page_slots, int64_t most_slots);

  /// A slot with one owner: the one after `previous` if that is free, or else the first of a free page.
  std::optional<int32_t> take(int32_t previous, bool may_exceed);
  void retain(int32_t slot);
  void release(int32_t slot);

  /// How many slots the pool's memory must have by now, and the most that its budget allows.
  int64_t reach() const { return std::ssize(owners_); }
  const int64_t most_slots;
  int64_t pages_in_use() const;

 private:
  const int64_t page_slots_;
  /// The pages that hold the blank and the discarded slot.
  const int64_t reserved_pages_;
  std::vector<int32_t> owners_;
  /// For each page, its slots that have an owner.
  std::vector<int32_t> used_;
  /// The lowest goes first, which leaves the end of the pool's memory untouched.
  std::set<int32_t> free_pages_;
};

/// The slots of one sequence, by position. It owns them, and so does a copy.
class Slots {
 public:
  explicit Slots(PagePool& pool) : pool_(&pool) {}
  /// The first `count` of another's.
  Slots(const Slots& other, size_t count);
  Slots(const Slots& other) : Slots(other, other.size()) {}
  Slots(Slots&& other) noexcept = default;
  Slots& operator=(Slots other) noexcept;
  ~Slots() { truncate(0); }

  size_t size() const { return slots_.size(); }
  std::span<const int32_t> all() const { return slots_; }
  /// The slots before this position are gone.
  size_t first_held() const { return first_held_; }

  /// False if the pool is full.
  bool append(bool may_exceed);
  void append_blank() { slots_.push_back(blank_slot); }
  void truncate(size_t count);
  void release_before(size_t position);

 private:
  PagePool* pool_;
  std::vector<int32_t> slots_;
  size_t first_held_ = 0;
};

}  // namespace fusee::generate
