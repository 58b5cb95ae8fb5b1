"""The option `calibration`, by every way in, and the calibration that `fusee.generate` makes for itself."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import Net, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import WAYS, by_way, command, inspected, saved
from test_frozen_weights import error
from test_generate import generate, prompts, tiny
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
WIDTH = 128


def rows(count=40):
    """A few channels are far larger than the others, as in a trained transformer."""
    return torch.randn(count, WIDTH) * torch.where(torch.arange(WIDTH) % 64 == 5, 40, 1)


def layer(outputs=WIDTH):
    return nn.Linear(WIDTH, outputs, bias=False)


def projections():
    return Net(lambda self, x: torch.cat([self.first(x), self.second(x)], 1), first=layer(), second=layer())


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    return functools.partial(by_way, request.param, tmp_path)


@pytest.mark.parametrize("form", ["int4", "int8"])
def test_it_cuts_the_error_on_other_inputs(way, form):
    model, x = projections(), rows()
    plain = error(way(model, x, quantize=form)(x), model(x))
    assert error(way(model, x, quantize=form, calibration=[(rows(),), (rows(),)])(x), model(x)) < plain / 2


def test_projections_still_merge_and_all_sizes_share_the_weights():
    model = projections()
    run = traced(model, quantize="int4", calibration=[(rows(),), (rows(7),)], dynamic_dims={0: {}})
    x = rows()
    whole = run(x)
    with counting() as grown:
        part = run(x[:3])
    assert grown["rewrites.rescale_channels"] == 2
    assert grown["rewrites.merge_projections"] == 1
    assert grown["packed_bytes"] == 0
    assert torch.equal(part, whole[:3])


def test_like_layers_share_their_code():
    def kernels(depth):
        model = nn.Sequential(*(nn.Sequential(layer(), nn.LayerNorm(WIDTH)) for _ in range(depth)))
        run = traced(model, quantize="int8", calibration=[(rows(),)])
        run(rows())
        with counting() as grown:
            run(rows()[None])
            model.load_state_dict(model.state_dict())
            run(rows())
        return grown["kernels_compiled"]

    assert kernels(6) == kernels(3)


def test_inputs_beyond_the_examples_are_served():
    model = projections()
    run = traced(model, quantize="int8", calibration=[(rows(),)])
    for x in (1e4 * rows(), 1e3 * torch.randn(40, WIDTH)):
        assert error(run(x), model(x)) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_embedding_reads_the_rescaled_weights(dtype):
    table, gains = nn.Embedding(1000, WIDTH), rows(1).abs() + 0.1
    model = Net(lambda self, ids: (self.table(ids), F.linear(self.table(ids) * self.gains, self.table.weight)))
    model.table, model.gains = table.to(dtype), gains.to(dtype)
    ids = torch.randint(1000, (2, 30))
    want = model(ids)
    run = traced(model, quantize="int8", calibration=[(torch.randint(1000, (2, 30)),)])
    assert max(map(error, run(ids), want)) < 0.03
    assert fusee.release_weights(model) == 1000 * WIDTH * dtype.itemsize


def test_convolutions_are_rescaled_beneath_their_padding():
    gains = torch.where(torch.arange(64) % 32 == 5, 40, 1)[:, None, None]
    model = nn.Conv2d(64, 32, 3, padding=1)
    model.weight /= gains
    x, example = torch.randn(2, 2, 64, 9, 9) * gains
    plain = error(traced(model, quantize="int8")(x), model(x))
    assert error(traced(model, quantize="int8", calibration=[(example,)])(x), model(x)) < plain / 3


def with_one_fragile_layer():
    """Its weights have a large part that its activations cancel."""

    def forward(self, x):
        for number, each in enumerate(self.layers):
            x = each(x - x.mean(1, keepdim=True) if number == 3 else x)
        return x

    model = Net(forward, layers=nn.ModuleList(layer() for _ in range(6)))
    model.layers[3].weight += 3 * torch.randn(WIDTH, 1).sign()
    return model


def test_the_worst_layer_stays_exact_and_the_error_is_reported():
    model, x = with_one_fragile_layer(), rows()
    report = fusee.explain(model, x, fusee_options={"quantize": "int8", "calibration": [(x,)]})
    assert [weight.outcome for weight in report.weights] == [*["int8"] * 3, "exact (harms most)", *["int8"] * 2]
    assert len(report.graphs) == 1
    got = error(traced(model, quantize="int8", calibration=[(x,)])(x), model(x))
    assert report.calibrated_error == pytest.approx(got, rel=0.05)
    assert got < error(traced(model, quantize="int8")(x), model(x)) / 4
    assert f"an error of {report.calibrated_error:.2%}" in str(report)


def test_layers_that_harm_alike_are_all_quantised():
    model, x = nn.Sequential(*(layer() for _ in range(4))), torch.randn(40, WIDTH)
    report = fusee.explain(model, x, fusee_options={"quantize": "int8", "calibration": [(x,)]})
    assert {weight.outcome for weight in report.weights} == {"int8"}


@whole_build
def test_a_file_reports_its_error(tmp_path):
    model, x = with_one_fragile_layer(), rows()
    np.save(tmp_path / "call.npy", x)
    flags = ["--quantize=int8", "--target=native", "--json", "--calibration", tmp_path / "call.npy"]
    built = json.loads(command("build", saved(tmp_path / "model.pt2", model, (x,)), *flags))
    found = inspected(tmp_path / "model.fusee")
    assert found["exact"] == [{"name": "layers.3.weight", "reason": "harms most"}]
    got = error(fusee.load(tmp_path / "model.fusee")(x), model(x))
    assert found["calibrated_error"] == built["calibrated_error"] == pytest.approx(got, rel=0.05)
    assert "Calibration leaves an error of" in command("inspect", tmp_path / "model.fusee")


def test_the_examples_change_nothing():
    def forward(self, x):
        self.calls += 1
        return self.inner(x.mul_(2))

    model, example = Net(forward, inner=layer()), rows()
    model.register_buffer("calls", torch.zeros(()))
    before = example.clone()
    traced(model, quantize="int8", calibration=[(example,)])(rows())
    assert model.calls == 1
    assert torch.equal(example, before)


def test_a_model_of_several_graphs():
    def forward(self, x):
        x = self.first(x)[:, :1] * 0.001 + x
        return self.second(x) if x.sum() != 0 else x

    model, x = Net(forward, first=layer(), second=layer()), rows()
    errors = []
    for calls in (None, [(rows(),)]):
        run = fusee.compile(model, quantize="int4", calibration=calls)
        with pytest.warns(UserWarning, match="under torch.compile"):
            run(x)
        errors.append(error(run(x), model(x)))
    assert 0 < errors[1] < errors[0] / 2


def test_layers_before_a_choice_are_calibrated():
    model, x = Net(lambda self, x: self.scores(self.inner(x)).argmax(1), inner=layer(), scores=layer()), rows()
    with counting() as grown:
        report = fusee.explain(model, x, fusee_options={"quantize": "int8", "calibration": [(x,)]})
    assert grown["rewrites.rescale_channels"] == 1
    assert report.calibrated_error is None


def test_torch_compile_tells_calibrations_apart():
    model, x = projections(), rows()
    torch._dynamo.reset()
    first, other = (
        torch.compile(model, backend="fusee", options={"quantize": "int4", "calibration": [(y,)]})(x)
        for y in (x, x.flip(1))
    )
    assert error(first, model(x)) < error(other, model(x)) / 2


def test_pieces_that_share_their_code_share_their_calibration():
    def forward(self, x):
        return sum(each(torch.roll(x, 1, 0)).flip(0) for each in self.layers)

    model, x = Net(forward, layers=nn.ModuleList(layer() for _ in range(3))), rows()
    plain, calibrated = (
        error(
            traced(model, quantize="int4", calibration=calls, splitting_ops=["aten::roll", "aten::flip"])(x), model(x)
        )
        for calls in (None, [(rows(),)])
    )
    assert 0 < calibrated < plain / 2


def test_measured_harm_decides_where_spare_bits_go():
    def wider(**options):
        report = fusee.explain(with_one_fragile_layer(), x, fusee_options={"quantize": "int4", **options})
        return [weight.name for weight in report.weights if weight.format != "int4"]

    x = rows()
    assert wider() == ["layers.4.weight", "layers.5.weight"]
    assert "layers.3.weight" in wider(calibration=[(x,)])


def test_spare_bits_go_to_the_ends_and_before_attention():
    model = tiny("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=8, use_cache=False)
    weights = fusee.explain(model, prompts(1, 5), fusee_options={"quantize": "int4"}).weights
    bits = {weight.name: int(weight.format[3]) for weight in weights if weight.format}
    assert bits["model.layers.7.mlp.down_proj.weight"] > 4
    assert [bits[f"model.layers.6.self_attn.{name}_proj.weight"] > 4 for name in "qkvo"] == [True, True, True, False]
    sizes = {name: model.get_parameter(name).numel() for name in bits}
    # The scales take an eighth of a bit.
    assert sum(bits[name] * sizes[name] for name in bits) <= 4.375 * sum(sizes.values())


def test_the_cache_tells_calibrations_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    model, x = projections(), rows()
    first, other = (traced(model, quantize="int4", calibration=[(y,)])(x) for y in (x, x.flip(1)))
    assert error(first, model(x)) < error(other, model(x)) / 2
    with counting() as grown:
        assert torch.equal(traced(model, quantize="int4", calibration=[(x,)])(x), first)
    assert grown["kernels_compiled"] == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rows().index_fill(1, torch.tensor([7]), torch.nan), r"(\[1\]|call1.npz) holds NaN"),
        (lambda: rows().index_fill(1, torch.tensor([7]), torch.inf), "activations that are NaN or infinite"),
        (lambda: rows()[:, :50], r"cannot take .*(\[1\]|call1.npz).*50"),
        (lambda: rows(0), "is empty|has size 0"),
    ],
    ids=["NaN", "infinity", "shape", "no rows"],
)
def test_bad_examples_are_refused(way, call, cause):
    x = rows()
    with pytest.raises((ValueError, RuntimeError, AssertionError), match=cause):
        way(projections(), x, quantize="int8", calibration=[(x,), (call(),)])(x)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"quantize": "int8", "calibration": []}, ValueError, "is empty"),
        ({"quantize": "int8", "calibration": torch.ones(2, 3)}, TypeError, "must be a list of calls"),
        ({"quantize": "int8", "calibration": ["text"]}, TypeError, r"calibration\[0\] must be a tuple"),
        ({"quantize": "bf16", "calibration": [()]}, ValueError, "needs quantize='int8'"),
        ({"calibration": [()]}, ValueError, "needs quantize='int8'"),
        ({"quantize": "int8", "calibration": [()], "device": "opencl"}, ValueError, "is for CPUs"),
    ],
)
def test_bad_options_are_refused(options, kind, cause):
    with pytest.raises(kind, match=cause):
        fusee.compile(layer(), **options)


def test_torch_compile_of_a_function_is_refused():
    with pytest.raises(RuntimeError, match="needs `torch.compile.module.`"):
        compiled(lambda x: x + 1, options={"quantize": "int8", "calibration": [(rows(),)]})(rows())


def language_model():
    return tiny("llama", hidden_size=64, num_hidden_layers=1, tie_word_embeddings=True)


def test_generate_calibrates_itself_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    model, prompt = language_model(), prompts(1, 1)
    changed = copy.deepcopy(model)
    changed.model.layers[0].mlp.up_proj.weight[3, 5] += 1
    state, counts, replies = torch.get_rng_state(), [], []
    for each in (model, model, copy.deepcopy(model), changed):
        with counting() as grown:
            replies.append(generate(each, prompt, 6, quantize="int4").tolist())
        counts.append((grown["sampled_calibrations"], grown["rewrites.rescale_channels"] > 0))
    assert counts == [(1, True), (0, False), (0, False), (1, True)]
    assert replies[0] == replies[1] == replies[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_generate_takes_examples_and_packs_each_weight_once():
    model, calls = language_model(), [{"input_ids": prompts(2, 12)}]
    with counting() as grown:
        generate(model, prompts(1, 5), 1, quantize="int4", calibration=calls)
    assert grown["sampled_calibrations"] == 0
    with counting() as grown:
        generate(model, prompts(1, 5), 3, quantize="int4", calibration=calls)
    # Seven layers, the head, and the embedding that is tied to it.
    assert grown["rewrites.rescale_channels"] == 9
    assert grown["packed_bytes"] == 0
