"""Layer, RMS, group and batch normalisation."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, cpu_only, growth, launches, needs_fusee


def row_norms(x, weight, bias):
    return {"layer": F.layer_norm(x, weight.shape, weight, bias), "rms": F.rms_norm(x, weight.shape, weight, 1e-6)}


def row_operands(rows, width):
    return torch.randn(rows, width) * 3 + 1, torch.randn(width), torch.randn(width)


def channel_norms(x, mean, variance, weight, bias):
    return {
        "batch": F.batch_norm(x, mean, variance, weight, bias),
        "batch_plain": F.batch_norm(x, mean, variance, eps=0.1),
        "group": F.group_norm(x, 3, weight, bias),
        "group_plain": F.group_norm(x, 1),
    }


def statistics(channels):
    return torch.randn(channels), torch.rand(channels) + 0.5, torch.randn(channels), torch.randn(channels)


@pytest.mark.parametrize(
    "shape", [(1, 2100), (2, 5), (5, 384), (7, 17), (17, 64), (49, 7), (197, 768), (300, 49)], ids=str
)
def test_rows(shape, instruction_set):
    agree(row_norms, *row_operands(*shape), within=OPERATOR_BOUND)


def test_rows_at_dynamic_sizes(instruction_set):
    calls = [row_operands(*shape) for shape in [(5, 7), (2, 2100), (17, 64), (197, 49), (300, 384), (1, 33)]]
    agree_at_sizes(row_norms, calls, within=OPERATOR_BOUND)


@pytest.mark.parametrize("view", [lambda x: x[:, :49].t(), lambda x: x[1:, 2:100:2]], ids=["transposed", "sliced"])
def test_strided_rows(view):
    agree(row_norms, view(torch.randn(49, 100)), torch.randn(98)[::2], torch.randn(49), within=OPERATOR_BOUND)


def test_optional_operands_and_several_dimensions():
    def fn(x, weight):
        return {
            "plain": (F.layer_norm(x, (17,), eps=0.5), F.rms_norm(x, (17,))),
            "weight_only": F.layer_norm(x, (17,), weight[0]),
            "bias_only": F.layer_norm(x, (17,), None, weight[0]),
            "two_dimensions": (F.layer_norm(x, (5, 17), weight, weight), F.rms_norm(x, (5, 17), weight)),
            "with_statistics": torch.native_layer_norm(x, (17,), None, None, 1e-5),
        }

    agree(fn, torch.randn(3, 5, 17), torch.randn(5, 17), within=OPERATOR_BOUND)


def test_a_bad_row_spoils_only_itself(instruction_set):
    x, weight, bias = row_operands(7, 37)
    x[1, 36], x[3] = math.nan, 0
    agree(row_norms, x, weight, bias, within=OPERATOR_BOUND)


def test_rows_far_from_zero(instruction_set):
    # Float32 resolves 6e-5 at 1000; the mean of squares less the squared mean would be off by a tenth.
    agree(lambda x: F.layer_norm(x, (300,)), 1000 + torch.randn(17, 300), within=1e-3)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float64, 1e-12), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=str
)
def test_other_dtypes(dtype, bound):
    agree(row_norms, *(t.to(dtype) for t in row_operands(5, 300)), within=bound)


def test_no_rows():
    agree(row_norms, *row_operands(0, 8))


@pytest.mark.parametrize(
    "x",
    [
        lambda: torch.randn(5, 21),
        lambda: torch.randn(1, 6, 197),
        lambda: torch.randn(2, 18, 7, 5),
        lambda: torch.randn(2, 7, 5, 18).permute(0, 3, 1, 2),
    ],
    ids=["flat", "1d", "2d", "channels_last"],
)
def test_channels(x, instruction_set):
    x = x()
    agree(channel_norms, x, *statistics(x.shape[1]), within=OPERATOR_BOUND)


def image_norms(x, weight, bias):
    return F.silu(F.group_norm(x, 8, weight, bias)), F.instance_norm(x)


def channels_last(*sizes):
    return (torch.randn(sizes) * 3 + 5).contiguous(memory_format=torch.channels_last)


@needs_fusee
@cpu_only
def test_group_norms_of_large_channels_last_images_take_bands_of_pixels():
    x, parameters = channels_last(2, 40, 45, 47), statistics(40)[2:]
    assert growth(image_norms, x, *parameters, within=OPERATOR_BOUND)["rewrites.split_reductions"] >= 2
    assert growth(image_norms, x.contiguous(), *parameters, within=OPERATOR_BOUND)["rewrites.split_reductions"] == 0
    calls = [(channels_last(*sizes), *parameters) for sizes in [(2, 40, 45, 47), (3, 40, 2, 5), (2, 40, 64, 64)]]
    agree_at_sizes(image_norms, calls, within=OPERATOR_BOUND)


def test_channels_at_dynamic_sizes():
    calls = [(torch.randn(n, 6, h, w), *statistics(6)) for n, h, w in [(2, 5, 7), (3, 17, 2), (5, 49, 49)]]
    agree_at_sizes(channel_norms, calls, within=OPERATOR_BOUND)


@needs_fusee
def test_a_norm_with_its_weights_is_one_kernel():
    assert launches(lambda x, w, b: F.layer_norm(x, (64,), w, b), *row_operands(17, 64), within=OPERATOR_BOUND) == 1
