"""Mixtures of experts with frozen and quantised weights."""

import pytest
import torch
from agreement import Net, counting, cpu_only, needs_fusee, traced
from test_frozen_weights import ERRORS, FORMATS, error, place  # noqa: F401
from test_generate import generate, prompts
from test_generated_architectures import DECODERS, build
from test_quantization import CHOICE, outcomes

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]


class Experts(torch.nn.Module):
    def __init__(self, groups, columns, depth, dtype=torch.float32):
        super().__init__()
        self.matrices = torch.nn.Parameter(torch.randn(groups, columns, depth, dtype=dtype))

    def forward(self, rows, ends):
        return torch._grouped_mm(rows, self.matrices.mT, ends)


def arguments(counts, depth, dtype=torch.float32):
    return torch.randn(sum(counts), depth, dtype=dtype), torch.tensor(counts).cumsum(0).int()


@pytest.mark.parametrize(
    "form", [x if x in ("bf16", "int4") else pytest.param(x, marks=pytest.mark.slow) for x in FORMATS]
)
def test_runs_of_any_length(form, place):  # noqa: F811
    model = Experts(5, 76, 200)
    run = traced(model, {"rows": [0]}, freeze=True, quantize=form, **place)
    with counting() as grown:
        for counts in [(1, 0, 2, 0, 1), (0, 0, 0, 0, 2), (16, 17, 0, 33, 1), (3, 600, 0, 45, 0)]:
            given = arguments(counts, 200)
            assert error(run(*given), model(*given)) < ERRORS[form] * 1.25
    assert (grown["graphs"], grown["rewrites.pack_experts"]) == (1, place["device"] == "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", [None, "int8"])
def test_half_precision(dtype, form):
    model, given = Experts(3, 64, 96, dtype), arguments((2, 0, 30), 96, dtype)
    assert error(traced(model, freeze=True, quantize=form)(*given), model(*given)) < ERRORS[form or "bf16"] * 1.25


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_a_row_has_the_same_bits_in_any_run_and_reads_no_other_matrix(form):
    model, (rows, ends) = Experts(4, 64, 128), arguments((40, 0, 25, 0), 128)
    model.matrices[1::2] = torch.nan
    run = traced(model, freeze=True, quantize=form)
    assert torch.equal(run(rows, ends)[39:41], run(rows[39:41], torch.tensor([1, 1, 2, 2]).int()))


def test_under_vmap():
    matrices, rows, ends = torch.randn(3, 8, 16), torch.randn(2, 5, 16), torch.tensor([1, 1, 5]).int()
    product = lambda rows: torch._grouped_mm(rows, matrices.mT, ends)
    torch.testing.assert_close(traced(lambda x: torch.vmap(product)(x))(rows), torch.stack([*map(product, rows)]))


@pytest.mark.parametrize("kind", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_models_experts_are_quantised_and_its_routers_are_not(kind):
    model, tokens = build(kind, **DECODERS[kind]), prompts(2, 9)
    found = outcomes(Net(lambda self, x: self.model(x, use_cache=False).logits, model=model), tokens)
    assert {found[name] for name in found if name.endswith("_proj")} == {"int8"}
    assert {found[name] for name in found if name.endswith(("gate.weight", "router.weight"))} <= {
        CHOICE,
        "exact (small)",
    }
    with counting() as grown:
        assert generate(model, tokens, 20, freeze=True).tolist() == model.generate(tokens, max_new_tokens=20).tolist()
    assert grown["rewrites.pack_experts"] >= 8
    assert fusee.release_weights(model) > sum(x.nbytes for x in model.parameters() if x.dim() == 3)
