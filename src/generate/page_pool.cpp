#include "generate/page_pool.h"

#include <algorithm>
#include <utility>

namespace fusee::generate {

PagePool::PagePool(int64_t page_slots, int64_t most_slots)
    : most_slots(most_slots),
      page_slots_(page_slots),
      reserved_pages_(discarded_slot / page_slots + 1),
      owners_(reserved_pages_ * page_slots),
      used_(reserved_pages_) {}

std::optional<int32_t> PagePool::take(int32_t previous, bool may_exceed) {
  int32_t slot = previous + 1;
  if (previous == blank_slot || slot % page_slots_ == 0 || owners_[slot] != 0) {
    if (free_pages_.empty()) {
      if (reach() + page_slots_ > (may_exceed ? INT32_MAX : most_slots)) return std::nullopt;
      free_pages_.insert(static_cast<int32_t>(used_.size()));
      used_.push_back(0);
      owners_.resize(used_.size() * page_slots_);
    }
    slot = static_cast<int32_t>(free_pages_.extract(free_pages_.begin()).value() * page_slots_);
  }
  retain(slot);
  return slot;
}

void PagePool::retain(int32_t slot) {
  if (slot != blank_slot && owners_[slot]++ == 0) ++used_[slot / page_slots_];
}

void PagePool::release(int32_t slot) {
  if (slot == blank_slot || --owners_[slot] > 0) return;
  if (const auto page = static_cast<int32_t>(slot / page_slots_); --used_[page] == 0) free_pages_.insert(page);
}

int64_t PagePool::pages_in_use() const { return std::ssize(used_) - reserved_pages_ - std::ssize(free_pages_); }

Slots::Slots(const Slots& other, size_t count)
    : pool_(other.pool_),
      slots_(other.slots_.begin(), other.slots_.begin() + static_cast<ptrdiff_t>(count)),
      first_held_(std::min(other.first_held_, count)) {
  for (const int32_t slot : slots_) pool_->retain(slot);
}

Slots& Slots::operator=(Slots other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(slots_, other.slots_);
  std::swap(first_held_, other.first_held_);
  return *this;
}

bool Slots::append(bool may_exceed) {
  const std::optional<int32_t> slot = pool_->take(slots_.empty() ? blank_slot : slots_.back(), may_exceed);
  if (slot) slots_.push_back(*slot);
  return slot.has_value();
}

void Slots::truncate(size_t count) {
  for (; slots_.size() > count; slots_.pop_back()) pool_->release(slots_.back());
  first_held_ = std::min(first_held_, count);
}

void Slots::release_before(size_t position) {
  for (; first_held_ < position; ++first_held_) pool_->release(std::exchange(slots_[first_held_], blank_slot));
}

}  // namespace fusee::generate
