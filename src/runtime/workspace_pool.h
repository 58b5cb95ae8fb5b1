#pragma once

#include <array>
#include <atomic>
#include <memory>

namespace fusee {

/// The workspaces of finished calls. No lock guards them, so a fork cannot leave one held.
template <class Workspace>
class WorkspacePool {
 public:
  ~WorkspacePool() {
    for (std::atomic<Workspace*>& place : idle_) delete place.load();
  }

  /// Null if no idle one fits.
  template <class Predicate>
  std::unique_ptr<Workspace> take(Predicate fits) {
    for (std::atomic<Workspace*>& place : idle_) {
      if (place.load(std::memory_order_relaxed) == nullptr) continue;
      std::unique_ptr<Workspace> workspace(place.exchange(nullptr));
      if (workspace && fits(*workspace)) return workspace;
      if (workspace) give_back(std::unique_ptr<Workspace>(place.exchange(workspace.release())));
    }
    return nullptr;
  }

  std::unique_ptr<Workspace> take() {
    return take([](const Workspace&) { return true; });
  }

  /// The one that has been idle for longest makes room.
  void give_back(std::unique_ptr<Workspace> workspace) {
    for (size_t place = 0; place < idle_.size() && workspace; ++place)
      workspace.reset(idle_[place].exchange(workspace.release()));
  }

 private:
  std::array<std::atomic<Workspace*>, 64> idle_{};
};

}  // namespace fusee
