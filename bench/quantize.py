"""Quantises an exported fp32 model to int8 with ONNX Runtime's own tools, or with OpenVINO's (NNCF)."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]

CALIBRATION_CALLS = 8
#: Between convolutions, ONNX Runtime can run these on bytes.
_BYTE_OPERATORS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "Split", "Resize"} | {
    f"{kind}Pool" for kind in ("Max", "Average", "GlobalAverage")
}


def calibration_feeds(example: Feed) -> list[Feed]:
    """Other inputs of the same kind as those that are timed: new noise and new tokens, under the same masks."""
    chance = np.random.default_rng(0)

    def like(name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f":
            return chance.standard_normal(array.shape).astype(array.dtype)
        return chance.integers(1, array.max(), array.shape, endpoint=True) if name.endswith("input_ids") else array

    return [{name: like(name, array) for name, array in example.items()} for _ in range(CALIBRATION_CALLS)]


def for_openvino(source: Path, target: Path, feeds: list[Feed]) -> None:
    import nncf
    import openvino as ov

    model = ov.Core().read_model(source / "model.xml")
    counts = Counter(node.get_type_name() for node in model.get_ops())
    has_attention = counts["ScaledDotProductAttention"] + counts["Softmax"] > 0
    # The scheme for transformers leaves residuals in floats, which slows a convolutional backbone.
    kind = nncf.ModelType.TRANSFORMER if has_attention and counts["MatMul"] > 4 * counts["Convolution"] else None
    samples = nncf.Dataset([list(feed.values()) for feed in feeds])
    quantized = nncf.quantize(model, samples, subset_size=len(feeds), model_type=kind)
    ov.save_model(quantized, target / "model.xml", compress_to_fp16=False)


def for_onnxruntime(source: Path, target: Path, feeds: list[Feed]) -> None:
    """As its manual advises: convolutions with calibrated scales, and other layers with scales found on each call."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source / "model.onnx")
    nodes = [new for node in model.graph.node for new in _unfused_projections(node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    _pool_means(model.graph)
    # The tools skip a tensor whose type shape inference cannot find, as after ONNX Runtime's own operators.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        path = Path(scratch, "model.onnx")
        _fold_constants(model, path)
        graph = onnx.load(path).graph
        if convolutional := _convolutional_nodes(graph):
            names = [argument.name for argument in graph.input]
            quantization.quantize_static(
                path,
                path,
                _Reader({name: feed[name] for name in names} for feed in feeds),
                op_types_to_quantize=["Conv", *_BYTE_OPERATORS],
                nodes_to_quantize=convolutional,
                per_channel=True,
                # VNNI multiplies unsigned activations by signed weights.
                activation_type=quantization.QuantType.QUInt8,
                extra_options=options,
            )
        # It takes a Gemm for a MatMul, and has no GRU in int8.
        layers = ["MatMul", "LSTM"]
        quantization.quantize_dynamic(path, target / "model.onnx", layers, per_channel=True, extra_options=options)


class _Reader:
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self._feeds = feeds

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _unfused_projections(node: Any) -> list[Any]:
    """The int8 form of `Attention` takes no bias on the scores, so its projections would stay in fp32."""
    from onnx.helper import get_attribute_value, make_node

    if (node.domain, node.op_type) != ("com.microsoft", "Attention"):
        return [node]
    x, weight, bias, mask, _, score_bias = [*node.input, "", "", ""][:6]
    weights, projected = ([f"{node.name}_{part}_{kind}" for part in "qkv"] for kind in ("weight", "projected"))
    kept = {each.name: get_attribute_value(each) for each in node.attribute if each.name != "qkv_hidden_sizes"}
    inputs = [*projected, bias, mask, score_bias]
    return [
        make_node("Split", [weight], weights, f"{node.name}_split", axis=1, num_outputs=3),
        *(make_node("MatMul", [x, part], [result], result) for part, result in zip(weights, projected, strict=True)),
        make_node("MultiHeadAttention", inputs, node.output[:1], node.name, domain=node.domain, **kept),
    ]


def _pool_means(graph: Any) -> None:
    """The exporter writes global average pooling as `ReduceMean`, which has no int8 form."""
    from onnx.numpy_helper import to_array

    constants = {each.name: each for each in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    for node in graph.node:
        if node.op_type != "ReduceMean" or node.input[-1] not in constants:
            continue
        keeps_four_dimensions = ranks.get(node.input[0]) == ranks.get(node.output[0]) == 4
        if keeps_four_dimensions and sorted(to_array(constants[node.input[1]]) % 4) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
            del node.input[1]


def _fold_constants(model: Any, path: Path) -> None:
    """Only an initializer is quantised as a weight, and the exporter leaves some as slices or concatenations."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(model.SerializeToString(), options, disabled_optimizers=["MatMulAddFusion"])


def _convolutional_nodes(graph: Any) -> list[str]:
    """The convolutions, and the operators that can go on from their results without leaving bytes."""
    names, in_bytes = [], set[str]()
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type in _BYTE_OPERATORS and _reads_only(node, in_bytes)):
            names.append(node.name)
            in_bytes.update(node.output)
    return names


def _reads_only(node: Any, tensors: set[str]) -> bool:
    operands = node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1]
    return tensors.issuperset(operands)
