"""Matrix products: sizes around every tile edge, operand layouts, batches and epilogues."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, launches, needs_fusee, not_on_cuda, together

# Rows, K, columns: few rows, partial tiles on each side, and K longer than a cache block.
SIZES = [
    (1, 1, 1),
    (1, 2100, 67),
    (2, 17, 5),
    (5, 384, 130),
    (7, 1, 33),
    (16, 64, 48),
    (3, 100, 528),
    (32, 2500, 80),
    (85, 260, 22),
    (17, 515, 1),
    (49, 2100, 49),
    (64, 128, 96),
    (197, 70, 197),
    (300, 1031, 131),
]

LAYOUTS = {
    "transposed": lambda rows, columns: torch.randn(columns, rows).t(),
    "padded": lambda rows, columns: torch.randn(rows + 1, columns + 5)[1:, 3:-2],
    "stepped": lambda rows, columns: torch.randn(2 * rows, 3 * columns)[::2, ::3],
    "expanded": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}


def both_orders(x, weight, bias, matrix):
    """K runs along the right operand's rows in memory, then down its columns."""
    return {"linear": F.linear(x, weight, bias), "mm": x @ matrix}


def operands(rows, k, columns):
    return torch.randn(rows, k), torch.randn(columns, k), torch.randn(columns), torch.randn(k, columns)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes(size, instruction_set):
    agree(both_orders, *operands(*size), within=OPERATOR_BOUND)


def test_dynamic_rows(instruction_set):
    weights = operands(0, 70, 45)[1:]
    for weight in weights:
        torch._dynamo.mark_static(weight)

    def fn(x):
        return both_orders(x, *weights)

    calls = [(torch.randn(rows, 70),) for rows in (49, *range(20), 63, 64, 65, 197, 300)]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)


def test_every_size_dynamic(instruction_set):
    agree_at_sizes(both_orders, [operands(*size) for size in SIZES if min(size) > 1], within=OPERATOR_BOUND)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [2, 49])
def test_operand_layouts(layout, rows, instruction_set):
    make = LAYOUTS[layout]
    agree(lambda a, b, c: (a @ b, c @ b), make(rows, 70), make(70, 37), torch.randn(rows, 70), within=OPERATOR_BOUND)


def test_batches(instruction_set):
    table = {
        "bmm": lambda a, b: torch.bmm(a[0], b[0]),
        "two_batch_dimensions": lambda a, b: a @ b,
        "broadcast": lambda a, b: a[:, :1] @ b[0],
        "shared_right": lambda a, b: a @ b[0, 0],
        "shared_left": lambda a, b: a[0, 0] @ b,
        "with_itself": lambda a, b: a @ a.mT,
        "one_row": lambda a, b: a[:, :, :1] @ b,
    }
    agree(together(table), torch.randn(2, 17, 3, 20).transpose(1, 2), torch.randn(2, 3, 20, 7), within=OPERATOR_BOUND)


def test_dynamic_batches(instruction_set):
    sizes = [(3, 5, 7, 17), (2, 197, 64, 49), (17, 2, 300, 2)]
    calls = [(torch.randn(b, m, k), torch.randn(b, k, n), torch.randn(n, k)) for b, m, k, n in sizes]
    agree_at_sizes(lambda a, b, w: (a @ b, F.linear(a, w)), calls, within=OPERATOR_BOUND)


def test_vectors(instruction_set):
    def fn(matrix, v):
        return torch.mv(matrix, v), v[:49] @ matrix, torch.dot(v, v), torch.dot(v[::2], v[1::2])

    agree(fn, torch.randn(49, 2100), torch.rand(2100), within=OPERATOR_BOUND)


def test_scaled_sums():
    table = {
        "matrix": lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2),
        "column": lambda c, a, b: torch.addmm(c[:, :1], a, b),
        "scalar": lambda c, a, b: torch.addmm(c[0, 0], a, b),
        "beta_zero_ignores_nan": lambda c, a, b: torch.addmm(c * math.nan, a, b, beta=0),
        "baddbmm": lambda c, a, b: torch.baddbmm(c, torch.stack([a, -a]), b.expand(2, -1, -1), beta=2, alpha=0.25),
    }
    agree(together(table), torch.randn(17, 7), torch.randn(17, 20), torch.randn(20, 7), within=OPERATOR_BOUND)


@pytest.mark.parametrize("size", [(0, 5, 7), (5, 0, 7), (5, 7, 0)], ids=str)
def test_empty_operands(size):
    agree(both_orders, *operands(*size))


@pytest.mark.parametrize("rows", [3, 49])
def test_nan_stays_in_its_row_and_column(rows, instruction_set):
    x, weight, bias, matrix = operands(rows, 37, 21)
    x[1, 0] = weight[20, 0] = math.nan
    matrix[36, 3] = math.inf
    agree(both_orders, x, weight, bias, matrix, within=OPERATOR_BOUND)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float64, 1e-13), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)], ids=str
)
@pytest.mark.parametrize("rows", [2, 49])
def test_other_dtypes(dtype, bound, rows):
    agree(both_orders, *(t.to(dtype) for t in operands(rows, 515, 21)), within=bound)


@not_on_cuda("eager has no kernel")
def test_integers():
    agree(torch.mm, torch.randint(-(2**20), 2**20, (7, 33)), torch.randint(-(2**20), 2**20, (33, 19)))


def feed_forward(x, up, gate, down):
    hidden = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    return F.layer_norm(x + hidden, x.shape[-1:])


def feed_forward_weights():
    return torch.randn(100, 40) / 6, torch.randn(100, 40) / 6, torch.randn(40, 100) / 10


@pytest.mark.parametrize("rows", [1, 7, 49, 197])
def test_chained_layers(rows, instruction_set):
    agree(feed_forward, torch.randn(1, rows, 40), *feed_forward_weights(), within=OPERATOR_BOUND)


def test_chained_layers_at_dynamic_sizes(instruction_set):
    calls = [(torch.randn(b, n, 40), *feed_forward_weights()) for b, n in [(3, 7), (2, 2), (5, 49), (2, 197)]]
    agree_at_sizes(feed_forward, calls, within=OPERATOR_BOUND)


def test_a_product_read_in_several_ways():
    def fn(x, weight, bias, matrix):
        y = F.linear(x, weight, bias)
        return y.relu(), y.t() * 2, y[1:, ::2] + 1, y.amax(0), y @ matrix.t(), y.view(7, 7, 3, 7).transpose(1, 2) + 1

    agree(fn, *operands(49, 70, 21), within=OPERATOR_BOUND)


@needs_fusee
@pytest.mark.parametrize("rows", [1, 49])
@pytest.mark.parametrize("activation", [F.relu, F.gelu], ids=["relu", "gelu"])
def test_bias_activation_and_residual_cost_no_kernel(rows, activation):
    def fused(x, weight, bias, residual):
        return activation(F.linear(x, weight, bias)) + residual

    x, weight, bias, _ = operands(rows, 1031, 70)
    bare = launches(lambda x, weight: F.linear(x, weight), x, weight, within=OPERATOR_BOUND)
    assert launches(fused, x, weight, bias, torch.randn(rows, 70), within=OPERATOR_BOUND) == bare > 0
