"""Recurrent layers, and the normalisations that keep state."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    assert_matches,
    compiled,
    cpu_only,
    not_as_file,
    not_on_cuda,
)
from torch import nn

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, num_layers=2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(5, 7, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 7, num_layers=2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 7, batch_first=True),
    "relu": lambda: nn.RNN(5, 7, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_exported_layers(name):
    layer, x = LAYERS[name]().eval(), torch.randn(3, 4, 5)
    agree(layer, x, run=compiled(torch.export.export(layer, (x,)).module()), within=OPERATOR_BOUND)


def test_a_symbolic_length():
    weights = [weight.detach() for weight in nn.LSTM(5, 7).parameters()]

    def fn(x, state):
        return torch.lstm(x, (state, state * 2), weights, True, 1, 0.0, False, False, False)

    calls = [(torch.randn(length, batch, 5), torch.randn(1, batch, 7)) for length, batch in [(3, 2), (4, 6), (3, 9)]]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)


@cpu_only
@pytest.mark.only_by("torch.compile", "file")  # Its fake results differ from eager's, so fusee.compile declines.
def test_the_layer_that_onednn_runs():
    weights = [weight.detach() for weight in nn.LSTM(5, 7).parameters()]

    def fn(x, h, c):
        return torch.mkldnn_rnn_layer(x, *weights, h, c, True, [], 2, 7, 1, True, False, False, False)[:3]

    agree(fn, torch.randn(4, 3, 5), torch.randn(3, 7), torch.randn(3, 7), within=OPERATOR_BOUND)


@cpu_only
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("onednn", [False, True])
# A file computes in the dtype of the layer's result, and PyTorch's fake result may have another than eager's.
@pytest.mark.only_by("torch.compile")
def test_autocast_reaches_inside_a_layer(mode, onednn, monkeypatch):
    if onednn and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("eager fails where oneDNN has no LSTM in bf16")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    layer, x = nn.LSTM(5, 7).eval(), torch.randn(3, 4, 5)
    run = compiled(torch.export.export(layer, (x,)).module())
    with mode(), torch.autocast("cpu"):
        result = agree(lambda x: layer(x)[0], x, run=lambda x: run(x)[0], within=2**-5)
    assert (result - layer(x)[0]).abs().max() > OPERATOR_BOUND, "nothing was rounded to bf16"


def test_cells():
    cells = nn.LSTMCell(5, 7), nn.GRUCell(5, 7), nn.RNNCell(5, 7)
    fn = lambda x, h: (cells[0](x, (h, -h)), cells[1](x, h), cells[2](x, h))
    agree(fn, torch.randn(3, 5), torch.randn(3, 7), within=OPERATOR_BOUND)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
@not_as_file
def test_running_statistics_follow_eagers(kind):
    eager = kind(3, affine=True, track_running_stats=True)
    ours = copy.deepcopy(eager)
    run = compiled(ours)
    for trains in (True, True, False):
        eager.train(trains), ours.train(trains)
        agree(eager, torch.randn(2, 3, 4, 5) + 10, run=run, within=OPERATOR_BOUND)
    for name, buffer in eager.named_buffers():
        assert_matches(ours.get_buffer(name), buffer, name)


@pytest.mark.parametrize("trains", [False, True])
@not_on_cuda("eager refuses the mixture")
def test_half_precision_operands_with_full_precision_parameters(trains):
    def fn(x, mean, variance, weight):
        with_statistics = F.batch_norm(x, mean, variance, weight, weight, trains)
        others = F.instance_norm(x, weight=weight), F.group_norm(x, 2, weight), F.layer_norm(x, [4], weight)
        return with_statistics, others

    agree(fn, torch.randn(3, 4, 4).bfloat16(), torch.randn(4), torch.rand(4) + 1, torch.randn(4))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=dim)
    nn.init.normal_(layer.parametrizations.weight.original0)
    agree(layer, torch.randn(2, 4, 9), within=OPERATOR_BOUND)
