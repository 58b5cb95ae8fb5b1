#include "kernel/cpu/gemm/microkernel.h"

#include <fmt/core.h>

namespace fusee::kernel {
namespace {

struct Body {
  const char* name;
  void (*emit)(Builder&, const Target&, const Microkernel&, const TileArguments&);
};

/// By kind.
constexpr Body bodies[] = {{"tile", emit_outer_products},
                           {"folded_tile", emit_outer_products},
                           {"dots", emit_dot_products},
                           {"integer_tile", emit_integer_tile},
                           {"matrix_tile", emit_matrix_tile}};

}  // namespace

int Microkernel::depth_per_step() const {
  if (kind == Kind::folded) return fold;
  if (kind == Kind::integers || kind == Kind::matrix_unit) return WeightFormat::group;
  return format != nullptr ? format->planes()[0].per_word() : 1;
}

TileArguments TileArguments::parameters_of(Builder& out) {
  const auto pointer = [&] { return out.parameter(pointer_type); };
  const auto integer = [&] { return out.parameter(); };
  return {pointer(), integer(), integer(), integer(), pointer(), integer(), pointer(),
          integer(), integer(), pointer(), integer(), integer(), pointer()};
}

void call_microkernel(Emitter& out, const Microkernel& kernel, const TileArguments& arguments) {
  const Body& body = bodies[static_cast<size_t>(kernel.kind)];
  const std::string name = fmt::format(
      "fusee_{}_{}_{}_{}x{}_{}_{}{}_{}", body.name, name_of(kernel.row_dtype),
      kernel.format != nullptr ? fmt::format("{}_{}", kernel.is_widened ? "widened" : "packed", kernel.format->name)
                               : std::string(name_of(kernel.panel_dtype)),
      kernel.rows, kernel.vectors, kernel.vectors_per_pass(),
      std::string(kernel.rows_are_contiguous ? "c" : "s") + (kernel.sums_in_order ? "o" : "") +
          (kernel.resumes_sums ? "r" : ""),
      kernel.interleaved_rows, kernel.bursts);
  const auto& [rows, row_stride, depth_stride, row_count, panel, panel_stride, scales, depth, cell, sums, sums_stride,
               continues, prefetcher] = arguments;
  out.call_subroutine(name,
                      [&](Builder& own) { body.emit(own, out.target, kernel, TileArguments::parameters_of(own)); },
                      {rows, row_stride, depth_stride, row_count, panel, panel_stride, scales, depth, cell, sums,
                       sums_stride, continues, prefetcher});
}

}  // namespace fusee::kernel
