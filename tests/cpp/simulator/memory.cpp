#include "memory.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace fusee::simulator {
namespace {

constexpr int offset_bits = 48;
constexpr int copy_bytes = 16;

Pointer start_of(size_t region) { return Pointer{region + 1} << offset_bits; }
size_t region_of(Pointer place) { return ((place + (Pointer{1} << (offset_bits - 1))) >> offset_bits) - 1; }
int64_t offset_of(Pointer place) { return static_cast<int64_t>(place - start_of(region_of(place))); }

}  // namespace

Pointer Memory::attach(std::string name, std::span<std::byte> bytes, Contents contents) {
  const History history{.state = contents == Contents::given ? State::defined : State::undefined};
  regions_.push_back({std::move(name), bytes, std::vector(contents == Contents::settled ? 0 : bytes.size(), history)});
  return start_of(regions_.size() - 1);
}

void Memory::begin_launch(int threads, int cluster, int64_t shared_bytes, bool starts_early) {
  require(cluster <= 8, "a cluster of {} blocks is not portable", cluster);
  threads_ = threads;
  cluster_ = cluster;
  starts_early_ = starts_early;
  launch_began_ = ++now_;
  shared_bytes_.resize(cluster * shared_bytes);
  for (int rank = 0; rank < cluster; ++rank)
    regions_[rank] = {"shared memory", std::span(shared_bytes_).subspan(rank * shared_bytes, shared_bytes)};
}

void Memory::begin_cluster() {
  cluster_began_ = cluster_synced_ = ++now_;
  block_synced_.assign(cluster_, now_);
  has_waited_.assign(threads_ * cluster_, !starts_early_);
  batches_.assign(threads_ * cluster_, 0);
  copies_.assign(threads_ * cluster_, {});
  for (int rank = 0; rank < cluster_; ++rank) regions_[rank].history.assign(regions_[rank].bytes.size(), {});
}

void Memory::end_cluster() const {
  require(last_peer_access_ < cluster_synced_, "a block may exit while a peer still uses its shared memory");
  // The next kernel waits for this one alone, and relies on it to have waited for those before.
  require(std::ranges::count(has_waited_, false) == 0, "a thread exits without await_predecessor");
}

Pointer Memory::shared(int rank) const { return start_of(rank); }
bool Memory::is_shared(Pointer place) { return region_of(place) < most_ranks; }

Pointer Memory::peer(Pointer place, int64_t rank) const {
  require(is_shared(place), "peer_memory is given {}", describe(place));
  require(rank >= 0 && rank < cluster_, "a cluster of {} has no block {}", cluster_, rank);
  return start_of(rank) + offset_of(place);
}

std::string Memory::describe(Pointer place) const {
  if (region_of(place) >= regions_.size()) return "a wild address";
  const Region& region = regions_[region_of(place)];
  return fmt::format("byte {} of {} ({} bytes)", offset_of(place), region.name, region.bytes.size());
}

void Memory::require_aligned(Pointer place, int alignment) const {
  if ((place & (alignment - 1)) != 0) fail("misaligned: {} is not a multiple of {}", describe(place), alignment);
}

Memory::Span Memory::reach(int thread, Pointer place, int size, bool writes) {
  const char* access = writes ? "writes" : "reads";
  const size_t number = region_of(place);
  const int64_t offset = offset_of(place);
  if (number >= regions_.size() || offset < 0 || offset + size > std::ssize(regions_[number].bytes))
    fail("out of bounds: thread {} {} {} bytes at {}", thread, access, size, describe(place));
  require_aligned(place, size);
  Region& region = regions_[number];
  if (region.history.empty()) {
    if (writes) fail("thread {} writes {}, which is read-only", thread, describe(place));
    return {&region.bytes[offset], nullptr};
  }
  if (!is_shared(place) && !has_waited_[thread])
    fail("thread {} {} {} before await_predecessor", thread, access, describe(place));
  if (is_shared(place) && static_cast<int>(number) != thread / threads_) {
    require(cluster_synced_ != cluster_began_, "thread {} {} a peer that may not have started", thread, access);
    last_peer_access_ = now_;
  }
  return {&region.bytes[offset], &region.history[offset]};
}

Memory::Touch Memory::touch(int thread) const {
  return {now_, static_cast<int16_t>(thread / threads_), static_cast<int16_t>(thread)};
}

bool Memory::is_ordered(const Touch& earlier, const Touch& later) const {
  if (earlier.time < cluster_began_) return earlier.time < launch_began_;
  return earlier.time < cluster_synced_ || earlier.thread == later.thread ||
         (earlier.rank == later.rank && earlier.time < block_synced_[later.rank]);
}

void Memory::join(Touch& known, const Touch& another) const {
  if (is_ordered(known, another)) {
    known = another;
  } else if (known.time >= cluster_began_) {
    known = {now_, known.rank == another.rank ? known.rank : several, several};
  }
}

void Memory::fail_race(const char* access, int thread, Pointer place, const char* other_access) const {
  fail("race: thread {} {} {}, which another thread {} with no barrier between", thread, access, describe(place),
       other_access);
}

void Memory::read(int thread, Pointer place, void* to, int size) {
  const auto [bytes, history] = reach(thread, place, size, false);
  std::memcpy(to, bytes, size);
  const Touch now = touch(thread);
  for (int i = 0; history != nullptr && i < size; ++i) {
    if (history[i].state != State::defined)
      fail("thread {} reads {}, which {}", thread, describe(place + i),
           history[i].state == State::in_flight ? "a copy has yet to reach" : "nothing wrote");
    if (!is_ordered(history[i].write, now)) fail_race("reads", thread, place + i, "wrote");
    join(history[i].read, now);
  }
}

void Memory::write(int thread, Pointer place, const void* from, int size) {
  const auto [bytes, history] = reach(thread, place, size, true);
  // A scatter with equal indices leaves any one of its values, as in PyTorch.
  const bool may_overlap = !is_shared(place) || std::memcmp(bytes, from, size) == 0;
  const Touch now = touch(thread);
  for (int i = 0; i < size; ++i) {
    if (history[i].state == State::in_flight)
      fail("thread {} writes {}, which a copy has yet to reach", thread, describe(place + i));
    if (!is_ordered(history[i].read, now)) fail_race("writes", thread, place + i, "read");
    if (!may_overlap && !is_ordered(history[i].write, now)) fail_race("writes", thread, place + i, "wrote");
    join(history[i].write, now);
    history[i].state = State::defined;
  }
  std::memcpy(bytes, from, size);
}

std::byte* Memory::update(int thread, Pointer place, int size) {
  const auto [bytes, history] = reach(thread, place, size, true);
  if (history->state != State::defined) fail("thread {} adds to {}, which nothing wrote", thread, describe(place));
  const std::vector<std::byte> old(bytes, bytes + size);
  write(thread, place, old.data(), size);
  return bytes;
}

void Memory::start_copy(int thread, Pointer to, Pointer from, bool reads) {
  require(region_of(to) == static_cast<size_t>(thread / threads_) && !is_shared(from),
          "a copy must go from global memory to the block's own");
  std::byte piece[copy_bytes]{};
  if (reads) read(thread, from, piece, copy_bytes);
  write(thread, to, piece, copy_bytes);
  for (History& history : std::span(reach(thread, to, copy_bytes, true).history, copy_bytes))
    history.state = State::in_flight;
  copies_[thread].push_back({to, batches_[thread]});
}

void Memory::await_copies(int thread, int64_t batches_left) {
  std::erase_if(copies_[thread], [&](const Copy& copy) {
    if (copy.batch >= batches_[thread] - batches_left) return false;
    std::fill_n(reach(thread, copy.to, copy_bytes, true).history, copy_bytes,
                History{.write = touch(thread), .state = State::defined});
    return true;
  });
}

}  // namespace fusee::simulator
