// The module within a program's table.
#pragma once

#include "format/tables.h"
#include "runtime/module.h"

namespace fusee {

inline stored::BufferId id_of(const BufferId& buffer) { return {static_cast<uint8_t>(buffer.space), buffer.index}; }
inline BufferId buffer_of(const stored::BufferId* it) {
  return {TableReader::choice(it->space(), BufferId::Space::fault), it->index()};
}

flatbuffers::Offset<stored::Module> write_module(TableWriter& to, const Module& module);
Module read_module(TableReader& from, const stored::Module& module);

}  // namespace fusee
