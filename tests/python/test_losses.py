"""Losses and distances where OpInfo's samples do not go: symbolic sizes, ignored and bad labels, large values."""

import math

import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, compiled, not_as_file, refuses, together


def test_losses_at_any_size():
    table = {
        "cross entropy": lambda x, y, labels: F.cross_entropy(x, labels, ignore_index=1),
        "smoothed": lambda x, y, labels: F.cross_entropy(x, labels, y[0], label_smoothing=0.1, reduction="none"),
        "pixels": lambda x, y, labels: F.nll_loss(x.t()[None], labels[None], reduction="sum"),
        "margin": lambda x, y, labels: F.multi_margin_loss(x, labels, p=2, weight=y[0]),
        "binary": lambda x, y, labels: F.binary_cross_entropy(x.sigmoid(), y),
        "logits": lambda x, y, labels: F.binary_cross_entropy_with_logits(x * 100, y, pos_weight=y[0]),
        "regression": lambda x, y, labels: (F.mse_loss(x, y), F.huber_loss(x, y), F.smooth_l1_loss(x, y, beta=0.5)),
    }
    shapes = [(5, 7), (40, 3), (2, 300)]
    calls = [(torch.randn(shape), torch.rand(shape), torch.arange(shape[0]) % shape[1]) for shape in shapes]
    agree_at_sizes(together(table), calls, within=OPERATOR_BOUND)


def test_margins_leave_out_nan():
    table = {
        "mean": lambda x, labels: F.multi_margin_loss(x, labels),
        "each": lambda x, labels: F.multi_margin_loss(x, labels, 2, 0.5, x[0], reduction="none"),
        "one row": lambda x, labels: F.multi_margin_loss(x[0], labels[0], reduction="none"),
    }
    x = torch.randn(4, 5)
    x[1, 0], x[2, 2] = math.nan, math.nan
    agree(together(table), x, torch.tensor([0, 4, 2, 2]))


def margins(x, labels):
    return [F.multilabel_margin_loss(x, labels, reduction=kind) for kind in ("none", "mean")]


def test_margins_of_several_labels():
    x, labels = torch.randn(3, 4), torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 2, 0]])
    x[0, 1], x[2, 2] = math.nan, math.nan
    agree_at_sizes(margins, [(x, labels), (x[:2].repeat(1, 2), labels[:2].repeat(1, 2))])
    refuses(F.multilabel_margin_loss, (x, labels), (x, labels - 1))


@not_as_file  # torch.export gives the loss a dimension that it lacks in eager.
def test_margins_of_one_row():
    agree(margins, torch.tensor([0.5, math.nan, -1.0, 2.0]), torch.tensor([3, 0, -1, 1]))


def test_ignored_labels_add_nothing():
    x = torch.tensor([[-math.inf, 1.0], [math.nan, 2.0], [3.0, 4.0]])
    losses = lambda x, labels: [F.nll_loss(x, labels, reduction=kind) for kind in ("none", "mean", "sum")]
    agree(lambda x, a, b: (losses(x, a), losses(x, b)), x, torch.tensor([-100, -100, 1]), torch.full((3,), -100))


def test_bad_labels_raise():
    x = torch.rand(3, 4)
    message = refuses(F.cross_entropy, (x, torch.tensor([0, 3, 1])), (x, torch.tensor([0, 4, 1])))
    assert "nll_loss" in message or "cross_entropy_loss" in message
    assert "binary_cross_entropy" in refuses(F.binary_cross_entropy, (x, x / 2), (x + 1, x))


def test_distances_and_diagonals_at_any_size():
    table = {
        "cdist": lambda a, b: (torch.cdist(a, b), torch.cdist(a[None], b, p=1)),
        "pdist": lambda a, b: F.pdist(a),
        "renorm": lambda a, b: a.renorm(2, 0, 1.5),
        "diagonals": lambda a, b: (a.diag_embed(-1, 2, 0), torch.block_diag(a, b, b[0]), a.trace(), a.rot90(3)),
    }
    calls = [(torch.randn(rows, width), torch.randn(6, width)) for rows, width in [(4, 5), (2, 3), (70, 9)]]
    agree_at_sizes(together(table), calls, within=OPERATOR_BOUND)


def test_dropping_everything_draws_no_random_numbers():
    def fn(x):
        return F.dropout(x, 1.0), torch.dropout(x, 1.0, True), F.dropout(x, 1.0, training=False) + torch.rand_like(x)

    x = torch.tensor([1.0, -2.0, math.inf, math.nan])
    run = compiled(fn)
    torch.manual_seed(1)
    want = fn(x)
    torch.manual_seed(1)
    torch.testing.assert_close(run(x), want, equal_nan=True)
