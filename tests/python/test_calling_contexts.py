"""What surrounds a compiled graph: graph breaks, autocast, inference mode, the generator, and state that changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    BACKEND,
    EXACT,
    OPERATOR_BOUND,
    agree,
    compiled,
    counting,
    device_options,
    needs_fusee,
    together,
)


def in_pieces(fn):
    torch._dynamo.reset()
    options = {"options": {"fallback": False, **device_options()}} if BACKEND == "fusee" else {}
    return torch.no_grad()(torch.compile(fn, backend=BACKEND, **options))


def test_views_stay_linked_across_graph_breaks():
    def fn(x):
        y = x * 2
        row, turned, spread = y[1], y.t(), x[0].expand(2, 5)
        torch._dynamo.graph_break()
        row.add_(1)
        x[0].neg_()
        total = turned.sum(0) + spread.sum()
        torch._dynamo.graph_break()
        turned[2] = total
        return y, row, turned.reshape(-1), spread

    agree(fn, torch.randn(3, 5), run=in_pieces(fn), within=OPERATOR_BOUND)


def test_python_decides_between_graphs():
    def fn(x):
        while x.abs().max() > 1:
            x = x / 2
        if x.sum() > 0:
            return x[x > 0] * x.max().item()
        return x[: int((x < 0).sum())].relu_()

    run = in_pieces(fn)
    for values in ([8.0, -1.0, 3.0], [-5.0, 0.5, -0.25], [0.0, 0.0, 0.0], [0.5, 0.0, -0.25]):
        agree(fn, torch.tensor(values), run=run, **EXACT)


def test_a_break_inside_autocast_and_grad_mode():
    def fn(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16), torch.enable_grad():
            y = x @ weight
            torch._dynamo.graph_break()
            z = y @ weight
        return z, x @ weight

    x, weight = torch.randint(-2, 3, (2, 4, 4)).float()
    agree(fn, x, weight, run=in_pieces(fn), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_picks_eagers_dtypes(dtype):
    table = {
        "linear": lambda x, w: F.linear(x, w, w[0]),
        "residual": lambda x, w: x + x @ w,
        "convolution": lambda x, w: F.conv1d(x[None], w[:, :, None]),
        "attention": lambda x, w: F.scaled_dot_product_attention(x[None, None], w[None, None], w[None, None]),
        "norm": lambda x, w: F.layer_norm(x @ w, (8,), w[0], w[1]),
        "group_norm": lambda x, w: F.group_norm((x @ w)[None], 2, w[0], w[1]),
        "batch_norm": lambda x, w: F.batch_norm(x @ w, w[0], w[1].exp(), w[2], w[3]),
        "softmax": lambda x, w: (x @ w).softmax(-1),
        "joined": lambda x, w: (torch.cat([x @ w, x]), torch.stack([x @ w, x])),
        "loss": lambda x, w: F.mse_loss(x @ w, x),
        "einsum": lambda x, w: torch.einsum("ij,kj->ki", x, w),
        "in_place": lambda x, w: x.clone().addmm_(x, w),
        "double": lambda x, w: x.double() @ w.double(),
    }
    x, weight = torch.randint(-4, 5, (2, 8, 8)) / 4
    with torch.autocast(x.device.type, dtype):
        agree(together(table), x, weight, within=torch.finfo(dtype).eps)


def test_autocast_switched_between_calls_while_a_weight_changes():
    layer, x = torch.nn.Linear(8, 4, bias=False), torch.eye(8)
    run = compiled(layer)
    for enabled in (True, False, True):
        with torch.autocast(x.device.type, torch.bfloat16, enabled):
            agree(layer, x, run=run, **EXACT)
        layer.weight.data.mul_(3)


def test_inference_mode_decides_what_results_are():
    def fn(x):
        x.add_(1)
        return x * 2, x[1:], (x + 1).t()

    run = compiled(fn)
    for is_on in (True, False):
        x, twin = torch.ones(3, 2), torch.ones(3, 2)
        with torch.inference_mode(is_on):
            got, want = run(x), fn(twin)
        torch.testing.assert_close(got, want, **EXACT)
        assert [result.is_inference() for result in got] == [result.is_inference() for result in want]
        assert x._version == twin._version


def test_inference_mode_entered_inside_the_graph():
    layer = torch.nn.Linear(4, 4)

    def fn(x):
        with torch.inference_mode():
            inside = layer(x).relu_()
        return inside, inside * 2

    agree(fn, torch.randn(3, 4), within=OPERATOR_BOUND)


def test_an_inference_tensor_as_an_input():
    with torch.inference_mode():
        x = torch.randn(3, 4)
    got = compiled(lambda x: (x.t(), x + 1))(x)
    torch.testing.assert_close(got, (x.t(), x + 1), **EXACT)


def draws(x):
    torch.rand(3)  # Unused, but it moves the generator.
    same = torch.rand(4), torch.rand(4)
    turned = torch.empty_like(x).t().uniform_(-1, 1)
    return (
        same,
        turned,
        F.dropout(x, 0.5),
        F.dropout(x.t(), 0.25),
        F.dropout2d(x[None, :, :, None], 0.5),
        torch.bernoulli(x.sigmoid()),
        torch.multinomial(x.softmax(1), 2),
        x[torch.randperm(len(x))],
        torch.normal(x, 2.0),
        torch.randn_like(x.t()),
        torch.randint_like(x, 9),
        x.clone()[:, ::2].exponential_(),
        F.rrelu(x, training=True),
        F.gumbel_softmax(x),
        F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], dropout_p=0.5),
        torch.rand(0),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_operators_draw_in_program_order(dynamic):
    run, x = compiled(draws, dynamic=dynamic), torch.randn(6, 20)
    results = []
    for candidate in (run, draws):
        torch.manual_seed(5)
        results.append([candidate(x), candidate(x), torch.rand(2)])
    torch.testing.assert_close(*results)


def block():
    return torch.nn.Sequential(torch.nn.Conv1d(3, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.LeakyReLU(0.1)).eval()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.usefixtures("constant_floats_on_cuda")
def test_a_model_that_changes_between_calls(dynamic):
    model, x = block(), torch.randn(2, 3, 9)
    changes = [
        lambda: model[1].running_var.mul_(4),
        lambda: setattr(model[1], "running_mean", torch.randn(4)),
        lambda: setattr(model[0].weight, "data", torch.randn(4, 3, 3)),
        lambda: setattr(model[0].weight, "data", torch.randn(3, 3, 4).permute(2, 0, 1)),
        lambda: setattr(model[1], "weight", model[0].bias),
        lambda: setattr(model[1], "eps", 0.5),
        lambda: setattr(model[2], "negative_slope", -2.0),
        lambda: setattr(model[0], "bias", None),
    ]
    run = compiled(model, dynamic=dynamic)
    for change in [lambda: None, *changes]:
        change()
        agree(model, x, run=run, within=OPERATOR_BOUND)


@pytest.mark.parametrize("skips_weights", [False, True])
def test_weights_that_change_their_dtype_or_strides_in_place(skips_weights):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.Linear(8, 8)))
    tokens, weight = torch.tensor([1, 4, 0]), model[0][1].weight
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=skips_weights):
        run = compiled(model)
        for change in (model.float, model.double, lambda: setattr(weight, "data", weight.data.t()), model.float):
            change()
            for _ in range(3):  # Dynamo starts to skip them only after a few calls.
                agree(model, tokens, run=run, within=OPERATOR_BOUND)


@needs_fusee
def test_two_models_of_one_class_share_code_but_not_weights():
    first, second, x = block(), block(), torch.randn(2, 3, 9)
    run = compiled(lambda model, x: model(x))
    run(first, x)
    with counting() as grown, torch.no_grad():
        for model in (second, first, copy.deepcopy(second)):
            torch.testing.assert_close(run(model, x), model(x))
    assert grown["graphs"] == 0


def test_scalars_that_are_equal_but_not_the_same():
    def fn(x, factor):
        return x * factor, 1 / (x.float() * factor), torch.full((2,), factor)

    run = compiled(fn)
    for factor in (1, 1.0, True, 2.5, 0.0, -0.0, float("inf"), float("nan"), 2**40):
        agree(fn, torch.tensor([3, -2], dtype=torch.int64), factor, run=run, **EXACT)
