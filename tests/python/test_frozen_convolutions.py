"""On the CPU, convolutions with frozen weights become products with packed ones."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee, traced
from test_frozen_weights import ERRORS, error
from torch import nn

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
DIRECT = {"freeze": True, "passes": {"use_winograd": False}}


def packed(model, x, options=DIRECT):
    with counting() as counted:
        agree(model, x, run=compiled(model, options=options), within=OPERATOR_BOUND)
    assert counted["rewrites.pack_convolutions"] == counted["rewrites.freeze_weights"]
    return counted["rewrites.pack_convolutions"]


@pytest.mark.parametrize(
    "make, sizes",
    [
        (lambda: nn.Conv2d(19, 45, 1), (2, 9, 7)),
        (lambda: nn.Conv2d(40, 1, 1, stride=2, padding=1), (1, 8, 9)),
        (lambda: nn.Conv2d(64, 33, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 3)), (3, 11, 6)),
        (lambda: nn.Conv2d(32, 32, 3), (1, 3, 3)),
        (lambda: nn.Conv2d(3, 24, 7, stride=2, padding=3), (2, 41, 37)),
        (lambda: nn.Conv2d(24, 40, 3, padding=1), (2, 19, 13)),
        (lambda: nn.Conv2d(520, 70, 3, padding=1), (1, 7, 7)),
        (lambda: nn.Conv1d(1, 64, 10, stride=5), (2, 400)),
        (lambda: nn.Conv1d(48, 16, 3, stride=2), (1, 301)),
        (lambda: nn.Conv1d(32, 20, 5, padding=2, padding_mode="circular"), (2, 50)),
        (lambda: nn.Conv3d(32, 8, 2, padding=1), (1, 3, 4, 5)),
        (lambda: nn.Conv2d(32, 32, 1), (0, 4, 4)),
    ],
)
def test_any_geometry(make, sizes, instruction_set):
    layer = make()
    # An empty batch reads no weight.
    assert packed(layer, torch.randn(sizes[0], layer.in_channels, *sizes[1:])) == min(sizes[0], 1)


@pytest.mark.parametrize("form", ["bf16", "int8"])
def test_they_are_quantised_at_sizes_that_vary(form):
    layer = nn.Conv2d(32, 48, 3, padding=1, bias=False)
    run = traced(layer, {"input": (0, 2, 3)}, quantize=form)
    with counting() as counted:
        for batch, height, width in [(2, 20, 24), (2, 2, 2), (3, 5, 7)]:
            x = torch.randn(batch, 32, height, width)
            assert ERRORS[form] / 10 < error(run(x), layer(x)) < ERRORS[form]
    assert (counted["graphs"], counted["rewrites.pack_convolutions"], counted["rewrites.use_winograd"]) == (1, 1, 0)


def test_between_layers_of_other_kinds():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 80, 1), nn.ReLU()]
    layers += [nn.Conv2d(80, 80, 3, groups=2), nn.Conv2d(80, 80, 3, groups=80), nn.Conv2d(80, 10, 3)]
    assert packed(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).eval(), torch.randn(2, 3, 22, 20)) == 3


def test_it_can_be_switched_off():
    options = {"freeze": True, "passes": {"pack_convolutions": False}}
    assert packed(nn.Conv2d(32, 32, 1), torch.randn(1, 32, 8, 8), options) == 0
