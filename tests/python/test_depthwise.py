"""The CPU's kernel for depthwise convolutions and narrow groups, and the layers around it."""

import pytest
import torch
from agreement import (
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    agree_on_threads,
    compiled,
    counting,
    cpu_only,
    needs_fusee,
    together,
)
from torch import nn
from torch.nn.functional import conv1d, conv2d, conv_transpose1d, conv_transpose2d, pad

WITHIN = {"within": OPERATOR_BOUND}
CHANNELS = 41
FROZEN = {"freeze": True}
pytestmark = pytest.mark.usefixtures("no_grad")


def depthwise(rows, columns, filters=1, **geometry):
    return lambda x, w: conv2d(x, w[: CHANNELS * filters, :, :rows, :columns], groups=CHANNELS, **geometry)


def count(model, *args, options=None):
    with counting() as counted:
        agree(model, *args, run=compiled(model, options=options or {}), **WITHIN)
    return counted


@needs_fusee
@cpu_only
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_geometries(layout, instruction_set):
    table = {
        "3x3": depthwise(3, 3, padding=1),
        "7x7": depthwise(7, 7, padding=3),
        "long rows": depthwise(1, 11, padding=(0, 5)),
        "two filters": depthwise(2, 5, filters=2),
        "stride 2": depthwise(3, 3, stride=2, padding=1),
        "unread pixels": depthwise(2, 3, stride=(3, 4), dilation=(1, 2)),
        "dilated": depthwise(3, 4, stride=(2, 1), dilation=(3, 2), padding=(0, 5)),
        "mostly padding": depthwise(2, 2, padding=(30, 3)),
        "neighbours": lambda x, w: depthwise(3, 3)(pad(x[..., 2:, 1:] * 2, (0, 1, 0, 1)), w).relu() + x[..., :1, :1],
        "other padding": lambda x, w: depthwise(3, 3)(pad(x, (1, 2, 2, 1), value=3.0), w),
        "one dimension": lambda x, w: conv1d(x.flatten(2), w[:CHANNELS, :, 0], padding=4, groups=CHANNELS),
    }
    x = torch.randn(2, CHANNELS, 19, 37).contiguous(memory_format=layout)
    counted = count(together(table), x, torch.randn(2 * CHANNELS, 1, 7, 11))
    assert counted["rewrites.depthwise_convolutions"] == len(table)


@needs_fusee
@cpu_only
@pytest.mark.parametrize("options", [None, FROZEN], ids=["live", "frozen"])
def test_groups_of_any_width(options, instruction_set):
    widths = [2, 4, 8, 3, 24, 16]
    layers = [nn.Conv2d(48, 48, 3, padding=1, stride=1 + (width == 4), groups=48 // width) for width in widths]
    counted = count(nn.Sequential(*layers), torch.randn(2, 48, 13, 10), options=options)
    assert counted["rewrites.depthwise_convolutions"] in (3, 4)  # 16 is too wide for vectors of 4.


def test_patches_and_threads():
    table = {"plain": depthwise(5, 5, padding=2), "strided": depthwise(3, 3, stride=2)}
    arguments = torch.randn(1, CHANNELS, 41, 300), torch.randn(CHANNELS, 1, 5, 5)
    agree_on_threads(together(table), arguments, [1, 3], **WITHIN)


@pytest.mark.parametrize("sizes", [((20, 9), (4, 5), (70, 301)), ((20, 59), (4, 5), (70, 301))], ids=["narrow", "wide"])
def test_any_size(sizes):
    weight = nn.Parameter(torch.randn(CHANNELS, 1, 3, 3))
    both = lambda x: (depthwise(3, 3, padding=1)(x, weight), depthwise(3, 3, stride=2, padding=1)(x, weight))
    agree_at_sizes(both, [(torch.randn(2, CHANNELS, *size),) for size in sizes], **WITHIN)


def test_nan_reaches_only_its_windows_and_its_group():
    x = torch.randn(1, 48, 9, 7)
    x[0, 0, 3, 0], x[0, 5, 8, 6] = torch.nan, torch.inf
    table = {
        "padded": lambda x, w: conv2d(x, w[:, :1], padding=1, groups=48),
        "grouped": lambda x, w: conv2d(x, w, groups=12),
    }
    agree(together(table), x, torch.randn(48, 4, 3, 3), **WITHIN)


def test_few_channels_or_wide_numbers():
    table = {
        "blur": lambda x, w: conv2d(x[:, :3], w[:3], padding=1, groups=3),
        "float64": lambda x, w: conv2d(x.double(), w.double(), groups=16),
        "far taps": lambda x, w: conv2d(x, w, padding=1000, dilation=1000, groups=16),
        "many filters": lambda x, w: conv2d(x, w.repeat(9, 1, 1, 1), groups=16),
    }
    agree(together(table), torch.randn(2, 16, 9, 20), torch.randn(16, 1, 3, 3), **WITHIN)


def test_transposed():
    table = {
        "by phases": lambda x, w: conv_transpose2d(x, w, stride=2, padding=1, groups=24),
        "output padding": lambda x, w: conv_transpose2d(x, w, stride=(2, 4), output_padding=(1, 3), groups=24),
        "one dimension": lambda x, w: conv_transpose1d(x.flatten(2), w[:, :, 0], stride=2, padding=3, groups=24),
        "unlike phases": lambda x, w: conv_transpose2d(x, w, stride=3, padding=2, groups=24),
        "dense, unlike": lambda x, w: conv_transpose2d(x, w[..., :3, :3].repeat(1, 9, 1, 1), stride=2, padding=1),
        "by patches": lambda x, w: conv_transpose2d(x, w, stride=2, dilation=2, groups=24),
        "dense": lambda x, w: conv_transpose2d(x, w.repeat(1, 5, 1, 1), stride=2, padding=1),
        "grouped": lambda x, w: conv_transpose2d(x, w.repeat(1, 3, 1, 1), stride=2, padding=2, groups=2),
    }
    agree(together(table), torch.randn(2, 24, 17, 19), torch.randn(24, 1, 4, 4), **WITHIN)


class InvertedResidual(nn.Module):
    def __init__(self, channels, wide, taps, stride):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(channels, wide, 1), nn.BatchNorm2d(wide), nn.Hardswish())
        self.mix = nn.Sequential(nn.Conv2d(wide, wide, taps, stride, taps // 2, groups=wide), nn.SiLU())
        self.excite = nn.Conv2d(wide, wide, 1)
        self.project = nn.Conv2d(wide, channels, 1)

    def forward(self, x):
        x = self.mix(self.expand(x))
        return self.project(x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid())


@needs_fusee
@cpu_only
@pytest.mark.parametrize("batch, wide, taps, stride", [(2, 72, 3, 1), (1, 96, 5, 2)])
def test_a_large_expanded_image_is_never_stored(batch, wide, taps, stride, instruction_set):
    model = InvertedResidual(20, wide, taps, stride).eval()
    x = torch.randn(batch, 20, 61, 70).contiguous(memory_format=torch.channels_last)
    counted = count(model, x, options=FROZEN)
    assert counted["rewrites.fuse_expansions"] == 1
    assert counted["arena_bytes"] < 1.1 * x.nbytes * wide / 20 / stride


@needs_fusee
@cpu_only
def test_an_expanded_image_that_is_read_twice_is_stored():
    class Model(InvertedResidual):
        def forward(self, x):
            x = self.expand(x)
            return self.mix(x), x.amax(1)

    assert (
        count(Model(20, 72, 3, 1).eval(), torch.randn(2, 20, 61, 70), options=FROZEN)["rewrites.fuse_expansions"] == 0
    )
