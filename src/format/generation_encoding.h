#pragma once

#include "format/description.h"
#include "format/tables.h"

namespace fusee {

flatbuffers::Offset<stored::Generation> write_generation(const Generation& generation, TableWriter& to);
/// Checks that the interface is that of a step.
Generation read_generation(const stored::Generation& table, const Interface& interface, TableReader& from);

}  // namespace fusee
