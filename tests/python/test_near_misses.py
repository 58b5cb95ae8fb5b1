"""Programs that look like a pattern which Fusee rewrites or fuses, but differ from it in one detail."""

import math

import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, together


def test_almost_attention():
    def weights(q, k):
        return (q @ k.mT / 4).softmax(-1)

    table = {
        "scaled_after_masking": lambda q, k, v: ((q @ k.mT + v[0]) * -0.5).softmax(-1) @ v,
        "mask_subtracted": lambda q, k, v: (v[0] - q @ k.mT).softmax(-1) @ v,
        "scores_divide": lambda q, k, v: (2 / ((q @ k.mT).abs() + 1)).softmax(-1) @ v,
        "scale_per_key": lambda q, k, v: (q @ k.mT * v[0, 0]).softmax(-1) @ v,
        "finite_fill": lambda q, k, v: (q @ k.mT).masked_fill(v[0] > -1, 2.0).softmax(-1) @ v,
        "filled_then_scaled": lambda q, k, v: ((q @ k.mT).masked_fill(v[0] > 0, -3.0) / 2).softmax(-1) @ v,
        "row_filled": lambda q, k, v: (q @ k.mT).masked_fill(v[0, :, :1] > 0, -1e9).softmax(-1) @ v,
        "other_branch": lambda q, k, v: torch.where(v[0] > 0, q @ k.mT, v).softmax(-1) @ v,
        "two_masks": lambda q, k, v: (q @ k.mT + v[1]).masked_fill(v[0] > 1, -math.inf).softmax(-1) @ v,
        "mask_adds_a_batch": lambda q, k, v: (q[0] @ k[0].mT + v).softmax(-1) @ v,
        "values_add_a_batch": lambda q, k, v: weights(q[0], k[0]) @ v,
        "weights_turned": lambda q, k, v: weights(q, k).mT @ v,
        "weights_regrouped": lambda q, k, v: weights(q, k).transpose(0, 1).reshape(2, 8, 8) @ v,
        "masked_afterwards": lambda q, k, v: weights(q, k).tril() @ v,
        "capped": lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v,
    }
    agree(together(table), *torch.randn(3, 2, 8, 8).unbind(), within=OPERATOR_BOUND)


def test_almost_a_norm_or_an_activation():
    def mean(x):
        return x.mean(-1, keepdim=True)

    table = {
        "not_centred_above": lambda x: x / (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
        "not_centred_below": lambda x: (x - mean(x)) / (mean(x * x) + 1e-5).sqrt(),
        "centred_backwards": lambda x: (mean(x) - x) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
        "mean_turned": lambda x: x * (mean(x * x) + 1e-5).rsqrt().t(),
        "summed": lambda x: x * ((x * x).sum(-1, keepdim=True) + 1e-5).rsqrt(),
        "epsilon_subtracted": lambda x: x * (mean(x * x) - 1e-2).rsqrt(),
        "epsilon_per_row": lambda x: x * (mean(x * x) + x[:, :1].abs()).rsqrt(),
        "times_the_root": lambda x: x * (mean(x * x) + 1e-5).sqrt(),
        "root_above": lambda x: (mean(x * x) + 1e-5).sqrt() / x.exp(),
        "part_of_the_row": lambda x: x * (mean(x[:, :4] ** 2) + 1e-5).rsqrt(),
        "rounded_between": lambda x: x * (mean((x * x).bfloat16().float()) + 1e-5).rsqrt(),
        "gelu_minus": lambda x: x * 0.5 * (1 - torch.erf(x / math.sqrt(2))),
        "gelu_unhalved": lambda x: x * 0.501 * (1 + torch.erf(x / math.sqrt(2))),
        "gelu_square": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**2))),
    }
    agree(together(table), torch.randn(8, 8) + 0.5, within=OPERATOR_BOUND)


def test_almost_an_epilogue():
    def turned(x, w):
        y = x @ w
        return y + y.t()

    def shifted(x, w):
        y = F.conv1d(x[None], w[:, :, None])
        return y[..., 1:] - y[..., :-1]

    def overwritten(x, w):
        y = x @ w.t()
        y[0] = y[1]
        return y.relu()

    table = {
        "turned": turned,
        "shifted": shifted,
        "overwritten": overwritten,
        "bias_per_row": lambda x, w: w @ x + w[:, :1],
        "bias_adds_a_batch": lambda x, w: x @ x + w[:, None],
        "no_bias_at_beta_0": lambda x, w: torch.addmm(w / 0, x, w, beta=0, alpha=2),
        "padded_after_a_shift": lambda x, w: F.conv1d(x[None] + 1, w.view(4, 8, 2), padding=1),
        "padded_with_ones": lambda x, w: F.conv1d(F.pad(x[None], (1, 1), value=1), w.view(4, 8, 2), padding=1),
        "pooled_over_zeros": lambda x, w: F.max_pool1d(F.pad(-x[None].abs(), (1, 1)), 2),
    }
    agree(together(table), *torch.randn(2, 8, 8).unbind(), within=OPERATOR_BOUND)
