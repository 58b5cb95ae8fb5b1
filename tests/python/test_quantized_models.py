"""Models that PyTorch's own tools have quantised: `_int_mm`, PT2E and torchao. Each gives eager's answer."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    Net,
    agree,
    compiled,
    counting,
    cpu_only,
    needs_fusee,
    together,
    traced,
    whole_build,
)
from shipping import WAYS, assert_same, by_way, command, exported, saved, shipped
from test_frozen_weights import ERRORS, SETS, error
from torch import nn, randn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
ops = torch.ops.quantized_decomposed
BYTES = -128, 127, torch.int8


@pytest.fixture(params=WAYS[:3])
def way(request, tmp_path):
    return functools.partial(by_way, request.param, tmp_path)


def agrees(run, model, *args):
    """Returns the counters' growth."""
    with counting() as grown:
        assert_same(run(*args), model(*args))
    assert not grown["witness_calls"] and not grown["fallback_calls"]
    return grown


def codes(*sizes, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, sizes, dtype=dtype)


def round_trip(kind, x, *parameters, rest=()):
    quantize, dequantize = getattr(ops, f"quantize_per_{kind}"), getattr(ops, f"dequantize_per_{kind}")
    levels = quantize(x, *parameters)
    return levels, dequantize(levels, *parameters, *rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_of_pt2e(dtype):
    def chosen(choose, x, *limits):
        parameters = choose(x, *limits[:2], 1e-6, limits[2])
        levels = ops.quantize_per_tensor.tensor(x, *parameters, *limits)
        return *parameters, levels, ops.dequantize_per_tensor.tensor(levels, *parameters, *limits, out_dtype=x.dtype)

    def per_token(choose, x):
        parameters = choose(x, torch.int8)
        return *parameters, round_trip("token", x, *parameters, *BYTES, rest=[x.dtype])

    table = {
        "tensor": lambda x, s, z: round_trip("tensor", x, 0.011, 100, 0, 255, torch.uint8),
        "channel": lambda x, s, z: round_trip("channel", x, s[:, 0].double(), z[:, 0].long(), 0, *BYTES),
        "symmetric": lambda x, s, z: ops.dequantize_per_channel(z, s[0], None, 1, *BYTES),
        "group": lambda x, s, z: round_trip("channel_group", x, s, z, -8, 7, torch.int8, 16, rest=[x.dtype]),
        "chosen": lambda x, s, z: chosen(ops.choose_qparams.tensor, x, *BYTES),
        "chosen symmetric": lambda x, s, z: chosen(ops.choose_qparams_symmetric.tensor, x, 0, 255, torch.uint8),
        "token": lambda x, s, z: per_token(ops.choose_qparams_per_token, x),
        "token asymmetric": lambda x, s, z: per_token(ops.choose_qparams_per_token_asymmetric, x),
    }
    x = randn(9, 48, dtype=dtype)
    x[1], x[2] = 0, x[2].abs()
    agree(together(table), x, torch.rand(9, 3) / 20 + 0.01, codes(9, 3) // 32, **EXACT)


@whole_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_of_torchao_in_a_file(dtype, tmp_path):
    def forward(self, x):
        results = []
        for mapping, block in zip(ao.MappingType, [(1, 48), (3, 16), (9, 48)], strict=True):
            parameters = ao.choose_qparams_affine(x, mapping, block, torch.int8, keepdim=block[0] == 1)
            levels = ao.quantize_affine(x, block, *parameters, torch.int8)
            results += [*parameters, levels, ao.dequantize_affine(levels, block, *parameters, torch.int8)]
        return results

    model, x = Net(forward), randn(9, 48, dtype=dtype)
    assert_same(shipped(tmp_path, model, (x,))(x), model(x), within=0)


@pytest.mark.parametrize("name", SETS)
def test_products_of_bytes_are_exact_over_their_whole_range(name, monkeypatch):
    def forward(self, a):
        weights = self.plain, self.turned.t(), self.odd.t()
        return [torch._int_mm(x[:, : len(w)], w) for x in (a, a.view(torch.uint8)) for w in weights]

    monkeypatch.setenv("FUSEE_CPU", name)
    weights = {"plain": codes(1088, 33), "turned": codes(70, 1088).t(), "odd": codes(5, 45).t()}
    a = codes(37, 1088)
    for extreme, code in enumerate((-128, 127, -1)):
        a[extreme] = code
        for weight in weights.values():
            weight[:, extreme] = code
    model = Net(forward, plain=weights["plain"], turned=weights["turned"].t(), odd=weights["odd"].t())
    # PyTorch's own kernel saturates without VNNI.
    want = [x[:, : len(w)].int() @ w.int() for x in (a, a.view(torch.uint8)) for w in weights.values()]
    for freezes in (False, True):
        run = traced(model, {"args": [0]}, freeze=freezes)
        with counting() as grown:
            for rows in (37, 3, 1):
                assert_same(run(a[:rows]), [each[:rows] for each in want])
        assert grown["rewrites.multiply_bytes"] >= 6 and bool(grown["packed_bytes"]) == freezes


@pytest.mark.parametrize("freezes", [False, True])
def test_zero_points_and_scales_of_every_kind(freezes):
    def forward(self, x, image):
        a = ops.dequantize_per_tensor(x, 0.02, 201, 0, 255, torch.uint8)
        tokens = ops.dequantize_per_token(x, x[:, :1] / 999 + 0.01, x[:, 1:2].long(), 0, 255, torch.uint8, a.dtype)
        pixels = ops.dequantize_per_tensor(image, 0.03, -7, *BYTES)
        channels = ops.dequantize_per_channel(self.matrix, self.scales, self.zeros, 0, *BYTES)
        whole = ops.dequantize_per_tensor(self.matrix, 0.01, 5, *BYTES)
        filters = ops.dequantize_per_channel(self.filters, self.scales.double(), self.zeros, 0, *BYTES)
        return [
            *(rows @ columns.t() for rows in (a, tokens) for columns in (channels, whole)),
            F.conv2d(pixels, filters, self.scales, stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            F.conv1d(pixels[:, :, 0], filters[:, :, 0, :1], stride=2),
        ]

    parts = dict(matrix=codes(40, 72), filters=codes(40, 12, 3, 2), scales=torch.rand(40), zeros=codes(40).long() // 4)
    model, args = Net(forward, **parts), (codes(19, 72, dtype=torch.uint8), codes(2, 12, 9, 7))
    assert agrees(traced(model, freeze=freezes), model, *args)["rewrites.multiply_bytes"] == 6


def test_other_dequantised_products_stay_in_floats():
    def forward(self, x, image):
        a, w = (ops.dequantize_per_tensor(each, 0.02, 3, *BYTES) for each in (x, self.matrix))
        along_depth = ops.dequantize_per_channel(self.matrix, self.scales, None, 1, *BYTES)
        in_groups = ops.dequantize_per_channel_group(self.matrix, self.scales[:32], None, *BYTES, 16, a.dtype)
        unknown_padding = ops.dequantize_per_tensor.tensor(image, self.scales[0], x[0, 0].long() * 9, *BYTES)
        return [
            *(a @ each.t() for each in (along_depth, in_groups, w.bfloat16().float(), w.int().float(), w - 1)),
            F.conv2d(unknown_padding, w.view(16, 8, 2, 2), padding=1),
        ]

    model = Net(forward, matrix=codes(16, 32), scales=torch.rand(32))
    assert agrees(traced(model), model, codes(5, 32), codes(1, 8, 4, 4))["rewrites.multiply_bytes"] == 0


def test_a_product_with_packed_bytes():
    agree(torch._weight_int8pack_mm, randn(5, 64), codes(24, 64), torch.rand(24), within=OPERATOR_BOUND)


def test_packed_nibbles_are_read_as_each_instruction_set_lays_them_out():
    """The tests below have this processor's layout."""
    program = """
import torch
from fusee._aten.int4_packing import int4_product
packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (80, 64), dtype=torch.int32), 1)
operands = torch.randn(3, 64), packed, 32, torch.rand(2, 80, 2)
if (ours := int4_product(*operands)) is not NotImplemented:
    torch.testing.assert_close(ours, torch._weight_int4pack_mm_for_cpu(*operands), rtol=0, atol=1e-3)
"""
    subprocess.run(["env", "ATEN_CPU_CAPABILITY=avx2", sys.executable, "-c", program], check=True)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 80)).eval()


def image_model():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 24, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 40, 1)).eval()


def converted(model, x, **settings):
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**settings))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


PT2E = {
    "linear": (mlp, (2, 5, 64), {}, 2),
    "dynamic": (mlp, (7, 64), {"is_dynamic": True}, 2),
    "convolutional": (image_model, (2, 3, 12, 10), {}, 3),
}


@pytest.mark.parametrize("kind", PT2E)
def test_a_model_from_pt2e(way, kind):
    make, sizes, settings, products = PT2E[kind]
    x = randn(sizes)
    model = converted(make(), x, **settings)
    with counting() as grown:
        agrees(way(model, x, freeze=kind != "dynamic"), model, x)
    assert grown["rewrites.multiply_bytes"] == products


TORCHAO = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 in groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "int4 and int8 activations": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "packed int4": PrototypeInt4WeightOnlyConfig(group_size=32),
}


def by_torchao(kind, layer=None):
    model = nn.Sequential(layer) if layer else mlp()
    ao.quantize_(model, TORCHAO[kind])
    assert type(model[0].weight) is not nn.Parameter
    return model


@pytest.mark.parametrize("kind", TORCHAO)
def test_a_model_from_torchao(way, kind):
    model, x = by_torchao(kind), randn(2, 5, 64)
    with counting() as grown:
        agrees(way(model, x), model, x)
    assert grown["rewrites.multiply_bytes"] == (2 if kind == "int8 activations" else 0)


@pytest.mark.parametrize("kind", ["int8", "int4", "packed int4"])
def test_freezing_leaves_weights_in_bytes(kind):
    model, x = by_torchao(kind, nn.Linear(1024, 512)), randn(3, 1024)
    assert agrees(traced(model, freeze=True), model, x)["packed_bytes"] < 1024 * 512 / 2


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_few_rows_widen_the_weights_as_they_load_them(kind):
    model = by_torchao(kind, nn.Linear(288, 100))
    run = traced(model, {"input": [0]})
    assert agrees(run, model, randn(3, 288))["rewrites.dequantize_in_matmul"] == 1
    for rows in (1, 7, 18, 37):
        agrees(run, model, randn(rows, 288))
    assert agrees(traced(model), model, randn(70, 288))["rewrites.dequantize_in_matmul"] == 0


def test_quantize_brings_such_weights_to_the_integer_kernels(way):
    model, x = by_torchao("int8"), randn(5, 64)
    with counting() as grown:
        result = way(model, x, quantize="int8", keep_exact=["2.weight"])(x)
    assert grown["rewrites.freeze_weights"] == 1
    plain = mlp()
    plain.load_state_dict({name: value.dequantize() for name, value in model.state_dict().items()})
    assert_same(result, traced(plain, quantize="int8", keep_exact=["2.weight"])(x), within=0.002)
    assert error(result, model(x)) < ERRORS["int8"]
    # AVX2 rounds activations twice as coarsely.
    if os.environ.get("FUSEE_CPU", SETS[0]) != "avx2":
        assert_same(result, model(x), within=0.02)


@pytest.mark.parametrize(
    "make", [lambda model: compiled(model, dynamic=True), lambda model: traced(model, {"input": [0]})]
)
def test_torchaos_tensors_at_any_size_and_after_changes(make):
    model = by_torchao("int8 activations")
    run = make(model)
    for rows in (5, 9, 1):
        agrees(run, model, randn(rows, 64))
    for change in (
        lambda weight: weight.qdata.copy_(codes(128, 64)),
        lambda weight: setattr(weight, "scale", weight.scale * 2),
        lambda weight: setattr(weight.act_quant_kwargs, "mapping_type", ao.MappingType.ASYMMETRIC),
        lambda weight: setattr(weight, "act_quant_kwargs", None),
    ):
        change(model[0].weight)
        agrees(run, model, randn(5, 64))


@whole_build
def test_building_from_torchao_needs_plain_tensors(tmp_path):
    model, x, archive = by_torchao("int8 activations"), randn(5, 64), tmp_path / "model.pt2"
    assert "run_decompositions({})" in command("build", saved(archive, model, (x,)), status=4)
    torch.export.save(exported(model, (x,)).run_decompositions({}), archive)
    command("build", archive, "--target=native")
    agrees(fusee.load(tmp_path / "model.fusee"), model, x)
