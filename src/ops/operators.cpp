#include "ops/operators.h"

#include "dispatch/functionalize.h"
#include "ops/complex/complex_key.h"
#include "ops/divisors.h"
#include "ops/gradients.h"
#include "ops/histograms.h"
#include "ops/linear_algebra.h"
#include "ops/roi_align.h"

namespace fusee {

Registry& operators() {
  // Never destroyed: other threads may still be compiling when the process exits.
  static Registry* const registry = [] {
    auto* ops = new Registry;
    ops->fallback(Key::functionalize, functionalize);
    ops->fallback(Key::complex, lower_complex);
    for (const auto define :
         {define_primitives, define_unary,          define_activations, define_binary,    define_selection,
          define_factories,  define_views,          define_bits,        define_copies,    define_indexing,
          define_counted,    define_reductions,     define_sorting,     define_norms,     define_products,
          define_pooling,    define_transformer,    define_convolution, define_patches,   define_interpolation,
          define_sampling,   define_scattering,     define_scans,       define_recurrent, define_experts,
          define_special,    define_searching,      define_losses,      define_distances, define_matrices,
          define_quantized,  define_linear_algebra, define_histograms,  define_gradients, define_divisors,
          define_roi_align})
      define(*ops);
    define_complex(*ops);
    define_transforms(*ops);
    return ops;
  }();
  return *registry;
}

}  // namespace fusee
