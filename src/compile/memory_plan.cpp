#include "compile/memory_plan.h"

#include <algorithm>
#include <numeric>

namespace fusee {
namespace {

std::vector<int> temporaries_of(const Step& step) {
  std::vector<int> temporaries;
  for (const BufferId& buffer : buffers_of(step))
    if (buffer.space == BufferId::Space::temporary && std::ranges::count(temporaries, buffer.index) == 0)
      temporaries.push_back(buffer.index);
  return temporaries;
}

class Slots {
 public:
  /// Of the free slots that fit without much waste, the one freed last, which is the likeliest to be in the cache.
  /// Failing that, the one nearest in size.
  int take(int64_t bytes) {
    const auto misfit = [&](int slot) {
      return bytes_[slot] < bytes ? 2 * (bytes - bytes_[slot]) : std::max<int64_t>(bytes_[slot] - 2 * bytes, 0);
    };
    const auto best = std::ranges::min_element(free_, {}, misfit);
    // A small value that lives long must not keep a large slot from others.
    if (best == free_.end() || bytes_[*best] / 16 > bytes) {
      bytes_.push_back(bytes);
      return count() - 1;
    }
    const int slot = *best;
    free_.erase(best);
    bytes_[slot] = std::max(bytes_[slot], bytes);
    return slot;
  }

  void release(int slot) { free_.insert(free_.begin(), slot); }
  int count() const { return static_cast<int>(bytes_.size()); }
  int64_t total_bytes() const { return std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0}); }

 private:
  std::vector<int64_t> bytes_;
  std::vector<int> free_;
};

}  // namespace

int64_t plan_memory(Program& program) {
  std::vector<const Step*> last_use(program.temporaries.size());
  for (const Step& step : program.steps)
    for (int temporary : temporaries_of(step)) last_use[temporary] = &step;

  Slots slots;
  std::vector<bool> placed(program.temporaries.size());
  for (const Step& step : program.steps) {
    const std::vector<int> used = temporaries_of(step);
    for (int temporary : used) {
      if (!placed[temporary])
        program.temporaries[temporary].slot = slots.take(program.temporaries[temporary].bytes.hint());
      placed[temporary] = true;
    }
    for (int temporary : used)
      if (last_use[temporary] == &step) slots.release(program.temporaries[temporary].slot);
  }
  // An empty one may be in no step, and so can share any slot.
  for (size_t temporary = 0; temporary < placed.size(); ++temporary)
    if (!placed[temporary]) slots.release(program.temporaries[temporary].slot = slots.take(0));
  program.slot_count = slots.count();
  return slots.total_bytes();
}

}  // namespace fusee
