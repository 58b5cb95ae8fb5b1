#pragma once

#include <functional>

namespace fusee {

/// A call of a program whose arguments and results stay where they are. It is made without the GIL.
struct BoundCall {
  std::function<void()> run;
};

}  // namespace fusee
