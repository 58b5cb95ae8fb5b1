#include "kernel/cpu/stencil.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "kernel/cpu/gemm/schedule.h"

namespace fusee::kernel {
namespace {

/// So many taps of a row have their weights in registers together, and share the loads of their pixels.
int64_t taps_at_once(const Target& target, int64_t tap_columns) {
  return std::min<int64_t>(tap_columns, target.vector_registers / 4);
}

int64_t most_pixels(const Target& target, int64_t tap_columns) {
  return std::min<int64_t>(16, target.vector_registers - taps_at_once(target, tap_columns) - 2);
}

class StencilBody {
 public:
  StencilBody(Builder& out, const Target& target, const Stencil& stencil)
      : out_(out),
        target_(target),
        stencil_(stencil),
        vector_{DType::f32, target.lanes()},
        pixel_bytes_(int64_t{vectors_per_pixel} * target.vector_bytes),
        // A short run has too few sums to hide the latency of an FMA, so it takes both vectors at once.
        vectors_at_once_(
            stencil.pixels * vectors_per_pixel <= most_pixels(target, stencil.tap_columns) ? vectors_per_pixel : 1) {}

  void emit() {
    const Value image = out_.parameter(pointer_type);
    const Value tap_row_bytes = out_.parameter();
    const Value weights = out_.parameter(pointer_type);
    const Value results = out_.parameter(pointer_type);
    const Value runs = out_.parameter();
    const Value vectors = out_.parameter();
    const Value zero = out_.integer(0);
    out_.repeat(zero, runs, [&](Value run) {
      out_.repeat(zero, vectors_at_once_ == 1 ? vectors : out_.integer(1), [&](Value vector) {
        const Value own = vector * target_.vector_bytes;
        const Value first = run * out_.integer(stencil_.pixels * pixel_bytes_);
        sums_.clear();
        while (std::ssize(sums_) < stencil_.pixels * vectors_at_once_)
          sums_.emplace_back(splat(out_.number(0, DType::f32), vector_.lanes));
        out_.repeat(zero, out_.integer(stencil_.tap_rows), [&](Value row) {
          add_row(advance(image, first * out_.integer(stencil_.stride) + row * tap_row_bytes), own,
                  advance(weights, own + row * out_.integer(stencil_.group * stencil_.tap_columns * pixel_bytes_)));
        });
        for (int64_t pixel = 0; pixel < stencil_.pixels; ++pixel)
          for (int64_t part = 0; part < vectors_at_once_; ++part)
            store(advance(advance(results, first + own), pixel * pixel_bytes_ + part * target_.vector_bytes),
                  sum(pixel, part).get());
      });
    });
  }

 private:
  using Reader = FunctionRef<Value(int64_t pixel, int64_t vector)>;

  const Variable& sum(int64_t pixel, int64_t vector) const { return sums_[pixel * vectors_at_once_ + vector]; }

  /// Each filter needs every channel of its group in its own lane. A group that fills vectors is broadcast from memory
  /// channel by channel, and a narrower one is shuffled.
  void add_row(Value pixels, Value own, Value weights) {
    const int64_t group = stencil_.group;
    const int64_t weight_step = stencil_.tap_columns * pixel_bytes_;
    const int64_t size = byte_size(DType::f32);
    if (group >= vector_.lanes) {
      const bool is_shared = group > vector_.lanes;
      out_.repeat(out_.integer(0), out_.integer(group), [&](Value channel) {
        const Value first = advance(is_shared ? pixels : advance(pixels, own), channel * out_.integer(size));
        add_taps(advance(weights, channel * out_.integer(weight_step)), [&](int64_t pixel, int64_t vector) {
          const int64_t offset = pixel * pixel_bytes_ + (is_shared ? 0 : vector * target_.vector_bytes);
          return splat(load(advance(first, offset), {DType::f32}), vector_.lanes);
        });
      });
      return;
    }
    const Value first = advance(pixels, own);
    for (int64_t channel = 0; channel < group; ++channel) {
      std::vector<int> picks;
      for (int lane = 0; lane < vector_.lanes; ++lane)
        picks.push_back(static_cast<int>(lane / group * group + channel));
      add_taps(advance(weights, channel * weight_step), [&](int64_t pixel, int64_t vector) {
        const Value x = load(advance(first, pixel * pixel_bytes_ + vector * target_.vector_bytes), vector_);
        return group == 1 ? x : shuffle(x, x, picks);
      });
    }
  }

  void add_taps(Value weights, Reader read) {
    const int64_t at_once = taps_at_once(target_, stencil_.tap_columns);
    for (int64_t vector = 0; vector < vectors_at_once_; ++vector)
      for (int64_t first = 0; first < stencil_.tap_columns; first += at_once) {
        // By the column of the image: which sums it adds to, and with which weights.
        std::map<int64_t, std::vector<std::pair<int64_t, Value>>> uses;
        for (int64_t tap = first; tap < std::min(first + at_once, stencil_.tap_columns); ++tap) {
          const Value weight = load(advance(weights, tap * pixel_bytes_ + vector * target_.vector_bytes), vector_);
          for (int64_t pixel = 0; pixel < stencil_.pixels; ++pixel)
            uses[pixel * stencil_.stride + tap * stencil_.dilation].emplace_back(pixel, weight);
        }
        for (const auto& [column, products] : uses) {
          const Value x = read(column, vector);
          for (const auto& [pixel, weight] : products) sum(pixel, vector).set(fma(x, weight, sum(pixel, vector).get()));
        }
      }
  }

  Builder& out_;
  const Target& target_;
  const Stencil& stencil_;
  const ValueType vector_;
  const int64_t pixel_bytes_;
  const int64_t vectors_at_once_;
  std::vector<Variable> sums_;
};

}  // namespace

int64_t stencil_pixels(const Target& target, int64_t width, int64_t tap_columns) {
  return even_piece(width, most_pixels(target, tap_columns));
}

void apply_stencil(Emitter& out, const Stencil& stencil, Value image, Value tap_row_bytes, Value weights, Value sums,
                   Value runs, Value vectors) {
  const auto& [tap_rows, tap_columns, stride, dilation, group, pixels] = stencil;
  out.call_subroutine(
      fmt::format("fusee_stencil_{}x{}_s{}_d{}_g{}_{}", tap_rows, tap_columns, stride, dilation, group, pixels),
      [&](Builder& own) { StencilBody(own, out.target, stencil).emit(); },
      {image, tap_row_bytes, weights, sums, runs, vectors});
}

}  // namespace fusee::kernel
