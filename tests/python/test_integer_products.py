"""A CPU's products of bytes: where activations are quantised, how well, and that no batch changes a bit."""

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, Net, compiled, counting, cpu_only, needs_fusee, traced
from test_frozen_weights import ERRORS, SETS, error, linear
from torch import nn

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
FIXED = {"input": []}
SOME_SETS = [name for name in SETS if name in (SETS[0], "avx2", "amx-emulated")]


@pytest.fixture(params=SOME_SETS)
def each_set(request, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", request.param)


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_a_row_gets_the_same_bits_in_any_batch(form, each_set):
    model = nn.Sequential(nn.LayerNorm(200), nn.Linear(200, 520), nn.GELU(), nn.Linear(520, 70))
    x = torch.randn(150, 200) * torch.rand(150, 1) * 100
    x[100, 7], x[101] = torch.nan, 1e30
    with counting() as grown:
        whole = traced(model, FIXED, quantize=form)(x)
    assert grown["rewrites.quantize_in_epilogue"] == 2
    assert error(whole[:100], model(x)[:100]) < 2 * ERRORS[form] and whole[100].isnan().all()
    # Compiled for few rows, each product quantises its own.
    run = traced(model, quantize=form)
    for rows in (2, 1, 7, 8, 16, 17, 99):
        assert torch.equal(run(x[:rows]), whole[:rows])


def test_exact_layers_beside_quantised_ones_keep_their_bits_too(each_set):
    layers = nn.Conv1d(3, 32, 11), nn.Flatten(), nn.Linear(160, 24), nn.Linear(24, 256), nn.Linear(256, 64)
    run, x = traced(nn.Sequential(*layers), quantize="int8"), torch.randn(41, 3, 15)
    assert torch.equal(run(x), torch.cat([run(row) for row in x.split(1)]))


@pytest.mark.parametrize("depth", [32, 96, 130, 288, 352, 1000])
def test_an_outlier_hardly_blurs_its_neighbours(depth, each_set):
    weight, x = torch.randn(64, depth), torch.randn(50, depth)
    weight[:, 5], x[:, 5] = 0, 20
    layer = linear(weight, bias=False)
    # The weights' own rounding meets the outlier whatever is done, so it is taken away.
    run, alone = traced(layer, quantize="int8"), x * F.one_hot(torch.tensor(5), depth)
    # Unrotated, the neighbours' steps of 20 / 127 would be an error of 4.5% among them, and twice that on AVX2.
    assert error(run(x) - run(alone), layer(x)) < 0.036


def test_the_mean_of_positive_values_is_no_outlier():
    layer, x = linear(torch.randn(64, 256)), 5 + torch.rand(50, 256)
    assert error(traced(layer, quantize="int8")(x), layer(x)) < ERRORS["int8"]


CONVOLUTIONS = [
    (lambda: nn.Conv2d(24, 40, 3, padding=1), (2, 19, 13)),
    (lambda: nn.Conv2d(64, 33, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 3)), (3, 11, 6)),
    (lambda: nn.Conv2d(200, 70, 3, padding=2), (1, 2, 7)),
    (lambda: nn.Conv2d(40, 64, 1, stride=2, padding=1), (1, 8, 9)),
    (lambda: nn.Conv1d(48, 32, 3, stride=2), (1, 301)),
    (lambda: nn.Conv1d(32, 20, 5, padding=2, padding_mode="circular"), (2, 50)),
    (lambda: nn.Conv3d(32, 8, 2, padding=1), (1, 3, 4, 5)),
]


@pytest.mark.parametrize("make, sizes", CONVOLUTIONS)
def test_convolutions_with_and_without_a_sign(make, sizes, each_set):
    layer = make()
    x = torch.randn(sizes[0], layer.in_channels, *sizes[1:])
    model = Net(lambda self, x, y: (self.layer(x.relu()), self.layer(y)), layer=layer)
    unsigned, signed = compiled(model, options={"quantize": "int8"})(x, x.relu())
    want = layer(x.relu())
    assert OPERATOR_BOUND < error(unsigned, want) < error(signed, want) < ERRORS["int8"]


@pytest.mark.parametrize(
    "function",
    [lambda x: x.relu() - 1, F.leaky_relu, lambda x: x.relu() * -x.abs(), lambda x: F.pad(x.relu(), [1, 1], value=-2)],
)
def test_what_may_be_negative_keeps_its_sign(function):
    model, x = Net(lambda self, x: self.layer(function(x)), layer=nn.Conv1d(32, 32, 3)), torch.randn(2, 32, 9)
    assert error(compiled(model, options={"quantize": "int8"})(x), model(x)) < ERRORS["int8"]


def test_the_first_layer_of_an_image_model_is_bf16():
    layer, x = nn.Conv2d(3, 24, 7, stride=2, padding=3), torch.randn(2, 3, 41, 37)
    assert OPERATOR_BOUND < error(traced(layer, quantize="int8")(x), layer(x)) < ERRORS["bf16"]


@pytest.mark.parametrize("side, is_returned, reads_bytes", [(48, False, 1), (48, True, 0), (8, False, 1)])
def test_a_residual_after_a_relu_reads_bytes(side, is_returned, reads_bytes, each_set):
    def forward(self, x):
        stream = self.first(x).relu()
        result = stream + self.second(stream)
        return (result, stream) if is_returned else (result,)

    model = Net(forward, first=nn.Conv2d(32, 72, 1), second=nn.Conv2d(72, 72, 3, padding=1))
    run, x = traced(model, quantize="int8"), torch.randn(3, 32, side, side)
    with counting() as grown:
        got = run(x)[0]
    assert grown["rewrites.keep_bytes"] == reads_bytes and error(got, model(x)[0]) < 1.5 * ERRORS["int8"]
    assert torch.equal(run(x[1:2])[0], got[1:2])


def test_a_stream_with_a_sign_keeps_its_floats():
    model = Net(lambda self, x: (stream := 2 * x) + self.layer(stream) / 100, layer=nn.Conv2d(32, 32, 3, padding=1))
    x = torch.randn(1, 32, 70, 70)
    x[:, 0] = 300
    assert error(traced(model, quantize="int8")(x)[:, 1:], model(x)[:, 1:]) < ERRORS["int8"]


def test_an_expansion_in_bytes_is_fused_into_its_depthwise_layer(each_set):
    model = nn.Sequential(nn.Conv2d(40, 200, 1), nn.SiLU(), nn.Conv2d(200, 200, 3, 2, 1, groups=200))
    x = torch.randn(2, 40, 29, 31)
    with counting() as grown:
        got = traced(model, quantize="int8")(x)
    assert grown["rewrites.fuse_expansions"] == 1 and error(got, model(x)) < ERRORS["int8"]


@pytest.mark.parametrize(
    "function", [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, torch.sigmoid, F.hardswish]
)
def test_activations_after_a_quantised_layer_are_approximated(function):
    def forward(self, x):
        return (sums := self.layer(x)), function(sums), function(x)

    x = torch.randn(200, 32) * torch.logspace(-3, 3, 200)[:, None]
    x[0, 0] = torch.nan
    with counting() as grown:
        sums, rough, exact = traced(Net(forward, layer=nn.Linear(32, 64)), quantize="int8")(x)
    assert grown["rewrites.approximate_activations"] == 1
    torch.testing.assert_close(rough, function(sums), rtol=2e-4, atol=1e-3, equal_nan=True)
    torch.testing.assert_close(exact, function(x), equal_nan=True)


@pytest.mark.skipif("amx-emulated" not in SETS, reason="needs products in bf16")
@pytest.mark.parametrize("place", [SETS[0], "amx-emulated"])
@pytest.mark.parametrize("keys", [33, 200])
def test_attention_over_a_cache_in_half_precision(keys, place, monkeypatch):
    def forward(self, x, key, value):
        query = self.layer(x).view(1, 20, 3, 32).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key.float(), value.float())

    monkeypatch.setenv("FUSEE_CPU", place)
    model = Net(forward, layer=nn.Linear(64, 96))
    args = torch.randn(20, 64), torch.randn(1, 3, keys, 32).half(), torch.randn(1, 3, keys, 32).half()
    with counting() as grown:
        got = compiled(model, options={"quantize": "int8"})(*args)
    assert error(got, model(*args)) < ERRORS["int8"]
    assert grown["rewrites.narrow_activations"] == (place in ("amx", "avx512bf16", "amx-emulated"))
