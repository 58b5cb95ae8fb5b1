"""Which weights `quantize` rounds, which it leaves alone, and how it says so."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from agreement import OPERATOR_BOUND, Net, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import WAYS, by_way, command, inspected, saved, shipped
from test_frozen_weights import SETS, error
from test_models import LANGUAGE, scrambled
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
WIDTH = 64
CHOICE = "exact (feeds a choice)"


def layer(outputs=WIDTH):
    return nn.Linear(WIDTH, outputs, bias=False)


def rows():
    return torch.randn(20, WIDTH)


def rounded(run, model, x):
    """For each named result in floats, whether it is further from eager's than the order of a sum explains."""
    got, want = run(x), model(x)
    errors = {name: error(got[name], want[name]) for name in want if want[name].is_floating_point()}
    assert max(errors.values()) < 0.5
    return {name: size > OPERATOR_BOUND for name, size in errors.items()}


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    return functools.partial(by_way, request.param, tmp_path, quantize="int4")


def one_of_each():
    def forward(self, x):
        scores = self.router(x)
        return {
            "buffer": x @ self.filters,
            "attribute": x @ self.plain,
            "table": x[:, :3] @ self.frequencies,
            "scores": scores,
            "chosen": scores.topk(2).indices,
            "named": self.block[0](x),
            "ordinary": self.block[1](x),
        }

    return Net(
        forward,
        filters=nn.Buffer(torch.rand(WIDTH, 40)),
        plain=torch.rand(WIDTH, 40),
        frequencies=nn.Parameter(torch.randn(3, 512)),
        router=layer(16),
        block=nn.ModuleList([layer(), layer()]),
    )


def test_every_way_rounds_only_ordinary_weights(way):
    model, x = one_of_each(), rows()
    run = way(model, x, keep_exact=["block.0.*"])
    assert [name for name, is_rounded in rounded(run, model, x).items() if is_rounded] == ["ordinary"]
    assert torch.equal(run(x)["chosen"], model(x)["chosen"])


@pytest.mark.parametrize("form", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize("place", [SETS[0], SETS[-1], "opencl"])
def test_exact_weights_keep_exact_activations(form, place, monkeypatch):
    def forward(self, x):
        return {
            "f32": x.tanh() @ self.wide,
            "bf16": x.sin() @ self.narrow.float(),
            "ordinary": self.ordinary(x),
        }

    if place != "opencl":
        monkeypatch.setenv("FUSEE_CPU", place)
    weight = torch.randn(WIDTH, 40)
    model = Net(forward, wide=nn.Buffer(weight), narrow=nn.Buffer(weight.bfloat16()), ordinary=layer())
    run = traced(model, quantize=form, device="opencl" if place == "opencl" else "cpu")
    assert rounded(run, model, rows()) == {"f32": False, "bf16": False, "ordinary": True}


@pytest.mark.parametrize(
    "depth, columns, is_rounded", [(31, 512, False), (32, 31, False), (32, 32, True), (1024, 1, True)]
)
def test_small_matrices(depth, columns, is_rounded):
    model = Net(lambda self, x: {"y": self.layer(x)}, layer=nn.Linear(depth, columns))
    assert rounded(traced(model, quantize="int8"), model, torch.randn(20, depth)) == {"y": is_rounded}


def test_a_convolution_with_a_buffer_for_its_filters():
    def forward(self, x):
        return {"fixed": F.conv1d(x, self.basis), "learned": self.convolution(x)}

    model = Net(forward, basis=nn.Buffer(torch.randn(40, 32, 3)), convolution=nn.Conv1d(32, 40, 3))
    assert rounded(traced(model, quantize="int8"), model, torch.randn(2, 32, 20)) == {"fixed": False, "learned": True}


# Each takes a layer's scores, and another value of their shape.
CHOICES = {
    "argmax": lambda s, other: s.argmax(-1),
    "argmin of a distance": lambda s, other: (other.square().sum(-1, keepdim=True) - 2 * s).argmin(-1),
    "top-k of a softmax": lambda s, other: s.softmax(-1).topk(2).indices,
    "top-k with noise": lambda s, other: (s.sigmoid() + other).topk(3).indices,
    "sort": lambda s, other: s.sort(0).indices,
    "top-k of similarities": lambda s, other: (F.normalize(s) @ other.T).topk(2).indices,
    "threshold": lambda s, other: s.sigmoid() > 0.6,
    "equal to the largest": lambda s, other: (s == s.amax(-1, keepdim=True)).float() * other,
    "top-1 gate": lambda s, other: (s == s.amax(-1, keepdim=True)) * s,
    "step": lambda s, other: (s > 0).float(),
    "switch": lambda s, other: torch.where(s > 0, other, -other),
    "gate of a row": lambda s, other: torch.where(s[:, :1] > 0, s[:, :1] * other, 0),
    "sign": lambda s, other: s.sign(),
    "position": lambda s, other: (s * 4).round().long(),
}
NEAR_MISSES = {
    "softmax": lambda s, other: s.softmax(-1),
    "largest value": lambda s, other: s.max(-1).values,
    "pooling": lambda s, other: F.max_pool2d(s[None], 2),
    "leaky relu": lambda s, other: F.leaky_relu(s) * other,
    "activations": lambda s, other: F.elu(s) + F.softplus(s) + F.hardswish(s) + F.mish(s) + F.hardshrink(s, 0.01),
    "spelled-out relu": lambda s, other: s * (s > 0),
    "signed root": lambda s, other: s.sign() * s.abs().sqrt(),
    "overflow check": lambda s, other: torch.where(s.isinf().any() | s.isnan().any(), other, s.nan_to_num()),
    "quantised activation": lambda s, other: (s * 40).round().to(torch.int8),
    "a choice beside it": lambda s, other: s.gather(1, other.topk(2).indices),
}


@pytest.mark.parametrize("name", CHOICES | NEAR_MISSES)
def test_what_counts_as_a_choice(name):
    def forward(self, x):
        scores = self.layer(x)
        return {"scores": scores, "result": (CHOICES | NEAR_MISSES)[name](scores, x)}

    model = Net(forward, layer=layer())
    assert rounded(traced(model, quantize="int8"), model, rows())["scores"] == (name in NEAR_MISSES)


def test_layers_further_back_are_rounded():
    def forward(self, x):
        features = self.first(x)
        stream = features + self.second(features.relu())
        stream = stream + self.down(self.up(stream).relu())
        return self.router(features).argmax(-1), F.layer_norm(stream, [WIDTH]).argmax(-1)

    model = Net(forward, **{name: layer() for name in ("first", "second", "up", "down", "router")})
    found = outcomes(model, rows())
    assert len(found) == 5 and {name for name in found if found[name] != "int8"} == {"down.weight", "router.weight"}


def outcomes(model, *args, **options):
    report = fusee.explain(model, *args, fusee_options={"quantize": "int8", "fallback": False, **options})
    return {weight.name: weight.outcome for weight in report.weights}


def test_wide_layers_before_choices_stay_exact_too():
    def forward(self, x):
        nearest = (self.codes.weight.square().sum(1) - 2 * self.codes(x)).argmin(-1)
        latents = self.encoder(x).topk(WIDTH).values
        return self.head(x), nearest, self.decoder(latents)

    model = Net(forward, head=layer(512), codes=layer(512), encoder=layer(512), decoder=layer())
    expected = {"head.weight": "int6", "codes.weight": CHOICE, "encoder.weight": CHOICE, "decoder.weight": "int6"}
    assert outcomes(model, rows(), quantize="int4") == expected


def test_a_mixture_of_experts_keeps_only_its_routers():
    sizes = dict(hidden_size=WIDTH, intermediate_size=48, num_hidden_layers=2, num_local_experts=16)
    config = hf.MixtralConfig(**sizes, **LANGUAGE, num_attention_heads=2, num_key_value_heads=2, use_cache=False)
    found = outcomes(hf.MixtralForCausalLM(config).eval(), torch.randint(99, (1, 5)))
    assert [name for name, outcome in found.items() if outcome == CHOICE] == [
        f"model.layers.{number}.mlp.gate.weight" for number in range(2)
    ]
    assert [outcome for name, outcome in found.items() if ".experts." in name] == ["int8"] * 2 * 2
    assert list(found.values()).count("int8") == 2 * (4 + 2) + 1


def tied():
    model = Net(lambda self, x: {"head": self.head(x), "other": self.other(x)}, table=layer(), head=layer())
    model.head.weight, model.other = model.table.weight, layer()
    return model


@pytest.mark.parametrize("pattern", ["table.weight", "*.head.weight"])
def test_a_tied_weight_answers_to_each_name(way, pattern):
    model, x = tied(), rows()
    assert rounded(way(model, x, keep_exact=[pattern]), model, x) == {"head": False, "other": True}


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    model, x, options = tied(), rows(), {"quantize": "int8", "keep_exact": ["other.*", "head"]}
    problem, in_place = "'head' of keep_exact matches no parameter", tied()
    in_place.compile(backend="fusee", options=options)
    for attempt in (
        lambda: compiled(model, options=options)(x),
        lambda: in_place(x),
        lambda: traced(model, **options),
        lambda: traced(lambda x: model(x), **options)(x),
        lambda: shipped(tmp_path, model, (x,), **options),
    ):
        with pytest.raises((ValueError, torch._dynamo.exc.BackendCompilerFailed), match=problem):
            attempt()
    assert problem in command("build", saved(tmp_path / "model.pt2", model, (x,)), "--keep-exact=head", status=5)
    assert not (tmp_path / "model.fusee").exists()
    with pytest.raises(TypeError, match="list of patterns"):
        traced(model, keep_exact=[model.head])


def test_a_pattern_reaches_a_layer_whose_graph_others_share():
    def broken(self, x):
        torch._dynamo.graph_break()
        return self.kept(x), self.other(x)

    def forward(self, x):
        return {f"{number}.{part}": y for number, block in enumerate(self.blocks) for part, y in enumerate(block(x))}

    model = Net(forward, blocks=nn.ModuleList(Net(broken, kept=layer(), other=layer()) for _ in range(2)))
    run = compiled(model, fullgraph=False, options={"quantize": "int8", "keep_exact": ["blocks.1.kept.weight"]})
    found = rounded(run, model, rows())
    assert not found["1.0"] and found["0.1"] and found["1.1"]


def test_a_pattern_reaches_a_piece_that_others_share():
    def forward(self, x):
        return {str(number): each(x).cumsum(1) for number, each in enumerate(self.layers)} | {"last": self.last(x)}

    model = Net(forward, layers=nn.ModuleList([layer(), layer()]), last=layer(40))
    run = traced(model, quantize="int8", keep_exact=["layers.1.weight"], splitting_ops=["aten::cumsum"])
    found = rounded(run, model, rows())
    assert not found["1"] and found["last"]


def test_a_pattern_reaches_stages_and_bodies():
    def forward(self, x):
        inner = torch.cond(x.square().sum() > 0, lambda x: (self.a(x), self.b(x)), lambda x: (x + 1, x + 2), (x,))
        return {"a": inner[0], "b": inner[1], "c": self.c(x), "d": self.d(x)}

    model = Net(forward, **{name: layer() for name in "abcd"})
    run = compiled(model, options={"quantize": "int8", "keep_exact": ["[ad].weight"]})
    assert rounded(run, model, rows()) == {"a": False, "b": True, "c": True, "d": False}


def test_a_function_names_the_weights_of_the_module_that_it_calls():
    model = tied()
    run = compiled(lambda x: model(x), options={"quantize": "int8", "keep_exact": ["other.weight"]})
    assert rounded(run, model, rows()) == {"head": True, "other": False}


def test_generation_goes_by_the_models_own_names():
    sizes = dict(hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, num_attention_heads=2)
    model = scrambled(
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **LANGUAGE | {"vocab_size": 128}, tie_word_embeddings=True))
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight

    def packed_bytes(patterns):
        with counting() as grown:
            fusee.generate(copy.deepcopy(model), torch.tensor([[5]]), 1, quantize="bf16", keep_exact=patterns)
        return grown["packed_bytes"]

    more = packed_bytes(["model.layers.0.mlp.down_proj.weight", "lm_head.weight"]) - packed_bytes([])
    assert more == 2 * (WIDTH * WIDTH + model.lm_head.weight.numel())


@whole_build
def test_the_cache_tells_patterns_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    model, x = tied(), rows()
    for patterns in ([], ["other.weight"]):
        run = compiled(model, options={"quantize": "int8", "keep_exact": patterns})
        assert rounded(run, model, x)["other"] == (not patterns)


EXPECTED = {
    "filters": "exact (not a parameter)",
    "plain": "exact (not a parameter)",
    "frequencies": "exact (small)",
    "router.weight": CHOICE,
    "block.0.weight": "exact (keep_exact)",
    "block.1.weight": "int8",
}


def test_explain_lists_the_weights():
    report = fusee.explain(one_of_each(), rows(), fusee_options={"quantize": "int8", "keep_exact": "block.0.weight"})
    assert {weight.name: weight.outcome for weight in report.weights} == EXPECTED
    assert "Quantised 1 of 6 weights:" in str(report) and "  block.1.weight: int8" in str(report)
    assert "router.weight" in report.html()
    assert not fusee.explain(one_of_each(), rows(), fusee_options={"freeze": True}).weights


@whole_build
def test_inspect_lists_the_weights(tmp_path):
    shipped(tmp_path, one_of_each(), (rows(),), quantize="int8", keep_exact=["block.0.weight"])
    report, text = inspected(tmp_path / "model.fusee"), command("inspect", tmp_path / "model.fusee")
    assert report["quantized"] == [{"name": "block.1.weight", "format": "int8"}]
    assert {"name": "plain", "reason": "not a parameter"} in report["exact"]
    assert all(f"  {name}: {outcome}\n" in text for name, outcome in EXPECTED.items())
