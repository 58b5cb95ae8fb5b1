"""PyTorch's switches for determinism and TF32. OpenCL shows the values, and CUDA's programs show the choices."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from fake_cuda import Fakes
from shipping import as_module, assert_same
from test_cuda_recording import check

import fusee
from fusee import _native

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]


@pytest.fixture(autouse=True)
def switches_restored():
    precision = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.matmul.fp32_precision = precision


# Each adds 300 rows of values into a table of 5 rows, by an index for each value.
SUMS = {
    "index_add": lambda x, index, values: x.index_add(0, index[:, 0], values),
    "scatter_add": lambda x, index, values: x.scatter_add(0, index, values),
    "index_put": lambda x, index, values: x.index_put((index, index.flip(0)), values, accumulate=True),
    "in place": lambda x, index, values: x.t().index_put_((index[:, 0] - 2,), values[:, :5], accumulate=True),
}


def operands(count=300):
    return torch.randn(5, 7), torch.randint(5, (count, 7)), torch.randn(count, 7)


def cuda_program(fn, *args, architecture=90):
    fakes = Fakes()
    trace = fakes.record(fn, *map(fakes.like, args)).trace
    assert not trace.missing
    return trace.program({}, _native.cuda_target(architecture))


def has_kernel(program, word):
    return any(word in function.name for function in program.device_functions)


@pytest.mark.parametrize("name", SUMS)
def test_deterministic_sums_agree_with_eager(name):
    torch.use_deterministic_algorithms(True)
    with counting() as grown:
        agree(SUMS[name], *operands(), run=compiled(SUMS[name], options={"device": "opencl"}), within=OPERATOR_BOUND)
    assert grown["rewrites.order_additions"] == 1


def test_one_program_serves_any_count_and_keeps_a_nan_in_its_place():
    torch.use_deterministic_algorithms(True)
    run = traced(SUMS["index_add"], {"x": [], "index": {0: "count"}, "values": {0: "count"}}, device="opencl")
    with counting() as grown:
        for count in (20, 2, 5000):
            x, index, values = operands(count)
            values[1, 3] = torch.nan
            agree(SUMS["index_add"], x, index, values, run=run, within=OPERATOR_BOUND)
    assert grown["rewrites.order_additions"] == 1


def test_a_call_after_the_switch_has_changed_compiles_again():
    run, args = compiled(SUMS["index_add"], options={"device": "opencl"}), operands()
    for is_on in (False, True):
        torch.use_deterministic_algorithms(is_on)
        with counting() as grown:
            run(*args)
        assert (grown["graphs"], grown["rewrites.order_additions"]) == (1, is_on)


@pytest.mark.parametrize("name", ["index_add", "index_put"])
def test_on_cuda_only_index_put_is_always_sorted(name):
    assert has_kernel(cuda_program(SUMS[name], *operands()), "sort") == (name == "index_put")


def put(x, indices, values):
    return torch.ops.aten.index_put(x, indices, values, True)


# Each takes a tensor [4, 5, 4], 70 indices below 4, and values [70, 5, 4].
PUTS = {
    "rows": lambda x, i, values: put(x, [i], values),
    "a middle dimension": lambda x, i, values: put(x, [None, i - 2], values[:, :4].transpose(0, 1)),
    "dimensions that lie apart": lambda x, i, values: put(x, [i, None, i.flip(0)], values[..., 0]),
    "indices that broadcast": lambda x, i, values: put(x, [i[:, None], i[:5]], values),
    "a range beside them": lambda x, i, values: put(x, [i[:, None], torch.arange(5, device=x.device)], values),
    "one value": lambda x, i, values: put(x, [i], values[0, 0, 0]),
    "one index": lambda x, i, values: put(x, [i[0]], values[0]),
    "no index": lambda x, i, values: put(x, [i[:0]], values[:0]),
    "float64": lambda x, i, values: put(x.double(), [i], values.double()),
    "float16": lambda x, i, values: put(x.round().half(), [i], values.round().half()),
}


@pytest.mark.parametrize("name", PUTS)
def test_cudas_sorted_index_put_agrees_with_eager(name):
    check(PUTS[name], torch.randn(4, 5, 4), torch.randint(4, (70,)), torch.randn(70, 5, 4))


@pytest.mark.parametrize("is_on", [False, True])
def test_on_cuda_the_switch_orders_sums_and_writes(is_on):
    torch.use_deterministic_algorithms(is_on)
    program = cuda_program(lambda x, i, values: (x.index_add(0, i[:, 0], values), x.scatter(0, i, values)), *operands())
    assert has_kernel(program, "sort") == is_on
    assert any("atomicMax" in function.source for function in program.device_functions) == is_on


@pytest.mark.parametrize("ends_on", [False, True])
def test_a_graph_that_sets_the_switch_itself(ends_on):
    def switching(x, index, values):
        first = x.index_add(0, index[:, 0], values)
        torch.use_deterministic_algorithms(ends_on)
        return first.scatter_add(0, index, values)

    run, args = compiled(switching, options={"device": "opencl"}), operands()
    with counting() as grown:
        for _ in range(2):
            torch.use_deterministic_algorithms(not ends_on)
            got = run(*args)
            assert torch.are_deterministic_algorithms_enabled() == ends_on
            assert_same(got, switching(*args))
    assert grown["rewrites.order_additions"] == 2


@whole_build
def test_export_follows_the_switches(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "cublaslt")

    def exported():
        model, path = as_module(lambda x, index, values: SUMS["index_add"](x, index, values) @ x.T), tmp_path / "file"
        with counting() as grown:
            fusee.export(model, operands(), None, path, target="sm_90")
        return grown["rewrites.order_additions"], path.read_bytes()

    sorts, exact = exported()
    assert sorts == 0 and exported() == (0, exact)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert exported()[1] != exact
    torch.use_deterministic_algorithms(True)
    assert exported()[0] == 1


@whole_build
def test_each_switch_is_part_of_the_caches_key(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    monkeypatch.setenv("FUSEE_MATMUL", "cublaslt")

    def compile_product():
        with counting() as grown:
            program = cuda_program(lambda a: a @ a, torch.empty(8, 8))
        return grown["cache_hits"], program.__getstate__()

    (_, exact), again = compile_product(), compile_product()
    assert again == (1, exact)
    torch.use_deterministic_algorithms(True)
    assert compile_product() == (0, exact)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    hits, rounding = compile_product()
    assert hits == 0 and rounding != exact
