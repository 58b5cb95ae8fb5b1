"""Empty and 0-d tensors, sizes of 0 and 1, narrow integers, NaN and ties, and statistics far from zero."""

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, compiled, not_in_2_11, together

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
NAN, INF = float("nan"), float("inf")

# Each takes a matrix of 4 columns and any number of rows.
ON_ROWS = {
    "pointwise": lambda x: (x.exp() + x[:, :1], x.t() * 2, x.clone().relu_()),
    "down": lambda x: (x.sum(0), x.mean(0), x.prod(0), x.norm(dim=0), (x > 0).all(0), (x > 0).any()),
    "along": lambda x: (x.amax(1), x.argmin(1), x.var(1), x.cumsum(1), x.topk(2).values),
    "scans": lambda x: (x.cumsum(0), x.sort(0).values, x.softmax(0), x.log_softmax(0)),
    "norms": lambda x: (F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), F.normalize(x)),
    "products": lambda x: (x @ x.t(), x.t() @ x, F.linear(x.t(), x.t(), x.new_ones(4)), x @ x.new_ones(4)),
    "convolution": lambda x: F.max_pool1d(F.conv1d(x[:, None], x.new_ones(2, 1, 3), padding=1), 2),
    "attention": lambda x: F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None]),
    "copies": lambda x: (torch.cat([x, x]), F.pad(x, (1, 0, 2, 1)), x.repeat(2, 1), x.flip(0), x.tril()),
    "indices": lambda x: (x[:, [3, 0]], F.embedding((x > 0).long(), torch.eye(2)), x.gather(1, x.argsort(1))),
    "scatter": lambda x: x.new_ones(2, 4).index_add(0, (x[:, 0] > 0).long(), x),
}
# Dynamo must know whether these have rows.
ON_KNOWN_ROWS = {**ON_ROWS, "others": lambda x: (x.logsumexp(0), x.roll(1, 0))}


def test_no_rows():
    agree(together(ON_KNOWN_ROWS), torch.empty(0, 4))


def test_a_size_marked_as_unbacked_may_be_0_or_1():
    fn = together({name: ON_ROWS[name] for name in ("pointwise", "down", "products")})
    run = compiled(fn)
    for rows in (3, 0, 1):
        x = torch.randn(rows, 4)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        torch.testing.assert_close(run(x), fn(x), equal_nan=True)


@not_in_2_11("Dynamo asserts that there is a row")
def test_a_count_from_data_may_be_0_or_1():
    def fn(x):
        return together(ON_ROWS)(x[x[:, 0] > 0])

    run = compiled(fn)
    for rows in (5, 0, 1):
        x = torch.randn(5, 4)
        x[:, 0] = torch.arange(rows, rows - 5, -1) / 4
        agree(fn, x, run=run, within=OPERATOR_BOUND)


def test_a_size_computed_from_symbols_may_be_0_or_1():
    def fn(x):
        return together(ON_KNOWN_ROWS)(x[2:])

    agree_at_sizes(fn, [(torch.randn(rows, 4),) for rows in (7, 3, 2)], within=OPERATOR_BOUND)


def test_a_computed_size_of_1_broadcasts_and_squeezes():
    def fn(x, y):
        return x[1:] + y[1:], x[: len(x) // 2].squeeze(), x[1:].t().contiguous()

    agree_at_sizes(fn, [(torch.randn(m, 3), torch.randn(n, 3)) for m, n in [(5, 5), (2, 6), (6, 2)]], **EXACT)


def test_tensors_of_rank_0():
    table = {
        "promotion": lambda s, v: (s * v, s + v.long(), s.long() + v.to(torch.int8), s * s.float(), s > v),
        "reductions": lambda s, v: (s.sum(0), s.argmax(), s.mean(-1, keepdim=True), s.max(0), s.cumsum(0), s.sort()),
        "norms": lambda s, v: (s.softmax(0), s.log_softmax(-1), s.norm(), s.var(correction=0)),
        "views": lambda s, v: (s[None], s[...], s.expand(2, 3), s.flatten(), s.t(), s.squeeze(0), v[1]),
        "writes": lambda s, v: (s.clone().mul_(v[0]), v.clone().fill_(s), v.masked_fill(v > 0, s), s.flip(0)),
        "joined": lambda s, v: (torch.stack([s, s]), s.repeat(2), torch.where(s > 0, v, s), v @ v, v.clamp(max=s)),
    }
    agree(together(table), torch.tensor(1.5, dtype=torch.float64), torch.tensor([2.0, -1.0, 0.5]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_at_their_limits(dtype):
    table = {
        "wraps": lambda x: ((x + 1 > x), (x * 2) // 2, (-x).abs(), (x * x).double(), (x - 1).long(), x**3),
        "signs": lambda x: (x // 3, x % 3, x.fmod(3), x.sign(), x >> 1, (x << 1) >> 1, ~x, x / 2),
        "sums": lambda x: (x.sum(), x.sum(dtype=dtype), x.cumsum(0), x.prod(), x.cumsum(0, dtype=dtype), x.diff()),
        "casts": lambda x: (x.to(torch.int8).long(), x.to(torch.uint8), x.bool(), x.float(), x.to(torch.int16) + x),
        "order": lambda x: (x.sort(descending=True).values, x.argmin(), x.max(), x.clamp(1, 100), x.topk(2).values),
        "beyond": lambda x: (x + 300, x == 300, x < -1, x * -1, x.add(x, alpha=2), torch.maximum(x, x.flip(0))),
    }
    limits = torch.iinfo(dtype)
    agree(
        together(table), torch.tensor([limits.max, limits.min, 7, limits.max - 2, limits.min + 5], dtype=dtype), **EXACT
    )


def test_nan_infinity_and_ties():
    table = {
        "extremes": lambda x: (x.max(1), x.min(1), x.aminmax(dim=0), x.argmax(), x.cummax(1), x.cummin(1)),
        "order": lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True), x.topk(2).values),
        "pairs": lambda x: (x.maximum(x.flip(1)), x.fmin(x.flip(1)), x.clamp(-1, 1), x.clamp(min=x.flip(0))),
        "no_identity": lambda x: (x * 0, x - x, x / x, x == x, ~(x < 1), 1 / (x + 0), 1 / (0 - x), x.exp().log()),
        "activations": lambda x: (x.relu(), F.hardtanh(x), F.leaky_relu(x), x.sigmoid(), x.tanh(), F.softplus(x)),
        "rows": lambda x: (x.softmax(1), x.logsumexp(1), x.nansum(1), x.norm(INF, dim=1), x.any(1), x.cumsum(1)),
        "pooling": lambda x: F.max_pool2d(x[None], 2, 1, return_indices=True),
        "product": lambda x: x @ x.new_zeros(4, 2),
    }
    rows = [[1, NAN, 3, NAN], [2, 2, -1, -1], [-INF] * 4, [INF, 0, INF, -INF], [0.0, -0.0, 0.0, -0.0]]
    agree(together(table), torch.tensor(rows))


@pytest.mark.parametrize("length", [48, 70_000])
def test_statistics_far_from_zero(length):
    def spelled_out(x):
        centered = x - x.mean(-1, keepdim=True)
        return centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    table = {
        "var": lambda x: x.var(1),
        "std_of_all": torch.std,
        "var_down": lambda x: torch.var_mean(x.t().contiguous(), 0)[0],
        "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
        "group_norm": lambda x: F.group_norm(x[None], 2),
        "instance_norm": lambda x: F.instance_norm(x[None]),
        "batch_norm": lambda x: F.batch_norm(x[None], None, None, training=True),
        "spelled_out": spelled_out,
        "log_softmax": lambda x: x.log_softmax(1),
        "distances": lambda x: torch.cdist(x, x),
    }
    fn, x = together(table), torch.randn(4, length) + 10_000
    got, eager, exact = compiled(fn)(x), fn(x), fn(x.double())
    for name, want in exact.items():
        # A mean of this size is itself known only to 1e-3.
        allowed = max(2 * (eager[name] - want).abs().max(), 1e-3)
        assert (got[name] - want).abs().max() <= allowed, name
