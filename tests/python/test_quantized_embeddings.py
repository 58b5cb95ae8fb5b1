"""Embedding tables under `quantize`."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Net, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import inspected, shipped
from test_quantization import CHOICE, outcomes
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
ROWS = 4100


def ids():
    return torch.cat([torch.tensor([0, ROWS - 1]), torch.randint(ROWS, (10,))]).view(3, 4)


def assert_rounded(got, want):
    """Each element is within half a step of its group's 8 bits, and some are not exact."""
    width = want.shape[-1]
    largest = F.pad(want, (0, -width % 64)).unflatten(-1, (-1, 64)).abs().amax(-1)
    bound = largest.repeat_interleave(64, -1)[..., :width] / 250
    assert ((got - want).abs() <= bound).all() and not torch.equal(got, want)


@pytest.mark.parametrize(
    ("form", "width", "device"), [("int8", 128, "cpu"), ("int4", 100, "cpu"), ("int8", 100, "opencl")]
)
def test_an_outlier_harms_only_its_group(form, width, device):
    model, x = nn.Embedding(ROWS, width, padding_idx=0), ids()
    model.weight[:, 3] *= 100
    run = traced(model, quantize=form, device=device)
    with counting() as grown:
        assert_rounded(run(x), model(x))
    assert grown["packed_bytes"] == ROWS * (width + 2 * 2)
    with pytest.raises(IndexError):
        run(x + 1)


def test_the_original_is_not_read_and_a_new_one_is_packed_again():
    model, x = nn.Embedding(ROWS, 32), ids()
    run = traced(model, quantize="int8")
    run(x)
    model.weight.mul_(2)
    want = model(x)
    assert_rounded(run(x), want)
    assert fusee.release_weights(model) == 4 * ROWS * 32
    assert_rounded(run(x), want)


def test_tables_that_are_computed_or_in_half_precision():
    def forward(self, x):
        return F.embedding(x, self.turned.T * 3), self.narrow[x], self.bag(x)

    turned, narrow = nn.Parameter(torch.randn(32, ROWS)), nn.Parameter(torch.randn(ROWS, 32).half())
    model, x = Net(forward, turned=turned, narrow=narrow, bag=nn.EmbeddingBag(ROWS, 32)), ids()
    assert list(outcomes(model, x).values()) == 3 * ["int8"]
    for got, want in zip(compiled(model, options={"quantize": "int8"})(x), model(x), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=float(want.abs().max()) / 125)


def test_which_tables_stay_exact():
    def forward(self, x):
        found = {name: getattr(self, name)(x) for name in ("words", "named", "narrow", "summed")}
        return found | {
            "positions": self.positions(x % 512),
            "buffer": self.buffer[x],
            "total": self.summed.weight.sum(0) * x[0, 0],
            "chosen": self.scores(x).argmax(-1),
            "chosen later": self.router(self.features(x)).argmax(-1),
        }

    tables = {name: nn.Embedding(ROWS, 32) for name in ("words", "named", "summed", "scores", "features")}
    others = {"positions": nn.Embedding(512, 32), "narrow": nn.Embedding(ROWS, 8), "router": nn.Linear(32, 32)}
    model, x = Net(forward, buffer=nn.Buffer(torch.randn(ROWS, 32)), **tables, **others), ids()
    assert outcomes(model, x, keep_exact=["named.weight"]) == {
        "words.weight": "int8",
        "features.weight": "int8",
        "named.weight": "exact (keep_exact)",
        "narrow.weight": "exact (small)",
        "positions.weight": "exact (small)",
        "buffer": "exact (not a parameter)",
        "scores.weight": CHOICE,
        "router.weight": CHOICE,
    }
    got, want = traced(model, quantize="int8", keep_exact=["named.weight"])(x), model(x)
    exact = {name for name in want if torch.equal(got[name], want[name])}
    assert exact >= {"named", "narrow", "summed", "positions", "buffer", "chosen"} and "words" not in exact


@pytest.mark.parametrize("options", [{"freeze": True}, {"quantize": "bf16"}, {"quantize": "fp8"}])
def test_other_formats_leave_tables_alone(options):
    model, x = nn.Embedding(ROWS, 32), ids()
    assert torch.equal(traced(model, **options)(x), model(x))


@whole_build
def test_a_file_holds_only_the_bytes(tmp_path):
    model, x = nn.Embedding(ROWS, 64), ids()
    assert_rounded(shipped(tmp_path, model, (x,), quantize="int8", target=["x86", "arm64"])(x), model(x))
    assert inspected(tmp_path / "model.fusee")["quantized"] == [{"name": "weight", "format": "int8"}]
    assert (tmp_path / "model.fusee").stat().st_size < 1.25 * ROWS * 64
