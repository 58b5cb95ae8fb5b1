#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// The process's operators: the primitives as `prim::`, and PyTorch's as composites of them.
Registry& operators();

void define_primitives(Registry& ops);
void define_unary(Registry& ops);
void define_activations(Registry& ops);
void define_binary(Registry& ops);
void define_selection(Registry& ops);
void define_factories(Registry& ops);
void define_views(Registry& ops);
void define_bits(Registry& ops);
void define_copies(Registry& ops);
void define_indexing(Registry& ops);
void define_counted(Registry& ops);
void define_reductions(Registry& ops);
void define_sorting(Registry& ops);
void define_norms(Registry& ops);
void define_products(Registry& ops);
void define_pooling(Registry& ops);
void define_transformer(Registry& ops);
void define_special(Registry& ops);
void define_searching(Registry& ops);
void define_losses(Registry& ops);
void define_distances(Registry& ops);
void define_matrices(Registry& ops);
void define_convolution(Registry& ops);
void define_patches(Registry& ops);
void define_interpolation(Registry& ops);
void define_sampling(Registry& ops);
void define_scattering(Registry& ops);
void define_scans(Registry& ops);
void define_recurrent(Registry& ops);
void define_experts(Registry& ops);
void define_quantized(Registry& ops);

}  // namespace fusee
