// PyTorch's operators with bodies, on tensors that have the Functionalize key and on Python's numbers.
#pragma once

#include "ops/numbers/numbers.h"

namespace fusee {

using Held = std::variant<Tensor, Number>;
using Helds = std::vector<Held>;
/// Records a body on these operands, and gives its results.
using RecordBody = FunctionRef<Helds(const Helds& operands)>;

/// The bodies get no operands.
Helds record_cond(const Held& condition, RecordBody if_true, RecordBody if_false);
Helds record_while_loop(const Helds& initial, RecordBody goes_on, RecordBody step);
/// `step` takes what is carried and a row of each sequence. It gives what is carried next, and a row of each result.
Helds record_scan(const Helds& initial, const Helds& sequences, RecordBody step);

}  // namespace fusee
