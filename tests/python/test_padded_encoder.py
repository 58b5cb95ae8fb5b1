"""`nn.TransformerEncoder` with padding, where eager's nested tensors leave zeros."""

import pytest
import torch
from agreement import MODEL_BOUND, agree, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import QUICK

import fusee

pytestmark = [
    needs_fusee,
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
PYTORCHS_FORWARD = torch.nn.TransformerEncoder.forward


def encoder(**settings):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, **settings).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def calls():
    """Padding at the ends, with a token after it, and with an empty sequence in a larger batch."""
    at_ends = torch.arange(7) >= torch.tensor([7, 3, 5])[:, None]
    with_gap = at_ends.clone()
    with_gap[1, 5] = False
    with_empty = torch.arange(7) >= torch.tensor([2, 0, 6, 4])[:, None]
    return [(torch.randn(*padding.shape, 16), padding) for padding in (at_ends, with_gap, with_empty)]


def check(model, run):
    for x, padding in calls():
        agree(
            lambda x, padding: model(x, src_key_padding_mask=padding),
            x,
            padding,
            run=lambda x, padding: run(x, src_key_padding_mask=padding),
            within=MODEL_BOUND,
        )
    assert torch.nn.TransformerEncoder.forward is PYTORCHS_FORWARD


@pytest.mark.parametrize("settings", [{}, {"norm": torch.nn.LayerNorm(16), "mask_check": False}], ids=["plain", "norm"])
def test_compiled(settings):
    model = encoder(**settings)
    run = traced(model)
    with counting() as grown:
        check(model, run)
    assert grown["graphs"] == 1 and not grown["fallback_calls"]


def test_turning_nested_tensors_off_is_seen():
    model = encoder()
    run, (x, padding) = traced(model), calls()[0]
    assert not run(x, src_key_padding_mask=padding)[padding].any()
    model.use_nested_tensor = False
    assert run(x, src_key_padding_mask=padding)[padding].all()


@whole_build
@cpu_only
def test_exported(tmp_path):
    model, (x, padding) = encoder(norm=torch.nn.LayerNorm(16)), calls()[0]
    batch = {0: torch.export.Dim("batch")}
    sizes = {"src": batch, "src_key_padding_mask": batch}
    fusee.export(model, (x,), {"src_key_padding_mask": padding}, tmp_path / "encoder.fusee", sizes, **QUICK)
    check(model, fusee.load(tmp_path / "encoder.fusee"))
