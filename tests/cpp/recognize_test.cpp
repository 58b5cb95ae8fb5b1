#include <gtest/gtest.h>

#include "graph_checks.h"
#include "passes/recognize/recognize_attention.h"
#include "passes/recognize/recognize_gelu.h"
#include "passes/recognize/recognize_layer_norm.h"
#include "passes/recognize/recognize_rms_norm.h"

namespace fusee {
namespace {

/// A fused kernel rounds in other places than the steps that it replaces.
constexpr double rounding = 1e-5;

/// `text` with one change.
std::string with(std::string text, const std::string& old, const std::string& replacement) {
  return text.replace(text.find(old), old.size(), replacement);
}

const std::string x = "size s0 >= 2 hint 24 %x = input(f32, [s0, 24], [24, 1]) %w = input(f32, [s0, 24], [24, 1]) ";

const std::string layer_norm = x + R"(
  %mean = reduce(%x; [1], "mean") %means = expand(%mean; [s0, 24]) %centered = sub(%x, %means)
  %square = mul(%centered, %centered) %variance = reduce(%square; [1], "mean")
  %eps = full(f32, [s0, 1], 0.001) %padded = add(%variance, %eps) %root = sqrt(%padded)
  %roots = expand(%root; [s0, 24]) %y = div(%centered, %roots) return %y)";

const std::string variance_as_sum =
    with(layer_norm, R"(%variance = reduce(%square; [1], "mean"))",
         R"(%sum = reduce(%square; [1], "sum") %n = full(f32, [s0, 1], 24.0) %variance = div(%sum, %n))");

TEST(RecognizeLayerNorm, KnowsTheUsualSpellings) {
  const std::string after = x + "%y = layer_norm(%x; [1], 0.001) return %y";
  expect_rewrite(recognize_layer_norm, layer_norm, after, rounding);
  expect_rewrite(recognize_layer_norm, variance_as_sum, after, rounding);
  expect_rewrite(recognize_layer_norm,
                 with(layer_norm, "%y = div(%centered", "%again = sub(%x, %means) %y = div(%again"), after, rounding);
  expect_rewrite(recognize_layer_norm,
                 with(layer_norm, "%y = div(%centered", "%scaled = mul(%centered, %w) %y = div(%scaled"),
                 x + "%n = layer_norm(%x; [1], 0.001) %y = mul(%w, %n) return %y", rounding);
}

TEST(RecognizeLayerNorm, LeavesNearMisses) {
  expect_unchanged(recognize_layer_norm, with(variance_as_sum, "24.0", "23.0"));
  expect_unchanged(recognize_layer_norm, with(layer_norm, "reduce(%x; [1]", "reduce(%x; [0]"));
  expect_unchanged(recognize_layer_norm, with(layer_norm, "reduce(%x;", "reduce(%w;"));
  expect_unchanged(recognize_layer_norm, with(layer_norm, "%padded = add(%variance, %eps) %root = sqrt(%padded)",
                                              "%std = sqrt(%variance) %root = add(%std, %eps)"));
}

const std::string rms_norm = x + R"(
  %square = mul(%x, %x) %mean = reduce(%square; [1], "mean") %eps = full(f32, [s0, 1], 1e-06) %padded = add(%eps, %mean)
  %root = sqrt(%padded) %one = full(f32, [s0, 1], 1.0) %inverse = div(%one, %root)
  %scale = expand(%inverse; [s0, 24]) %y = mul(%scale, %x) return %y)";

TEST(RecognizeRmsNorm, KnowsTheUsualSpellings) {
  const std::string after = x + "%y = rms_norm(%x; [1], 1e-06) return %y";
  expect_rewrite(recognize_rms_norm, rms_norm, after, rounding);
  expect_rewrite(recognize_rms_norm,
                 with(rms_norm, "1.0) %inverse = div(%one, %root)", R"(-0.5) %inverse = libm(%padded, %one; "pow"))"),
                 after, rounding);
  expect_rewrite(recognize_rms_norm,
                 with(rms_norm, "[1], \"mean\") %eps = full(f32, [s0, 1], 1e-06)",
                      "[1], \"mean\") %eps = full(f32, [s0, 1], 2.0)"),
                 with(after, "1e-06", "2.0"), rounding);
}

TEST(RecognizeRmsNorm, LeavesNearMisses) {
  expect_unchanged(recognize_rms_norm, with(rms_norm, "\"mean\"", "\"sum\""));
  expect_unchanged(recognize_rms_norm, with(rms_norm, "mul(%scale, %x)", "mul(%scale, %w)"));
  expect_unchanged(recognize_rms_norm, with(rms_norm, "1.0)", "2.0)"));
}

const std::string gelu_start = "%x = input(f32, [40], [1]) ";
const std::string gelu_end = R"(
  %one = full(f32, [40], 1.0) %gate = add(%one, %curve) %half = full(f32, [40], 0.5) %a = mul(%x, %half) %y = mul(%a, %gate) return %y)";
const std::string exact_gelu =
    gelu_start + "%c = full(f32, [40], 1.4142135623730951) %z = div(%x, %c) %curve = erf(%z)" + gelu_end;
const std::string tanh_gelu = gelu_start + R"(
  %c = full(f32, [40], 0.044715) %s = full(f32, [40], 0.7978845608) %square = mul(%x, %x)
  %cube = mul(%square, %x) %term = mul(%c, %cube) %sum = add(%x, %term) %z = mul(%s, %sum) %curve = tanh(%z))" +
                              gelu_end;

TEST(RecognizeGelu, KnowsTheUsualSpellings) {
  const std::string after = gelu_start + "%y = gelu(%x; false) return %y";
  expect_rewrite(recognize_gelu, exact_gelu, after, rounding);
  expect_rewrite(recognize_gelu, with(exact_gelu, "1.4142135623730951) %z = div", "0.70710678) %z = mul"), after,
                 rounding);
  expect_rewrite(recognize_gelu,
                 with(exact_gelu, "mul(%x, %half) %y = mul(%a, %gate)", "mul(%gate, %half) %y = mul(%x, %a)"), after,
                 rounding);
  expect_rewrite(recognize_gelu, tanh_gelu, with(after, "false", "true"), rounding);
  expect_rewrite(
      recognize_gelu,
      with(tanh_gelu, "%cube = mul(%square, %x) %term = mul(%c, %cube) %sum = add(%x, %term) %z = mul(%s, %sum)",
           "%term = mul(%c, %square) %u = full(f32, [40], 1.0) %sum = add(%u, %term) %sx = mul(%x, %s) %z = mul(%sx, "
           "%sum)"),
      with(after, "false", "true"), rounding);
}

TEST(RecognizeGelu, LeavesNearMisses) {
  expect_unchanged(recognize_gelu, with(exact_gelu, "1.4142135623730951", "1.414"));
  expect_unchanged(recognize_gelu, with(exact_gelu, "0.5", "0.25"));
  expect_unchanged(recognize_gelu, with(tanh_gelu, "0.044715", "0.045"));
  expect_unchanged(recognize_gelu, with(tanh_gelu, "mul(%c, %cube)", "mul(%c, %square)"));
}

const std::string qkv = R"(size s0 >= 2 hint 5
  %q = input(f32, [6, s0, 8], [8*s0, 8, 1]) %kt = input(f32, [6, 8, s0], [8*s0, s0, 1]) %v = input(f32, [6, s0, 4], [4*s0, 4, 1])
  %m = input(bool, [1, 1, s0, s0], [0, 0, s0, 1]) %bias = input(f32, [2, 3, s0, s0], [3*s0*s0, s0*s0, s0, 1]) )";

/// As `torch.matmul` leaves it for 4-d tensors: the matmuls have one batch dimension, and the steps between them two.
std::string attention(const std::string& masking) {
  return qkv + R"(
    %qk = matmul(%q, %kt) %raw = reshape(%qk; [2, 3, s0, s0]) %c = full(f32, [2, 3, s0, s0], 4.0) %scores = div(%raw, %c) )" +
         masking + R"(
    %p = softmax(%masked; [3], false) %flat = reshape(%p; [6, s0, s0]) %y = matmul(%flat, %v) return %y)";
}

const std::string unflattened = R"(
  %q4 = reshape(%q; [2, 3, s0, 8]) %kt4 = reshape(%kt; [2, 3, 8, s0]) %k4 = permute(%kt4; [0, 1, 3, 2]) %v4 = reshape(%v; [2, 3, s0, 4]) )";
const std::string flattened = " %y = reshape(%a; [6, s0, 4]) return %y";
const std::string masks = "%ms = expand(%m; [2, 3, s0, s0]) ";
const std::string biased = attention("%masked = add(%bias, %scores)");

TEST(RecognizeAttention, SeesThroughFlattenedBatches) {
  expect_rewrite(recognize_attention, biased,
                 qkv + unflattened + "%a = attention(%q4, %k4, %v4, %bias; 0.25, false, false, -inf)" + flattened,
                 rounding);
}

TEST(RecognizeAttention, NeedsNoScaleOrMask) {
  expect_rewrite(
      recognize_attention, qkv + "%qk = matmul(%q, %kt) %p = softmax(%qk; [2], true) %y = matmul(%p, %v) return %y",
      qkv + "%k = permute(%kt; [0, 2, 1]) %y = attention(%q, %k, %v; 1.0, false, true, -inf) return %y", rounding);
}

TEST(RecognizeAttention, MovesASymbolicScaleToTheQueries) {
  expect_rewrite(
      recognize_attention,
      with(biased, "%c = full(f32, [2, 3, s0, s0], 4.0)", "%n = full(f32, [2, 3, s0, s0], s0) %c = sqrt(%n)"),
      qkv + unflattened + R"(
    %n = full(f32, [1, 1, 1, 1], s0) %c = sqrt(%n) %all = expand(%c; [2, 3, s0, 8]) %scaled = div(%q4, %all)
    %a = attention(%scaled, %k4, %v4, %bias; 1.0, false, false, -inf))" +
          flattened,
      rounding);
}

TEST(RecognizeAttention, KeepsAFillValue) {
  const std::string fill = masks + "%fill = full(f32, [2, 3, s0, s0], -1.5) ";
  expect_rewrite(recognize_attention, attention(fill + "%masked = where(%ms, %scores, %fill)"),
                 qkv + masks + unflattened + "%a = attention(%q4, %k4, %v4, %ms; 0.25, false, false, -1.5)" + flattened,
                 rounding);
  expect_rewrite(recognize_attention, attention(fill + "%masked = where(%ms, %fill, %scores)"), qkv + unflattened + R"(
    %true = full(bool, [1, 1, s0, s0], 1) %not = bit_xor(%m, %true) %shown = expand(%not; [2, 3, s0, s0])
    %a = attention(%q4, %k4, %v4, %shown; 0.25, false, false, -1.5))" + flattened,
                 rounding);
}

TEST(RecognizeAttention, MakesAMaskOfInfinitiesBool) {
  const std::string additive = qkv + unflattened + R"(
    %zero = full(f32, [1, 1, s0, s0], 0.0) %low = full(f32, [1, 1, s0, s0], -inf) %add = where(%m, %zero, %low)
    %mask = expand(%add; [2, 3, s0, s0]) %a = attention(%q4, %k4, %v4, %mask; 0.5, false, true, 0.0) return %a)";
  expect_rewrite(recognize_attention, additive,
                 qkv + unflattened + masks + "%a = attention(%q4, %k4, %v4, %ms; 0.5, false, true, -inf) return %a",
                 rounding);
  expect_unchanged(recognize_attention, with(additive, "-inf", "-10000.0"));
}

TEST(RecognizeAttention, LeavesNearMisses) {
  expect_unchanged(recognize_attention, with(biased, "softmax(%masked; [3]", "softmax(%masked; [2]"));
  expect_unchanged(recognize_attention, with(biased, "return %y", "return %y, %p"));
  expect_unchanged(recognize_attention, with(biased, "return %y", "return %y, %scores"));
  expect_unchanged(recognize_attention, with(biased, "div(%raw, %c)", "div(%raw, %bias)"));
  expect_unchanged(recognize_attention, with(biased, "div(%raw, %c)", "div(%c, %raw)"));
  expect_unchanged(recognize_attention, with(biased, "add(%bias, %scores)", "mul(%bias, %scores)"));
  expect_unchanged(recognize_attention, qkv + R"(
    %qk = matmul(%q, %kt) %rows = reshape(%qk; [6, 1, s0*s0]) %p = softmax(%rows; [2], false)
    %square = reshape(%p; [6, s0, s0]) %y = matmul(%square, %v) return %y)");
}

}  // namespace
}  // namespace fusee
