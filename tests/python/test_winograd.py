"""Winograd's algorithm, which frozen 3 x 3 convolutions get on the CPU."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee, traced
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]


def uses(model, x, **options):
    with counting() as counted:
        agree(model, x, run=compiled(model, options={"freeze": True, **options}), within=OPERATOR_BOUND)
    return counted["rewrites.use_winograd"]


@pytest.mark.parametrize(
    "channels, filters, sizes, padding",
    [(64, 64, (1, 28, 28), 1), (90, 75, (2, 13, 18), 0), (256, 256, (1, 7, 7), 1), (64, 100, (3, 21, 2), (2, 1))],
)
def test_any_sizes(channels, filters, sizes, padding, instruction_set):
    assert uses(nn.Conv2d(channels, filters, 3, padding=padding), torch.randn(sizes[0], channels, *sizes[1:])) == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv2d(64, 64, size, padding=size // 2) for size in (1, 3, 3)]
        self.layers = nn.Sequential(*(x for layer in convolutions for x in (layer, nn.BatchNorm2d(64), nn.ReLU())))

    def forward(self, x):
        return self.layers(x) + x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_between_other_layers(layout):
    assert uses(Block().eval().to(memory_format=layout), torch.randn(1, 64, 22, 22).to(memory_format=layout)) == 2


def test_sizes_that_vary():
    layer = nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect")
    run = traced(layer, {"input": (0, 2, 3)}, freeze=True)
    with counting() as counted:
        for batch, height, width in [(2, 20, 24), (3, 5, 7), (5, 41, 38), (2, 2, 3)]:
            agree(layer, torch.randn(batch, 64, height, width), run=run, within=OPERATOR_BOUND)
    assert counted["rewrites.use_winograd"] == 1


def test_the_bits_are_the_same_on_any_threads(set_threads):
    layer, x = nn.Conv2d(64, 96, 3), torch.randn(1, 64, 50, 50)
    run = traced(layer, freeze=True)
    results = [set_threads(count) or run(x) for count in (1, 2, 5)]
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_file_holds_it(tmp_path):
    layer, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 20, 20)
    with counting() as counted:
        fusee.export(layer, (x,), None, tmp_path / "a.fusee", freeze=True, target="native")
    assert counted["rewrites.use_winograd"] == 1
    agree(layer, x, run=fusee.load(tmp_path / "a.fusee"), within=OPERATOR_BOUND)


@pytest.mark.parametrize(
    "settings", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"kernel_size": (3, 1)}, {"in_channels": 3}], ids=str
)
def test_near_misses(settings):
    layer = nn.Conv2d(**{"in_channels": 64, "out_channels": 64, "kernel_size": 3} | settings)
    assert uses(layer, torch.randn(1, layer.in_channels, 28, 28)) == 0


@pytest.mark.parametrize("options", [{"freeze": False}, {"passes": {"use_winograd": False}}], ids=str)
def test_without_it_an_infinity_reaches_only_its_neighbours(options):
    x = torch.randn(1, 64, 28, 28)
    x[0, 0, 9, 9] = torch.inf
    assert uses(nn.Conv2d(64, 64, 3), x, **options) == 0
