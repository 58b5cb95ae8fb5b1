"""Transposed convolution, patches, uneven pooling, interpolation and sampling."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, not_on_cuda, refuses, together

TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("pixels", "taps", "options"),
    [
        ((19,), (7,), dict(stride=3, padding=2, output_padding=2)),
        ((9,), (2,), dict(stride=5, output_padding=4, groups=2)),
        ((5, 18), (2, 2), dict(stride=2)),
        ((5, 18), (4, 3), dict(stride=(2, 1), padding=(1, 3), dilation=(3, 2), output_padding=1, groups=2)),
        ((5, 6), (3, 3), dict(stride=2, padding=1, output_padding=1, groups=4)),
        ((7, 6), (3, 2), dict(padding=(1, 2), dilation=(2, 1), output_padding=(1, 0), groups=2)),
        ((3, 4, 5), (3, 2, 3), dict(stride=2, padding=(1, 0, 1))),
    ],
    ids=str,
)
def test_transposed_convolution(pixels, taps, options):
    x, weight, bias = torch.randn(2, 4, *pixels), torch.randn(4, 3, *taps), torch.randn(3 * options.get("groups", 1))
    agree(lambda *operands: TRANSPOSED[len(taps)](*operands, **options), x, weight, bias, within=OPERATOR_BOUND)


@not_on_cuda("cuDNN multiplies by the zeros between the pixels")
def test_an_infinite_weight_reaches_only_its_own_pixels():
    weight = torch.randn(2, 3, 3, 3, dtype=torch.float64)
    weight[0, 0, 1, 1] = math.inf
    agree(lambda x, w: F.conv_transpose2d(x, w, stride=2), torch.randn(1, 2, 4, 5, dtype=torch.float64), weight)


def test_image_operators_at_several_sizes():
    def fn(x, weight):
        return (
            F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, size=(5, 4), mode="bilinear", antialias=True),
            F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
        )

    calls = [(channels_last(torch.randn(2, 4, *pixels)), torch.randn(4, 2, 3, 3)) for pixels in [(7, 9), (20, 6)]]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_patches_and_shuffles(arrange):
    geometry = dict(kernel_size=(3, 2), dilation=(1, 2), padding=(2, 1), stride=(2, 3))
    table = {
        "unfold": lambda x: F.unfold(x, **geometry),
        "fold": lambda x: F.fold(F.unfold(x, **geometry), (6, 10), **geometry),
        "unbatched": lambda x: F.fold(F.unfold(x[0], 2), (6, 10), 2),
        "shuffle": lambda x: F.pixel_shuffle(x, 2),
        "unshuffle": lambda x: F.pixel_unshuffle(x, 2),
        "channels": lambda x: F.channel_shuffle(x, 4),
        "circular": lambda x: F.pad(x, (2, 1, 0, 3), "circular"),
        "unbatched volume": lambda x: [F.pad(x, (1, 1, 2, 0, 1, 1), mode) for mode in ("reflect", "replicate")],
    }
    agree(together(table), arrange(torch.randn(2, 8, 6, 10)), within=OPERATOR_BOUND)


def test_uneven_max_pooling_with_ties_and_nan():
    x = torch.randint(-2, 3, (2, 3, 7, 10)).float()
    x[0, 0, 2, 3:5], x[1, 1] = math.nan, -math.inf
    table = {
        "1-d": lambda x, _: F.adaptive_max_pool1d(x[0], 4, return_indices=True),
        "2-d": lambda x, _: F.adaptive_max_pool2d(x, (9, 5), return_indices=True),
        "3-d": lambda x, _: F.adaptive_max_pool3d(x, (2, 3, 4), return_indices=True),
        "fractional": lambda x, samples: F.fractional_max_pool2d(
            x, (2, 3), (4, 5), return_indices=True, _random_samples=samples
        ),
        "unpooled": lambda x, _: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 10)),
    }
    agree(together(table), x, torch.rand(2, 3, 2), **EXACT)


def test_unpooling_checks_its_indices():
    x, places = torch.randn(1, 1, 2), torch.tensor([[[0, 3]]])
    refuses(lambda x, places: F.max_unpool1d(x, places, 2), (x, places), (x, places + 1))


@pytest.mark.parametrize(
    ("shape", "mode", "antialias"),
    [
        ((2, 4, 11), "nearest", False),
        ((2, 4, 11), "linear", False),
        ((2, 4, 7, 12), "nearest-exact", False),
        ((2, 4, 7, 12), "bicubic", False),
        ((2, 4, 17, 12), "bilinear", True),
        ((2, 4, 17, 12), "bicubic", True),
        ((1, 2, 5, 4, 6), "trilinear", False),
    ],
    ids=str,
)
def test_interpolation(shape, mode, antialias):
    resize = partial(F.interpolate, mode=mode, antialias=antialias)
    corners = None if mode.startswith("nearest") else True
    table = {
        "doubled": lambda x: resize(x, scale_factor=2),
        "shrunk": lambda x: resize(x, scale_factor=0.37),
        "by size": lambda x: resize(x, size=(9, 3, 1)[: len(shape) - 2], align_corners=corners),
    }
    agree(together(table), channels_last(torch.randn(shape)), within=OPERATOR_BOUND)


def test_strides_of_the_nearest_operator_called_directly():
    agree(lambda x: torch.ops.aten.upsample_nearest1d(x, [9]), channels_last(torch.randn(2, 4, 5)), **EXACT)


@pytest.mark.parametrize(
    ("spatial", "mode"), [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear")], ids=str
)
def test_grid_sample(spatial, mode):
    cases = itertools.product(("zeros", "border", "reflection"), (False, True))
    table = {
        f"{outside} {corners}": lambda x, grid, outside=outside, corners=corners: F.grid_sample(
            x, grid, mode, outside, corners
        )
        for outside, corners in cases
    }
    x, grid = torch.randn(2, 3, *(5, 6, 1)[:spatial]), torch.randn(2, *(4, 7, 2)[:spatial], spatial) * 1.5
    agree(together(table), x, grid, within=OPERATOR_BOUND)


def test_points_far_outside_the_image_read_nothing():
    grid = torch.tensor([1e30, -1e30, 3e9, 0.5]).repeat(2).view(1, 2, 2, 2)
    agree(lambda x, grid: F.grid_sample(x, grid, align_corners=False), torch.randn(1, 2, 3, 3), grid)


@pytest.mark.parametrize("spatial", [2, 3])
def test_points_that_are_not_finite_go_to_an_edge(spatial):
    grid = torch.rand(1, *(4, 3, 2)[:spatial], spatial)
    grid.view(-1)[[0, 7, 14]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    fn = lambda x, grid: [F.grid_sample(x, grid, "bilinear", outside, False) for outside in ("border", "reflection")]
    agree(fn, torch.randn(1, 2, *(3, 4, 5)[:spatial]), grid, within=OPERATOR_BOUND)


def test_affine_grid():
    def fn(plane, volume):
        return F.affine_grid(plane, (2, 3, 5, 1), False), F.affine_grid(volume, (2, 1, 3, 4, 5), True)

    agree(fn, torch.randn(2, 2, 3), torch.randn(2, 3, 4), within=OPERATOR_BOUND)
