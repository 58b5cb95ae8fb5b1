"""How many kernels a graph launches and compiles, and how much memory it plans."""

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, compiled, counting, growth, launches, needs_fusee

pytestmark = needs_fusee


@pytest.mark.parametrize("rows", [1, 49])
def test_linear_bias_activation_and_residual_are_one_kernel(rows):
    def fn(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    args = torch.randn(rows, 64), torch.randn(80, 64), torch.randn(80), torch.randn(rows, 80)
    assert launches(fn, *args, within=OPERATOR_BOUND) == 1


def test_softmax_with_its_scale_and_mask_is_one_kernel():
    def fn(x, mask):
        return (x * 0.125 + mask).softmax(-1)

    assert launches(fn, torch.randn(3, 17, 49), torch.randn(49), within=OPERATOR_BOUND) == 1


def test_a_rotary_embedding_is_one_kernel():
    def fn(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    assert launches(fn, torch.randn(3, 17, 64), torch.randn(17, 64), torch.randn(17, 64)) == 1


def test_views_launch_nothing():
    assert launches(lambda x: (x.t()[1:], x.view(-1).unfold(0, 4, 2)), torch.randn(6, 8)) == 0


def layers(x, weights):
    for up, down in weights:
        x = F.layer_norm(x + F.linear(F.gelu(F.linear(x, up)), down), x.shape[-1:])
    return x


def stack(depth):
    weights = [(torch.randn(128, 64) / 8, torch.randn(64, 128) / 11) for _ in range(depth)]
    return growth(layers, torch.randn(256, 64), weights, within=OPERATOR_BOUND)


def test_more_identical_layers_cost_no_more_code_or_memory():
    # Deep first, so that kernels kept from an earlier compile cannot flatter it.
    deep, shallow = stack(12), stack(4)
    assert deep["kernel_launches"] >= shallow["kernel_launches"] + 8
    assert 0 < deep["kernels_compiled"] <= shallow["kernels_compiled"]
    assert 0 < deep["arena_bytes"] <= shallow["arena_bytes"] * 1.25


def test_later_calls_compile_and_plan_nothing():
    run, x = compiled(lambda x: (x @ x).softmax(0)), torch.randn(40, 40)
    with counting() as first:
        run(x)
    with counting() as second:
        run(x + 1)
    assert first["graphs"] == 1 and first["compile_seconds"] > 0
    assert {name for name, grown in second.items() if grown} == {"kernel_launches"}
