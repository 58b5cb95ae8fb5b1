"""What matmuls ask of cuBLASLt. `test_cuda_driver.py` runs these with the mocks of the driver and of the library."""

import ctypes
import os

import pytest
import torch
from scenarios import F32, WIDTH, Model, host, rows  # noqa: F401

from fusee._native import DType

library = ctypes.CDLL(os.environ["MOCK_CUBLASLT"])


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "cublaslt")


@pytest.mark.parametrize(
    "weight", [torch.randn(WIDTH, 10), torch.randn(12, WIDTH + 4)[:, 4:].t()], ids=["rows", "columns"]
)
def test_a_layer_chooses_its_kernel_once_per_size(weight):
    model, columns = Model(), weight.shape[1]
    operands = model.input(F32, list(weight.shape), list(weight.stride())), model.input(F32, [columns], [1])
    model.load(model.op("relu", model.op("addmm", operands[1], model.x, operands[0])))
    before = library.mock_choices()
    for count in (4, 7, 4, 7):
        x, bias = rows(count), torch.randn(columns)
        torch.testing.assert_close(model(x, weight, bias)[0], torch.addmm(bias, x, weight).relu(), rtol=0, atol=1e-4)
    assert library.mock_choices() == before + 2


def test_a_product_asks_for_tf32_only_if_it_was_compiled_to():
    weight = torch.randn(WIDTH, 24)
    # The sizes are equal, so the second would find the plan of the first if the precision were no part of its key.
    for allows_tf32 in (False, True, False):
        model, before = Model(), library.mock_tf32_products()
        model.load(model.op("mm", model.x, model.input(F32, [WIDTH, 24], [24, 1])), False, allows_tf32=allows_tf32)
        model(rows(), weight)
        assert library.mock_tf32_products() - before == allows_tf32


def test_batches_of_transposed_slices():
    model, a, b = Model(), torch.randn(3, 7, 6), torch.randn(3, 7, 5)
    left, right = (model.input(F32, list(each.shape), list(each.stride())) for each in (a, b))
    left = model.op("transpose.int", model.op("slice.Tensor", left, 2, 1, 6, 1), 1, 2)
    model.load(model.op("view", model.op("bmm", left, right), [15, 5]))
    torch.testing.assert_close(model(rows(), a, b)[0], (a[:, :, 1:].mT @ b).view(15, 5))


@pytest.mark.parametrize("kind, dtype", [(DType.e4m3, torch.float8_e4m3fn), (DType.e5m2, torch.float8_e5m2)])
def test_a_product_in_fp8_reads_each_calls_scales(kind, dtype):
    model = Model()
    operands = [model.input(kind, [5, 32], [32, 1]), model.input(DType.e4m3, [32, 48], [1, 32])]
    operands += [model.input(F32, [], []) for _ in range(2)]
    model.load(model.op("_scaled_mm", *operands, None, None, F32, False))
    assert not model.program.device_functions
    a, b = torch.randn(5, 32).to(dtype), torch.randn(48, 32).to(torch.float8_e4m3fn).t()
    # The second of a pair is not aligned.
    for first, second in (torch.rand(2) for _ in range(2)):
        torch.testing.assert_close(model(rows(), a, b, first, second)[0], a.float() @ b.float() * first * second)
