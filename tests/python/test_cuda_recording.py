"""The operators that only CUDA tensors reach. They are recorded on fakes, and the graph then runs on the CPU."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, cpu_only, layout, needs_fusee, tensors
from fake_cuda import Fakes

import fusee
from fusee._core.options import Options

pytestmark = [needs_fusee, cpu_only]

aten = torch.ops.aten


def run_as_on_cuda(fn, *args, on_host=(), dynamic=None):
    """The results of `fn`, which have the dtypes and strides that PyTorch promises on CUDA, and its trace."""
    fakes = Fakes()
    moved = [x if position in on_host else fakes.like(x) for position, x in enumerate(args)]
    recorded = fakes.record(fn, *moved, dynamic=dynamic)
    trace, real = recorded.trace, {id(fake): x for fake, x in zip(moved, args, strict=True)}
    assert trace.device == torch.device("cuda:0") and not trace.missing
    with mock.patch("fusee._record.graph_recording.open_device", return_value=None):
        build = trace.build()
    build.recorded.place = torch.device("cpu")
    results = build.load(Options()).run(tuple(real.get(id(x), x) for x in recorded.arguments))
    for got, promised in zip(results, recorded.outputs, strict=True):
        assert (got.dtype, got.shape, layout(got)) == (promised.dtype, promised.shape, layout(promised))
    return results, trace


def check(fn, *args, oracle=None, within=OPERATOR_BOUND, **settings):
    results, trace = run_as_on_cuda(fn, *args, **settings)
    for got, want in zip(results, tensors((oracle or fn)(*args)), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=within * want.abs().max().item(), check_dtype=False)
    return trace


def test_attention_kernels():
    def fn(q, k, v, bias):
        return (
            aten._scaled_dot_product_flash_attention(q, q[:, :2], q[:, 2:], is_causal=True, scale=0.5)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, is_causal=True)[0],
        )

    def oracle(q, k, v, bias):
        return (
            F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, scale=0.5, enable_gqa=True),
            F.scaled_dot_product_attention(q, k, v, bias),
            F.scaled_dot_product_attention(q, k, k, is_causal=True),
        )

    q, k, v = torch.randn(2, 5, 4, 16).transpose(1, 2), torch.randn(2, 4, 9, 16), torch.randn(2, 4, 9, 8)
    check(fn, q, k, v, torch.randn(2, 4, 5, 16)[..., :9], oracle=oracle)


def test_the_nearest_mode_ignores_a_factor_for_each_side_that_keeps_its_length():
    oracle = lambda x: F.interpolate(x, scale_factor=(1.0, 1.5))
    check(lambda x: F.interpolate(x, scale_factor=(1.1, 1.5)), torch.randn(1, 2, 9, 200), oracle=oracle)


def test_a_causal_mask_that_ends_at_the_last_key_is_left_to_pytorch():
    fakes = Fakes()
    q, k = (fakes.like(torch.empty(1, 2, length, 16).half()) for length in (3, 9))
    recorded = fakes.record(lambda q, k: aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0], q, k)
    assert [call.op.name() for call in recorded.trace._recorder.call_outs.finish()] == [
        "aten::_scaled_dot_product_flash_attention"
    ]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, OPERATOR_BOUND), (torch.bfloat16, 1e-2)], ids=str)
def test_norms(dtype, bound, context):
    def fn(x, mean, variance, weight):
        return (
            F.batch_norm(x, mean, variance, weight, mean),
            F.instance_norm(x, weight=weight, bias=mean),
            F.group_norm(x, 2, weight, mean),
            F.rms_norm(x, (6,), weight, 1e-6),
            F.layer_norm(x, (6,), weight, mean),
            x.softmax(1, dtype=torch.float32),
        )

    with context():
        args = [t.to(dtype) for t in (torch.randn(2, 6, 5, 6), torch.randn(6), torch.rand(6) + 0.5, torch.randn(6))]
        check(fn, *args, within=bound)


def test_statistics_of_half_precision_are_float32():
    def fn(x):
        return torch.native_layer_norm(x, (16,), None, None, 1e-5)[1:]

    check(fn, torch.randn(3, 16).bfloat16(), oracle=lambda x: fn(x.float()))


def test_products_with_another_dtype_or_an_activation():
    def fn(c, a, b):
        wide = torch.mm(a, b, out_dtype=torch.float32), torch.bmm(a[None], b[None], out_dtype=torch.float32)
        return *wide, torch._addmm_activation(c, a.float(), b.float(), use_gelu=True)

    def oracle(c, a, b):
        product = a.float() @ b.float()
        return product, product[None], F.gelu(product + c, approximate="tanh")

    check(fn, torch.randn(7), torch.randn(5, 3).bfloat16(), torch.randn(3, 7).bfloat16(), oracle=oracle)


def test_a_number_is_not_rounded_to_half_precision():
    x = torch.randn(300).bfloat16()
    results, _ = run_as_on_cuda(lambda x: (x + 0.1, 0.1 - x), x)
    torch.testing.assert_close(list(results), [(x.float() + 0.1).bfloat16(), (0.1 - x.float()).bfloat16()], **EXACT)


def test_scalars_and_tables_from_the_cpu_are_computed_on_the_device():
    def fn(x, scale, order):
        table = (torch.arange(5) * 2 + torch.tensor([1, 0, 0, 0, 1])).to(x.device)
        direct = torch.tensor([1.0, 2.0, 3.0], device=x.device)[:, None]
        return x * (scale + 1) + table + direct, x[order], order.to(x.device) + 1, scale * 2, x.sum().cpu()

    trace = check(fn, torch.randn(3, 5), torch.tensor(1.5), torch.tensor([2, 0]), on_host=(1, 2))
    signature = trace._signature()
    assert (len(signature.host_inputs), signature.host_outputs) == (2, [3, 4])


def test_an_operator_in_pytorch_is_told_which_operands_are_on_the_cpu():
    fakes = Fakes()

    def fn(x):
        return x + torch.empty(5).normal_().to(x.device) + torch.rand_like(x)

    trace = fakes.record(fn, fakes.like(torch.empty(5))).trace
    assert [call.on_host for call in trace._recorder.call_outs.finish()] == [[True], [False]]


def test_cuda_tensors_get_the_kernel_of_their_key():
    with fusee.Library("test_cuda_recording") as library:
        library.kernel(aten.relu, "CPU", lambda x: x + 1)
        library.kernel(aten.relu, "CUDA", lambda x: x + 2)
        library.kernel(aten.sin, "CPU", lambda x: x + 3)
        check(lambda x: x.relu().sin(), torch.randn(5), oracle=lambda x: (x + 2).sin())
