#include "kernel/gpu/row_schedule.h"

#include <algorithm>
#include <bit>

#include "kernel/gpu/block.h"
#include "kernel/gpu/vector_width.h"

namespace fusee::kernel::simt {
namespace {

/// With so many elements each thread has 64 bytes or more under way, and a processor still holds 1024 threads.
constexpr int most_values = 32;
constexpr int most_kept_steps = 16;
constexpr int most_streamed_steps = 8;
constexpr int threads_per_processor = 1024;
/// A larger block would leave each thread too few registers.
constexpr int largest_block = 512;
/// A symbolic length may be far longer in the next call than it was in the example.
constexpr int64_t shortest_guess = 128;
/// One thread takes a window of up to so many positions, and unrolls it if that makes no more than so many elements.
constexpr int64_t largest_window = 27;
constexpr int64_t most_unrolled_values = 72;
/// A second launch takes as long as several batches do.
constexpr int64_t fewest_batches_to_split = 8;
constexpr int fused_lanes = 4;
/// An element of a fused group may take many instructions and registers.
constexpr int most_fused_steps = 4;

int64_t guess(const Sym& size) { return size.is_constant() ? size.constant() : std::max(size.hint(), shortest_guess); }
int64_t pieces(int64_t size, int64_t each) { return (size + each - 1) / each; }

/// The least power of two that reaches `count`, but no more than `most`.
int covering(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

const RowLoops& row_of(const RowPart& part) { return part.per_row.statistics[0]; }

bool is_window(const RowPart& part) {
  return !part.lies_along_rows && proves_at_most(row_of(part).length(), largest_window);
}

int lanes_for(const RowPart& part, const Group& group, const Target& target) {
  const Node& operand = *group.anchor->operands[0];
  const int widest = widest_lanes(group, target);
  if (part.lies_along_rows) return lanes_dividing(row_of(part).extents.back(), widest);
  // A team's vectors go through shared memory, in the width in which they are computed. A plain reduction has only one,
  // and so can afford the whole loads of halves, without which its neighbours would read half a line of the cache.
  const bool is_plain = group.anchor->op == Prim::reduce && group.anchor->type.dtype == DType::f32;
  const int most =
      is_window(part) || is_plain ? widest : std::min({widest, target.lanes(operand.type.dtype), target.lanes()});
  // A window is much work for one thread, so it pays to spread them further.
  const Sym work = is_window(part) ? product(part.rows) / 2 : product(operand.sizes());
  return lanes_dividing(part.rows.back(), lanes_to_spread(work, most, target));
}

/// A position for each member is quickest, until the teams fill the device. From there on, they shrink.
void choose_team(RowSchedule& schedule, const GpuLimits& gpu, int most_steps, bool rereads) {
  const int64_t positions = guess(schedule.positions);
  const int64_t teams = guess(schedule.teams);
  // So many neighbouring threads read a whole line of the cache.
  const int neighbours = std::min(std::max(warp_size / schedule.lanes, 8), schedule.threads);
  const int beside = schedule.along ? 1 : covering(teams, neighbours);
  if (rereads && positions > int64_t{schedule.threads / beside} * most_steps)
    schedule.threads = std::min(largest_block, gpu.threads);
  schedule.team = covering(positions, schedule.threads / beside);
  while (schedule.team > (schedule.along ? neighbours : 1) && pieces(positions, schedule.team / 2) <= most_steps &&
         teams * schedule.team > int64_t{gpu.processors} * threads_per_processor)
    schedule.team /= 2;
}

int parts_for(const RowSchedule& schedule, const GpuLimits& gpu) {
  const int64_t batches = schedule.batches().hint();
  const int64_t blocks = std::max<int64_t>(pieces(schedule.teams.hint(), schedule.threads / schedule.team), 1);
  const int64_t wanted = int64_t{gpu.processors} * threads_per_processor / schedule.threads / blocks;
  if (batches < fewest_batches_to_split || wanted < 2) return 1;
  const int64_t most = std::min({2 * wanted, batches / 2, int64_t{schedule.team} * most_streamed_steps});
  return static_cast<int>(pieces(batches, pieces(batches, most)));
}

/// Whether the neighbours that are fused in are sure to need few registers.
bool is_light(const Group& group) {
  constexpr int most_cost = 16;
  constexpr size_t most_inputs = 4;
  int cost = 0;
  for (const auto& node : group.graph.nodes) {
    if (byte_size(node->type.dtype) == 8 || node->is(Family::assembly)) return false;
    cost += node->traits().cost;
  }
  return cost <= most_cost && group.graph.inputs().size() <= most_inputs;
}

}  // namespace

int fused_team(const Sym& length, int most) { return covering(ceil_div(length, fused_lanes).hint(), most); }

RowSchedule schedule_fused_pass(const RowLoops& loops, int team, int threads) {
  RowSchedule schedule{
      .lanes = proves_multiple(loops.length(), fused_lanes) ? fused_lanes : 1, .threads = threads, .team = team};
  schedule.positions = loops.length() / schedule.lanes;
  const int64_t per_member = pieces(schedule.positions.hint(), team);
  schedule.fits = schedule.positions.is_constant() && per_member <= most_fused_steps;
  schedule.steps = static_cast<int>(std::min<int64_t>(per_member, most_fused_steps));
  return schedule;
}

RowSchedule schedule_rows(const RowPart& part, const Group& group, const Target& target) {
  if (const int threads = usual_threads(target); group.is_fused)
    return {.threads = threads, .team = fused_team(part.length(), threads), .teams = product(part.rows)};
  RowSchedule schedule{
      .along = part.lies_along_rows, .lanes = lanes_for(part, group, target), .threads = usual_threads(target)};
  schedule.positions = row_of(part).length() / (schedule.along ? schedule.lanes : 1);
  schedule.teams = product(part.rows) / (schedule.along ? 1 : schedule.lanes);

  const Prim op = group.anchor->op;
  const bool rereads = op != Prim::reduce && op != Prim::scan;
  // A scan keeps several values for each element, and wide ones take two registers.
  const int values =
      most_values / (op == Prim::scan ? 2 : 1) / (byte_size(group.anchor->operands[0]->type.dtype) == 8 ? 2 : 1);
  int most_steps = std::clamp(values / schedule.lanes, 1, op == Prim::scan ? most_streamed_steps : most_kept_steps);
  if (!is_window(part)) {
    choose_team(schedule, *target.gpu, most_steps, rereads);
  } else if (op == Prim::reduce) {
    most_steps = static_cast<int>(std::min(most_unrolled_values / schedule.lanes, largest_window));
  }

  const int64_t per_member = std::max<int64_t>(pieces(guess(schedule.positions), schedule.team), 1);
  schedule.fits = schedule.positions.is_constant() && schedule.positions != 0 && per_member <= most_steps;
  const int64_t streamed = std::min({per_member, int64_t{most_steps}, int64_t{most_streamed_steps}});
  schedule.steps = static_cast<int>(schedule.fits ? per_member : streamed);
  // A batch that is one line of a window needs no division.
  if (const Sym& line = row_of(part).extents.back();
      !schedule.fits && schedule.team == 1 && !schedule.along && line.is_constant() && line.constant() > 1)
    schedule.steps = static_cast<int>(std::min<int64_t>(schedule.steps, line.constant()));
  // Left to itself, the compiler takes a few registers more than let a processor hold all of its threads.
  if (rereads && schedule.fits && schedule.along && schedule.lanes >= 4 && is_light(group))
    schedule.resident_blocks = threads_per_processor / schedule.threads;
  if (!rereads) schedule.parts = parts_for(schedule, *target.gpu);
  return schedule;
}

}  // namespace fusee::kernel::simt
