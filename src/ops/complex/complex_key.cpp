#include "ops/complex/complex_key.h"

#include "ops/primitives.h"

namespace fusee {
namespace {

/// The composites that hold for complex numbers, with all their overloads and their `_copy` forms.
constexpr std::string_view valid_composites =
    // Views.
    " alias detach lift_fresh view _unsafe_view _reshape_alias expand permute t transpose unsqueeze squeeze select"
    " slice split split_with_sizes unbind diagonal unfold as_strided narrow reshape reshape_as view_as expand_as"
    " flatten ravel unflatten chunk tensor_split hsplit vsplit dsplit movedim mT numpy_T linalg_diagonal"
    " view_as_real _conj conj _neg_view real imag mH matrix_H"
    // Factories and copies.
    " zeros ones empty full zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full"
    " empty_strided empty_permuted new_empty_strided scalar_tensor eye fill zero_ copy copy_ clone _to"
    " cat stack hstack vstack dstack column_stack pad constant_pad_nd reflection_pad1d reflection_pad2d"
    " reflection_pad3d replication_pad1d replication_pad2d replication_pad3d flip fliplr flipud roll rot90 repeat"
    " repeat_interleave tile slice_scatter select_scatter diagonal_scatter diag diag_embed block_diag tril triu"
    " pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im unfold_backward"
    // Indexing.
    " where masked_fill masked_scatter embedding index _unsafe_index index_select gather take take_along_dim index_put"
    " _index_put_impl_ _unsafe_index_put index_add index_fill scatter scatter_add nonzero nonzero_static masked_select"
    " nonzero_numpy argwhere cartesian_prod combinations diagflat"
    // Arithmetic.
    " neg add sub rsub mul div reciprocal addcmul addcdiv pow square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p"
    " sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh diff _conj_physical conj_physical"
    " eq ne isclose logical_and logical_or logical_xor logical_not gradient"
    // Sums and products.
    " sum mean var std var_mean std_mean cumsum trace any all count_nonzero norm linalg_norm"
    " mm bmm mv dot addmm addmv addbmm addr baddbmm"
    " matmul linear einsum tensordot kron outer inner cross linalg_cross convolution _convolution conv1d conv2d"
    " conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
    " trapezoid trapz cumulative_trapezoid pairwise_distance l1_loss"
    // Transforms.
    " _fft_c2c _fft_c2r stft istft ";

bool holds_for_complex(std::string_view name) {
  constexpr std::string_view space = "aten::";
  constexpr std::string_view copying = "_copy";
  if (!name.starts_with(space)) return false;
  name = name.substr(space.size(), name.find('.') - space.size());
  if (name.starts_with("fft_")) return true;
  if (name.ends_with(copying)) name.remove_suffix(copying.size());
  return valid_composites.find(fmt::format(" {} ", name)) != std::string_view::npos;
}

}  // namespace

Value lower_complex(const Operator& op, KeySet keys, Stack& arguments) {
  if (op.schema().name.starts_with("prim::")) {
    PrimitiveCall call = unbox_primitive_call(op, arguments);
    return complex_primitive(call.op, call.operands, std::move(call.attributes));
  }
  require<Unsupported>(holds_for_complex(op.schema().name), "it has no kernel for complex numbers");
  return op.redispatch(keys.below(Key::complex), arguments);
}

}  // namespace fusee
