#pragma once

#include "kernel/fusion/row_parts.h"

namespace fusee::kernel::simt {

/// A team of threads works on a row, or on one vector of neighbouring rows. Its members take the row's positions in
/// turn, `steps` of them each in a batch.
struct RowSchedule {
  /// Whether a vector's lanes are neighbours in one row, so that a position is a vector of elements.
  bool along = true;
  int lanes = 1;
  int threads = 0;
  /// A power of two.
  int team = 1;
  int steps = 1;
  /// Positions in a row, and teams in all.
  Sym positions;
  Sym teams;
  /// One batch is the whole row, which then stays in registers.
  bool fits = false;
  /// Few long rows are cut into so many parts for a block each, whose results a second launch combines.
  int parts = 1;
  int resident_blocks = 1;

  Sym batches() const { return ceil_div(positions, team * steps); }
};

/// For a part of a fused group, this only forms the teams. Each of its passes then has a schedule of its own.
RowSchedule schedule_rows(const RowPart& part, const Group& group, const Target& target);
RowSchedule schedule_fused_pass(const RowLoops& loops, int team, int threads);
/// The size of a team with a member for each vector of a fused group's row, or `most`.
int fused_team(const Sym& length, int most);

}  // namespace fusee::kernel::simt
