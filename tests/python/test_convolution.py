"""Convolutions in one to three dimensions, and their epilogues."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, launches, needs_fusee

CONVOLVE = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}

# Input shape, weight shape, settings.
CASES = {
    "3x3": ((2, 5, 17, 7), (7, 5, 3, 3), {"padding": 1}),
    "unpadded": ((1, 3, 9, 49), (17, 3, 3, 3), {}),
    "pointwise": ((2, 70, 7, 7), (49, 70, 1, 1), {}),
    "pointwise_strided": ((1, 17, 15, 14), (20, 17, 1, 1), {"stride": 2}),
    "stem": ((1, 3, 49, 50), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 32, 50), (20, 3, 16, 16), {"stride": 16}),
    "lopsided": ((1, 4, 17, 20), (5, 4, 2, 5), {"stride": (3, 1), "padding": (0, 4), "dilation": (2, 3)}),
    "grouped": ((2, 6, 9, 17), (15, 2, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((1, 17, 19, 21), (17, 1, 3, 3), {"padding": 1, "groups": 17}),
    "depthwise_multiplied": ((2, 5, 17, 9), (10, 1, 5, 5), {"stride": 2, "padding": 2, "groups": 5}),
    "deep": ((1, 233, 7, 7), (19, 233, 3, 3), {"padding": 1}),
    "one_pixel": ((1, 7, 1, 1), (5, 7, 3, 3), {"padding": 1}),
    "mostly_padding": ((1, 2, 2, 3), (3, 2, 2, 2), {"padding": 4}),
    "1d": ((2, 5, 197), (7, 5, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "1d_depthwise": ((1, 7, 300), (7, 1, 4), {"padding": 3, "groups": 7}),
    "3d": ((2, 4, 5, 7, 9), (6, 2, 2, 3, 3), {"stride": (1, 2, 1), "padding": 1, "groups": 2}),
}


def convolution(name):
    shape, weight, settings = CASES[name]

    def fn(x, weight, bias):
        return CONVOLVE[len(shape)](x, weight, bias, **settings)

    return fn, torch.randn(shape), torch.randn(weight), torch.randn(weight[0])


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", CASES)
def test_shapes(name, instruction_set):
    agree(*convolution(name), within=OPERATOR_BOUND)


@pytest.mark.parametrize("name", ["3x3", "pointwise", "stem", "grouped", "depthwise"])
def test_channels_last(name, instruction_set):
    fn, x, weight, bias = convolution(name)
    agree(fn, channels_last(x), channels_last(weight), bias, within=OPERATOR_BOUND)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, weight: (channels_last(x), weight),
        lambda x, weight: (x, channels_last(weight)),
        lambda x, weight: (x[:, 1:, 1::2, 2:], weight[:, 1:]),
        lambda x, weight: (x.mT, weight.mT),
        lambda x, weight: (x[0], weight),
        lambda x, weight: (x[:0], weight),
        lambda x, weight: (x.double(), weight.double()),
    ],
    ids=["input_channels_last", "weight_channels_last", "sliced", "transposed", "unbatched", "empty", "float64"],
)
def test_operands(change):
    fn, x, weight, _ = convolution("3x3")
    agree(fn, *change(x, weight), None, within=OPERATOR_BOUND)


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise", "1d"])
def test_dynamic_sizes(name, instruction_set):
    fn, x, weight, bias = convolution(name)
    weight, bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    sizes = [(2, 19, 23), (4, 49, 10), (3, 8, 70)]
    calls = [(torch.randn(n, x.shape[1], *sides[: x.dim() - 2]),) for n, *sides in sizes]
    agree_at_sizes(lambda x: fn(x, weight, bias), calls, within=OPERATOR_BOUND)


def test_nan_reaches_only_the_windows_that_hold_it(instruction_set):
    fn, x, weight, bias = convolution("3x3")
    x[0, 2, 5, 6] = x[1, 0, 0, 0] = math.nan
    agree(fn, x, weight, bias, within=OPERATOR_BOUND)


def statistics(channels):
    return torch.randn(channels), torch.rand(channels) + 0.5, torch.randn(channels), torch.randn(channels)


def test_a_bottleneck_block(instruction_set):
    def fn(x, narrow, middle, widen, norm):
        y = F.conv2d(F.conv2d(x, narrow).relu(), middle, padding=1).relu()
        return F.max_pool2d(F.batch_norm(F.conv2d(y, widen), *norm).add_(x).relu_(), 3, 2, 1)

    weights = torch.randn(7, 20, 1, 1) / 4, torch.randn(7, 7, 3, 3) / 8, torch.randn(20, 7, 1, 1) / 3
    agree(fn, torch.randn(2, 20, 13, 9), *weights, statistics(20), within=OPERATOR_BOUND)


@needs_fusee
@pytest.mark.parametrize("name", ["3x3", "pointwise", "depthwise"])
def test_bias_activation_and_residual_cost_no_kernel(name):
    fn, x, weight, bias = convolution(name)

    def fused(x, weight, bias, residual):
        return (fn(x, weight, bias) + residual).relu()

    bare = launches(fn, x, weight, None, within=OPERATOR_BOUND)
    assert launches(fused, x, weight, bias, torch.randn_like(fn(x, weight, bias)), within=OPERATOR_BOUND) == bare > 0


@needs_fusee
def test_batch_norm_is_an_epilogue():
    fn, x, weight, _ = convolution("3x3")

    def fused(x, weight, norm):
        return F.batch_norm(fn(x, weight, None), *norm).relu()

    bare = launches(fn, x, weight, None, within=OPERATOR_BOUND)
    # Two small kernels work out each channel's factor and offset.
    assert launches(fused, x, weight, statistics(7), within=OPERATOR_BOUND) == bare + 2 > 2
