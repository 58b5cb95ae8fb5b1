// The functions of `torch.fft`, and the short-time transform with its inverse.

#include <algorithm>

#include "dispatch/complex_tensors.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/complex/parts.h"
#include "ops/complex/transforms.h"
#include "ops/composite/composites.h"
#include "ops/patches.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeSize = std::optional<Sym>;
using MaybeText = std::optional<std::string>;

/// One of the six functions, in any number of dimensions.
struct Transform {
  /// Which side is real, if one is. The other then has half of the last dimension.
  enum class Real : uint8_t { neither, operand, result };

  std::string_view name;
  Real real;
  bool inverse;
};

constexpr Transform transforms[] = {
    {"fft", Transform::Real::neither, false},  {"ifft", Transform::Real::neither, true},
    {"rfft", Transform::Real::operand, false}, {"ihfft", Transform::Real::operand, true},
    {"irfft", Transform::Real::result, true},  {"hfft", Transform::Real::result, false}};

Normalization normalization_for(const MaybeText& norm, bool inverse) {
  if (norm == "ortho") return Normalization::by_root_of_length;
  require(!norm || norm == "backward" || norm == "forward", "there is no normalisation '{}'", norm.value_or(""));
  return (norm == "forward") != inverse ? Normalization::by_length : Normalization::none;
}

/// A length of -1 stands for the operand's.
Tensor transformed(const Transform& how, Tensor x, const std::optional<Shape>& given, const std::optional<Dims>& named,
                   const MaybeText& norm) {
  Dims dims = named.value_or(all_dims(x.rank()));
  if (!named && given && given->size() < dims.size()) dims.erase(dims.begin(), dims.end() - std::ssize(*given));
  Shape lengths = given.value_or(Shape(dims.size(), -1));
  require(lengths.size() == dims.size(), "a Fourier transform needs a length for each dimension");
  x = cast(x, floating(x.dtype()));
  if (dims.empty()) return joined(parts_of(x));
  for (size_t i = 0; i < dims.size(); ++i) {
    const int dim = dims[i] = wrap_dim(dims[i], x.rank());
    const bool is_halved = how.real == Transform::Real::result && i + 1 == dims.size();
    if (lengths[i] == -1) lengths[i] = is_halved ? 2 * (x.size(dim) - 1) : x.size(dim);
    x = pad(x, dim, 0, (is_halved ? lengths[i] / 2 + 1 : lengths[i]) - x.size(dim), 0);
  }
  // Conjugating a transform's operand and result reverses its direction.
  const Normalization normalization = normalization_for(norm, how.inverse);
  if (how.real == Transform::Real::result)
    return complex_to_real(how.inverse ? x : conjugate(x), dims, normalization, lengths.back());
  if (is_complex(x.dtype())) return complex_to_complex(x, dims, normalization, how.inverse);
  const Tensor spectrum = real_to_complex(x, dims, normalization, how.real == Transform::Real::operand);
  return how.inverse ? conjugate(spectrum) : spectrum;
}

void define_transform(Registry& ops, const Transform& how) {
  ops.composite(
      fmt::format("aten::fft_{}(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor", how.name),
      [&how](const Tensor& x, const MaybeSize& length, int dim, const MaybeText& norm) {
        return transformed(how, x, Shape{length.value_or(-1)}, Dims{dim}, norm);
      });
  ops.composite(
      fmt::format("aten::fft_{}2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor",
                  how.name),
      [&how](const Tensor& x, const std::optional<Shape>& lengths, const Dims& dims, const MaybeText& norm) {
        return transformed(how, x, lengths, dims, norm);
      });
  ops.composite(fmt::format("aten::fft_{}n(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor",
                            how.name),
                [&how](const Tensor& x, const std::optional<Shape>& lengths, const std::optional<Dims>& dims,
                       const MaybeText& norm) { return transformed(how, x, lengths, dims, norm); });
}

/// The window of `length`, or ones, centred in a frame.
Tensor framed_window(const std::optional<Tensor>& window, const Sym& length, const Sym& frame, DType dtype) {
  const Sym before = (frame - length) / 2;
  return pad(window ? *window : full({dtype, {length}}, 1), 0, before, frame - length - before, 0);
}

Normalization normalization_if(bool is_orthonormal, bool inverse) {
  return normalization_for(is_orthonormal ? "ortho" : "backward", inverse);
}

Tensor short_time_transform(const Tensor& signal, const Sym& frame, const MaybeSize& given_hop,
                            const MaybeSize& given_width, const std::optional<Tensor>& window, bool centres,
                            const std::string& padding, bool is_orthonormal, std::optional<bool> one_sided,
                            std::optional<bool> gives_complex, std::optional<bool> aligns_to_window) {
  const Sym hop = given_hop.value_or(frame / 4);
  const Sym width = given_width.value_or(frame);
  Tensor x = signal.rank() == 1 ? unsqueeze(signal, 0) : signal;
  const Sym margin = centres ? frame / 2 : aligns_to_window == true ? (frame - width) / 2 : 0;
  if (margin != 0) x = aten("pad", x, Shape{margin, margin}, padding);
  require(assume_at_most(frame, x.size(1)), "stft needs a signal that is at least as long as its frames");
  x = fusee::window(x, 1, (x.size(1) - frame) / hop + 1, hop, frame);
  if (window || width != frame) x = aten("mul.Tensor", x, framed_window(window, width, frame, signal.dtype()));
  const Normalization normalization = normalization_if(is_orthonormal, false);
  Tensor spectra = is_complex(x.dtype()) ? complex_to_complex(x, {2}, normalization, false)
                                         : real_to_complex(x, {2}, normalization, one_sided.value_or(true));
  spectra = transpose(signal.rank() == 1 ? squeeze(spectra, {0}) : spectra, -2, -1);
  return gives_complex.value_or(is_complex(x.dtype())) ? spectra : as_pairs(spectra);
}

Tensor inverse_short_time_transform(const Tensor& spectra, const Sym& frame, const MaybeSize& given_hop,
                                    const MaybeSize& given_width, const std::optional<Tensor>& given_window,
                                    bool centres, bool is_orthonormal, Ignored, const MaybeSize& given_length,
                                    bool gives_complex) {
  const Sym hop = given_hop.value_or(frame / 4);
  const Tensor z = transpose(spectra.rank() == 2 ? unsqueeze(spectra, 0) : spectra, 1, 2);
  const Normalization normalization = normalization_if(is_orthonormal, true);
  const Tensor frames =
      gives_complex ? complex_to_complex(z, {2}, normalization, true) : complex_to_real(z, {2}, normalization, frame);
  const Tensor window = framed_window(given_window, given_width.value_or(frame), frame, part_type(z.dtype()));

  const Sym whole = frame + hop * (z.size(1) - 1);
  const Sym start = centres ? frame / 2 : 0;
  const Sym length = given_length.value_or(whole - 2 * start);
  const auto overlapped = [&](const Tensor& parts) {
    return slice(aten("unfold_backward", parts, Shape{parts.size(0), whole}, 1, frame, hop), 1, start,
                 min(length, whole - start));
  };
  const Tensor envelope = overlapped(broadcast_to(window * window, {1, z.size(1), frame}));
  const Tensor signal =
      crop(aten("div.Tensor", overlapped(aten("mul.Tensor", frames, window)), envelope), 1, 0, length);
  return spectra.rank() == 2 ? squeeze(signal, {0}) : signal;
}

}  // namespace

void define_fourier_composites(Registry& ops) {
  for (const Transform& how : transforms) define_transform(ops, how);

  constexpr std::string_view framing =
      "Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None";
  constexpr std::string_view forms =
      "bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? align_to_window=None";
  ops.composite(
      fmt::format(R"(aten::stft.center({}, bool center=True, str pad_mode="reflect", {}) -> Tensor)", framing, forms),
      short_time_transform);
  ops.implement(ops.define(fmt::format("aten::stft({}, {}) -> Tensor", framing, forms)), Key::composite,
                [](const Operator&, KeySet, Stack& arguments) {
                  constexpr int framing_count = 5;
                  arguments.insert(arguments.begin() + framing_count, {false, "constant"});
                  return call_aten("stft.center", arguments);
                });
  ops.composite(fmt::format("aten::istft({}, bool center=True, bool normalized=False, bool? onesided=None, int? "
                            "length=None, bool return_complex=False) -> Tensor",
                            framing),
                inverse_short_time_transform);
}

}  // namespace fusee
