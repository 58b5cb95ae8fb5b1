#pragma once

#include <set>

#include "core/sym.h"

namespace fusee {

/// Adds the id of each size that an expression mentions.
inline void collect_size_ids(const Sym& expression, std::set<int>& ids) {
  for (const Term& term : expression.terms())
    for (const AtomPtr& atom : term.factors) {
      if (atom->kind == Atom::Kind::size) ids.insert(atom->id);
      collect_size_ids(atom->a, ids);
      collect_size_ids(atom->b, ids);
    }
}

inline std::set<int> size_ids(std::span<const Sym> expressions) {
  std::set<int> ids;
  for (const Sym& expression : expressions) collect_size_ids(expression, ids);
  return ids;
}

inline std::set<int> size_ids(const Sym& expression) { return size_ids({&expression, 1}); }

}  // namespace fusee
