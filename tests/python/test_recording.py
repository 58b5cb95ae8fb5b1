"""The way from Dynamo's graph to ours: Python numbers, contexts, whole-graph fallbacks and PyTorch's quirks."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    compiled,
    counting,
    device_options,
    needs_fusee,
    together,
)
from torch._higher_order_ops import associative_scan


@needs_fusee
def test_a_float_in_pointwise_work_needs_no_second_compile():
    def fn(x, scale):
        return x * scale + 1 / scale, x / math.sqrt(scale), x.half() * scale, x.masked_fill(x > scale, scale)

    run = compiled(fn, dynamic=True)
    with counting() as grown:
        for scale in (0.5, 0.25, 2.0, 0.1):
            agree(fn, torch.randn(4, 8), scale, run=run)
    assert grown["graphs"] == 1


@pytest.mark.usefixtures("constant_floats_on_cuda")
def test_a_float_that_a_kernel_fixes_is_checked_at_each_call():
    def fn(x, number):
        return F.layer_norm(x, (8,), eps=number), F.softplus(x, beta=number)

    run = compiled(fn, dynamic=True)
    for number in (0.5, 0.25, 2.0, 0.5):
        agree(fn, torch.randn(4, 8), number, run=run)


def test_a_number_that_python_draws_at_each_call():
    def fn(x):
        return x * random.uniform(0, 1) + random.randint(1, 99)

    def from_seed(run, seed):
        return lambda x: (random.seed(seed), run(x))[1]

    run = compiled(fn)
    run(torch.randn(9))
    for seed in (1, 2):
        agree(from_seed(fn, seed), torch.randn(9), run=from_seed(run, seed))


def test_an_integer_argument_that_changes_sign():
    def fn(x, n):
        return x + n, x[:n] * 2, x[n] + 0, x.roll(n, 0), x.tril(n), n // 2, n % 3

    run = compiled(fn, dynamic=True)
    for n in (3, 5, -2, -3, 0, 1):
        assert agree(fn, torch.randn(7, 8), n, run=run, **EXACT)[-2:] == (n // 2, n % 3)


def test_sizes_on_both_sides_of_a_decision():
    def fn(x):
        return x[:10] * 2, x[-6:] + 1, [part + 1 for part in x.split(4)], x[: int(x.shape[0] * 0.5)] + 1

    agree_at_sizes(fn, [(torch.randn(n),) for n in (9, 12, 4, 30)], **EXACT)


def test_autocast_and_the_default_dtype():
    def fn(x, weight):
        with torch.autocast(x.device.type):
            narrow = F.linear(x, weight).relu(), F.scaled_dot_product_attention(x[None], weight[None], weight[None])
        return narrow, x @ weight.t(), torch.arange(5) / 2

    agree(fn, torch.randn(4, 8), torch.randn(5, 8), within=2e-2)
    torch.set_default_dtype(torch.float64)
    try:
        agree(lambda i: (i / 3, i * 0.1, torch.ones(3)), torch.arange(5), **EXACT)
    finally:
        torch.set_default_dtype(torch.float32)


def reinterpreted_under_autocast(x):
    with torch.autocast(x.device.type):
        return x.view(torch.complex32).view(x.dtype) + 1, x @ x.t()


@needs_fusee
@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (reinterpreted_under_autocast, "complex"),
        (lambda x: x.chalf().cfloat(), "complex"),
        (lambda x: associative_scan(torch.add, x, 0, combine_mode="pointwise"), "body of its own"),
    ],
    ids=["view", "complex", "associative_scan"],
)
def test_a_graph_that_cannot_be_recorded_runs_in_pytorch(fn, cause):
    with pytest.warns(UserWarning, match=cause):
        agree(fn, torch.randn(4, 8), run=compiled(fn, options={"fallback": True}), **EXACT)
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


@needs_fusee
def test_a_tensor_used_as_a_number():
    def fn(x, i):
        return x[i] + 1

    run = compiled(fn, fullgraph=False)
    for row in (2, 0, -1):
        agree(fn, torch.randn(4, 3), torch.tensor(row), run=run, **EXACT)


@pytest.mark.filterwarnings("ignore:fusee:UserWarning")
@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
        (lambda x: x[1:].add_(x[:-1]), "single memory location"),
    ],
    ids=["overflow", "overlap"],
)
def test_what_eager_refuses_is_refused(fn, cause):
    with pytest.raises(RuntimeError, match=cause):
        compiled(fn, options={"fallback": True})(torch.randn(9))


@pytest.mark.parametrize("view", [lambda x: x.expand(3, 9), lambda x: x.unfold(0, 4, 2)], ids=["expand", "unfold"])
def test_writing_to_an_input_that_overlaps_itself(view):
    def fn(x):
        x[1].add_(1)
        return x * 2

    agree(fn, view(torch.randn(9)), **EXACT)


def test_assigning_under_a_mask():
    def fn(x):
        x[x > 1] = 0
        x[x[:, 0] < 0] = x[0].clone()
        x[:, x[0] < 0] = 2.0

    agree(fn, torch.randn(5, 6), **EXACT)


@pytest.mark.parametrize("shape", [(1, 2, 40), (1, 2, 40, 40), (1, 2, 40, 99), (1, 5, 40, 99)], ids=str)
def test_scale_factors_just_above_a_whole_number(shape):
    linear = "linear" if len(shape) == 3 else "bilinear"
    table = {
        f"{mode} {scale}": lambda x, mode=mode, scale=scale: F.interpolate(x, scale_factor=scale, mode=mode)
        for mode in ("nearest", linear)
        for scale in (1.02, 2.02)
    }
    agree(together(table), torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1), within=1e-4)


def test_strides_where_fake_kernels_differ_from_eager():
    def fn(x, row):
        padded = [F.pad(x, (1, 1, 2, 0), mode) for mode in ("reflect", "replicate")]
        filled = x[..., ::2].index_fill(1, torch.tensor([0]), 1)
        rolled = x.roll(1, 1), x.roll((1, 2), (2, 3)), x.roll(1), x[0].roll(1, 0)
        return x // row, torch.div(x, row, rounding_mode="floor"), x.copysign(row), padded, rolled, filled

    agree(fn, torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2), torch.randn(5), **EXACT)


def test_results_that_eager_makes_contiguous():
    def fn(x, row):
        return 2**x, F.logsigmoid(x), F.batch_norm(x, row, row.exp()), F.batch_norm(x, None, None, training=True)

    agree(fn, torch.randn(2, 5, 3).transpose(1, 2), torch.randn(3), within=OPERATOR_BOUND)


@pytest.mark.filterwarnings("ignore:fusee:UserWarning")
def test_rebinding_data_leaves_the_old_storage_alone():
    def fn(x):
        y = x * 2
        old = y[0]
        y.data = x + 1
        return y + 1, old + 1

    torch._dynamo.reset()
    agree(fn, torch.randn(3, 4), run=torch.compile(fn, backend="fusee", options=device_options()), **EXACT)


ENCODER_MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": torch.arange(7) >= torch.tensor([[7], [4], [0]])},
    "causal": {"src_mask": torch.full((7, 7), -math.inf).triu(1)},
    "both": {"src_mask": torch.ones(7, 7).bool().triu(1), "src_key_padding_mask": torch.eye(3, 7).bool().roll(2, 1)},
}


@pytest.mark.parametrize("masks", ENCODER_MASKS)
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_pytorchs_own_encoder_layer(masks, activation, norm_first):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 40, activation=activation, batch_first=True, norm_first=norm_first)
    layer.eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    agree(lambda x, masks: layer(x, **masks), torch.randn(3, 7, 16), ENCODER_MASKS[masks], within=OPERATOR_BOUND)
