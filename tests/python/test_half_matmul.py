"""The CPU's matmuls read f16 and bf16 where they lie, and add in f32."""

import pytest
import torch
from agreement import INSTRUCTION_SETS, OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee, together
from torch.nn.functional import conv2d, linear

pytestmark = [cpu_only, needs_fusee]

import fusee  # noqa: E402

EMULATED = ["avx512bf16-emulated"] if "avx512" in INSTRUCTION_SETS else []
SETS = [*fusee._native.instruction_sets(), *EMULATED]
CASES = [(torch.bfloat16, name) for name in SETS] + [(torch.float16, INSTRUCTION_SETS[0])]
each_case = pytest.mark.parametrize(("dtype", "name"), CASES, ids=str)


def check(table, args, run):
    """Both factors are widened, so that the sums are not rounded and can be held to the bound of f32."""
    exact = together(table)(*(x.double() for x in args), torch.float64)
    for name, got in run(*args, torch.float32).items():
        error = (got - exact[name]).abs().max() / exact[name].abs().max()
        assert error <= OPERATOR_BOUND, f"{name} at {[tuple(x.shape) for x in args]}"


LAYOUTS = {
    "linear": lambda x, w, wt, to: linear(x.to(to), w.to(to)),
    "turned weight": lambda x, w, wt, to: x.to(to) @ wt.to(to),
    "both turned": lambda x, w, wt, to: wt.to(to).t() @ x.to(to).t(),
    "two layers": lambda x, w, wt, to: linear(x.to(to), w.to(to)) @ w.to(to),
    "strided": lambda x, w, wt, to: linear(x[:, ::2].to(to), w[:, ::2].to(to)),
}


@each_case
@pytest.mark.parametrize(
    "shape",
    [(1, 272, 64), (83, 290, 31), *(pytest.param(s, marks=pytest.mark.slow) for s in [(16, 64, 7), (70, 5001, 13)])],
    ids=str,
)
def test_layouts(dtype, name, shape, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", name)
    rows, depth, columns = shape
    x, w = torch.randn(rows, depth).to(dtype), torch.randn(columns, depth).to(dtype)
    check(LAYOUTS, (x, w, w.t().contiguous()), compiled(together(LAYOUTS)))


@each_case
def test_any_number_of_rows_and_long_sums(dtype, name, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", name)
    table = {"linear": lambda x, w, to: linear(x.to(to), w.to(to))}
    run, w = compiled(together(table)), torch.randn(26, 4808).to(dtype)
    for rows in (2, 17, 32, 100, 300):
        x = torch.randn(rows, 4808).to(dtype)
        torch._dynamo.mark_dynamic(x, 0)
        check(table, (x, w), run)


@each_case
def test_convolutions(dtype, name, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", name)
    table = {
        "padded": lambda x, w, to: conv2d(x.to(to), w.to(to), padding=1),
        "strided": lambda x, w, to: conv2d(x.to(to), w.to(to), stride=2),
        "pointwise": lambda x, w, to: conv2d(x.to(to), w.flatten()[:60].view(10, 6, 1, 1).to(to)),
    }
    check(table, (torch.randn(2, 6, 13, 11).to(dtype), torch.randn(10, 6, 3, 3).to(dtype)), compiled(together(table)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weights_are_not_copied(dtype):
    layer = torch.nn.Linear(512, 256).to(dtype)
    with counting() as grown:
        compiled(layer)(torch.randn(40, 512).to(dtype))
    assert (grown["kernel_launches"], grown["arena_bytes"]) == (1, 0)


@pytest.mark.parametrize("name", SETS)
def test_only_pairs_flush_subnormals(name, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", name)
    x, w = torch.full((16, 32), 2.0**-130).bfloat16(), torch.full((12, 32), 2.0**100).bfloat16()
    assert compiled(linear)(x, w).unique().tolist() == [0 if "bf16" in name or name == "amx" else 2.0**-25]


def test_rows_with_gaps_that_are_merged_from_several_dimensions():
    def fn(x, w):
        return x[..., ::2].flatten(1) @ w

    agree(fn, torch.randn(3, 7, 10).half(), torch.randn(35, 64).half(), within=2e-3)
