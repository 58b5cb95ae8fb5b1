"""Depthwise convolution's own template, and what only resembles it."""

import torch
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, agree_on_threads, together
from torch.nn.functional import conv2d, pad

WITHIN = {"within": OPERATOR_BOUND}


def depthwise(rows, columns, filters=1, **geometry):
    return lambda x, w: conv2d(x, w[: 3 * filters, :, :rows, :columns], groups=3, **geometry)


def test_geometries(instruction_set):
    table = {
        "3x3": depthwise(3, 3, padding=1),
        "7x7": depthwise(7, 7, padding=3),
        "two filters": depthwise(2, 5, filters=2),
        "stride 2": depthwise(3, 3, stride=2, padding=1),
        "unread phases": depthwise(2, 3, stride=(3, 4), dilation=(1, 2)),
        "dilated": depthwise(3, 4, stride=(2, 1), dilation=(3, 2), padding=(0, 5)),
        "neighbours": lambda x, w: depthwise(3, 3)(pad(x[..., 2:, 1:] * 2, (0, 1, 0, 1)), w).relu() + w[:3, :, :1, 0],
    }
    agree(together(table), torch.randn(2, 3, 19, 37), torch.randn(6, 1, 7, 7), **WITHIN)


def test_bands_and_threads():
    table = {"plain": depthwise(5, 5, padding=2), "strided": depthwise(3, 3, stride=2)}
    agree_on_threads(together(table), (torch.randn(1, 3, 101, 130), torch.randn(3, 1, 5, 5)), [1, 3], **WITHIN)


def test_any_size():
    weight = torch.randn(3, 1, 3, 3)
    torch._dynamo.mark_static(weight)
    both = lambda x: (depthwise(3, 3, padding=1)(x, weight), depthwise(3, 3, stride=2, padding=1)(x, weight))
    agree_at_sizes(both, [(torch.randn(2, 3, *size),) for size in ((20, 9), (4, 5), (70, 301))], **WITHIN)


def test_nan_reaches_only_its_windows():
    x = torch.randn(1, 3, 9, 7)
    x[0, 0, 3, 0], x[0, 1, 8, 6] = torch.nan, torch.inf
    agree(
        together({"padded": depthwise(3, 3, padding=1), "bare": depthwise(3, 3)}), x, torch.randn(3, 1, 3, 3), **WITHIN
    )


def test_near_misses():
    windows = lambda x: x.unfold(2, 3, 1).unfold(3, 3, 1)
    table = {
        "a stencil": lambda x, w: (windows(x) * w[0, 0]).sum((-2, -1)),
        "weights by pixel": lambda x, w: (windows(x) * w).sum((-2, -1)),
        "squares": lambda x, w: (windows(x) * windows(x)).sum((-2, -1)),
        "turned taps": lambda x, w: (windows(x).transpose(-2, -1) * w[0, 0]).sum((-2, -1)),
        "one axis twice": lambda x, w: (x.unfold(3, 9, 1).unflatten(-1, (3, 3)) * w[0, 0]).sum((-2, -1)),
    }
    agree(together(table), torch.randn(1, 2, 8, 20), torch.randn(6, 18, 3, 3), **WITHIN)
