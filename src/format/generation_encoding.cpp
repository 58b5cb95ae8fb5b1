#include "format/generation_encoding.h"

#include <algorithm>

namespace fusee {
namespace {

using generate::NamedSetting;
using generate::PoolTraits;

/// Far above any real one, and so low that sums of them cannot overflow.
bool is_count(int64_t number) { return number >= 0 && number < int64_t{1} << 48; }

/// Only the slots vary. Keys have their heads before those.
bool is_tensor_of(const PoolTraits& pool, const Port& port) {
  const int slot_dim = pool.kind == PoolTraits::Kind::state ? 0 : 1;
  bool fits = port.type.rank() > slot_dim;
  for (int dim = 0; dim < port.type.rank(); ++dim) {
    const Sym& size = port.type.sizes[dim];
    fits &= dim == slot_dim ? !size.is_constant() : size.is_constant() && size.constant() > 0;
  }
  return fits;
}

void verify(const Generation& generation, const Interface& interface) {
  const generate::ModelTraits& traits = generation.traits;
  const int64_t numbers[] = {traits.vocabulary - 1,  traits.context,   traits.rope.limit,
                             traits.rope.rereads_at, traits.most_keys, traits.chunk - 1};
  require_intact(std::ranges::all_of(numbers, is_count), "a trait of the model is out of range");
  size_t input = Generation::first_pool_input;
  for (size_t number = 0; number < traits.pools.size(); ++number) {
    const PoolTraits& pool = traits.pools[number];
    require_intact(is_count(pool.slot_bytes) && is_count(pool.window), "a pool is malformed");
    for (uint32_t i = 0; i < generation.tensor_counts[number]; ++i, ++input)
      require_intact(input < interface.inputs.size() && is_tensor_of(pool, interface.inputs[input]),
                     "a pool is malformed");
  }
  const Type logits = interface.outputs.size() == 1 ? interface.outputs[0].type : Type();
  require_intact(input == interface.inputs.size() && logits.dtype == DType::f32 && logits.rank() == 2 &&
                     logits.sizes[1].is_constant() && is_count(logits.sizes[1].constant() - 1),
                 "the model is not a step of generation");
}

}  // namespace

flatbuffers::Offset<stored::Generation> write_generation(const Generation& generation, TableWriter& to) {
  const auto& [vocabulary, context, pools, rope, ignores_padding, ends_with_queries, most_keys, chunk] =
      generation.traits;
  const auto pool = [&, count = generation.tensor_counts.begin()](const PoolTraits& it) mutable {
    return stored::Pool(it.slot_bytes, it.window, *count++, static_cast<uint8_t>(it.kind));
  };
  const auto setting = [&](const NamedSetting& it) {
    return stored::CreateNamedSetting(to.out, to.text(it.name), to.out.CreateVector(it.values));
  };
  return stored::CreateGeneration(to.out, vocabulary, context, to.structs(pools, pool), rope.limit, rope.is_dynamic,
                                  rope.rereads_at, ignores_padding, ends_with_queries, most_keys, chunk,
                                  to.tables(generation.settings, setting));
}

Generation read_generation(const stored::Generation& table, const Interface& interface, TableReader& from) {
  const auto pool = [](const stored::Pool* it) {
    return PoolTraits{TableReader::choice(it->kind(), PoolTraits::Kind::state), it->slot_bytes(), it->window()};
  };
  const auto setting = [&](const stored::NamedSetting* it) {
    return NamedSetting{from.text(it->name()), from.list(it->values(), [](double value) { return value; })};
  };
  Generation generation{{table.vocabulary(),
                         table.context(),
                         from.list(table.pools(), pool),
                         {table.rope_limit(), table.rope_is_dynamic(), table.rereads_at()},
                         table.ignores_padding(),
                         table.ends_with_queries(),
                         table.most_keys(),
                         table.chunk()},
                        from.list(table.pools(), [](const stored::Pool* it) { return it->tensor_count(); }),
                        from.list(table.settings(), setting)};
  verify(generation, interface);
  return generation;
}

}  // namespace fusee
