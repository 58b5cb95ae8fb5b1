#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fusee::simulator {

/// A region's number in the upper bits, and an offset that may be negative.
using Pointer = uint64_t;

/// A GPU's global memory, and the shared memory of the one cluster that runs. It throws at any access whose outcome a
/// real device would leave to chance. Threads are numbered through the cluster.
class Memory {
 public:
  enum class Contents : uint8_t { settled, given, undefined };

  /// `settled` memory is never written.
  Pointer attach(std::string name, std::span<std::byte> bytes, Contents contents);

  void begin_launch(int threads, int cluster, int64_t shared_bytes, bool starts_early);
  void begin_cluster();
  void end_cluster() const;

  Pointer shared(int rank) const;
  Pointer peer(Pointer place, int64_t rank) const;
  static bool is_shared(Pointer place);

  void barrier(int rank) { block_synced_[rank] = ++now_; }
  void cluster_barrier() { cluster_synced_ = ++now_; }
  void await_predecessor(int thread) { has_waited_[thread] = true; }

  void require_aligned(Pointer place, int alignment) const;
  void read(int thread, Pointer place, void* to, int size);
  void write(int thread, Pointer place, const void* from, int size);
  /// The bytes for an atomic update.
  std::byte* update(int thread, Pointer place, int size);

  /// Nobody may touch the 16 bytes at `to` until the thread has waited for them. Without `reads` they become zeros.
  void start_copy(int thread, Pointer to, Pointer from, bool reads);
  void commit_copies(int thread) { ++batches_[thread]; }
  void await_copies(int thread, int64_t batches_left);

 private:
  static constexpr int16_t several = -1;

  /// The accesses to a byte that nothing has yet been ordered after. Time advances at each barrier.
  struct Touch {
    uint32_t time = 0;
    int16_t rank = 0;
    int16_t thread = 0;
  };

  enum class State : uint8_t { undefined, in_flight, defined };

  struct History {
    Touch write;
    Touch read;
    State state = State::undefined;
  };

  struct Region {
    std::string name;
    std::span<std::byte> bytes;
    /// Empty if settled.
    std::vector<History> history;
  };

  struct Span {
    std::byte* bytes;
    History* history;
  };

  struct Copy {
    Pointer to;
    int64_t batch;
  };

  std::string describe(Pointer place) const;
  Span reach(int thread, Pointer place, int size, bool writes);
  Touch touch(int thread) const;
  bool is_ordered(const Touch& earlier, const Touch& later) const;
  void join(Touch& known, const Touch& another) const;
  [[noreturn]] void fail_race(const char* access, int thread, Pointer place, const char* other_access) const;

  static constexpr int most_ranks = 16;
  /// Shared memory comes first, by rank.
  std::vector<Region> regions_{most_ranks};
  std::vector<std::byte> shared_bytes_;
  int threads_ = 1;
  int cluster_ = 1;
  bool starts_early_ = false;
  uint32_t now_ = 0;
  uint32_t launch_began_ = 0;
  uint32_t cluster_began_ = 0;
  uint32_t cluster_synced_ = 0;
  uint32_t last_peer_access_ = 0;
  std::vector<uint32_t> block_synced_;
  std::vector<char> has_waited_;
  std::vector<int64_t> batches_;
  std::vector<std::vector<Copy>> copies_;
};

}  // namespace fusee::simulator
