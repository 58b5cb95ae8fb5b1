"""Streams, memory and faults on a real CUDA device."""

import concurrent.futures
import gc

import pytest
import shipping
import torch
import torch.nn.functional as F
from agreement import DEVICE, OPERATOR_BOUND, assert_matches, counting, needs_fusee, whole_build
from test_capture import arguments, layers
from test_import import ROWS, Running

import fusee

pytestmark = [needs_fusee, pytest.mark.skipif(DEVICE != "cuda", reason="needs DEVICE=cuda")]


@pytest.fixture(params=[False, True], ids=["launches", "graphs"])
def queued(request):
    """Compiles a function whose calls return without waiting."""

    def compile_function(fn, fullgraph=True, **kwargs):
        torch._dynamo.reset()
        options = {"fallback": False, "capture": request.param}
        return torch.no_grad()(torch.compile(fn, backend="fusee", fullgraph=fullgraph, options=options, **kwargs))

    return compile_function


class Gate:
    """Holds up the current stream, so that the host runs ahead of it, or else is found to have waited."""

    def __init__(self):
        torch.cuda._sleep(2_000_000_000)
        self._passed = torch.cuda.Event()
        self._passed.record()

    def is_shut(self):
        return not self._passed.query()


def close(got, want):
    assert_matches(got, want, within=OPERATOR_BOUND)


def test_calls_do_not_wait_and_take_host_values_at_once(queued):
    def scaled(x, weight, scale, offsets):
        return layers(x * scale + offsets.to("cuda", non_blocking=True), weight)

    run, (x, weight) = queued(scaled), arguments()
    scale, offsets = torch.tensor(1.0, device="cpu"), torch.zeros(32, device="cpu").pin_memory()
    [run(x, weight, scale, offsets) for _ in range(8)]
    gate, results = Gate(), []
    for step in range(4):
        offsets[step] = step
        results.append((run(x, weight, scale.fill_(step), offsets), scale.clone(), offsets.clone()))
    assert gate.is_shut()
    for result, *values in results:
        close(result, scaled(x, weight, *values))


def test_kernels_with_clusters_and_much_shared_memory_take_new_addresses(queued, monkeypatch):
    def deep_products(x, weights):
        for weight in weights:
            x = (x @ weight.T).repeat(1, 64)
        return x

    monkeypatch.setenv("FUSEE_MATMUL", "generated")
    run = queued(deep_products)
    # Each weight picks elements out, so that the sums are exact.
    calls = [
        (torch.randn(16, 4096).half(), [F.one_hot(torch.randint(4096, (64,)), 4096).half() for _ in range(4)])
        for _ in range(3)
    ]
    for call, result in zip(calls, [run(*call) for call in calls], strict=True):
        assert torch.equal(result, deep_products(*call))


def test_python_floats_may_change_at_each_call(queued):
    def scaled(x, weight, scale):
        return layers(x * scale, weight)

    run, call = queued(scaled, dynamic=True), arguments()
    results = {scale: run(*call, scale) for scale in (0.5, 1.5, -2.25)}
    for scale, result in results.items():
        close(result, scaled(*call, scale))


def test_work_follows_the_current_stream(queued):
    run, (x, weight) = queued(layers), arguments()
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    for step in range(6):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(20_000_000)
            results.append(run(x + step, weight).clone())
    torch.cuda.synchronize()
    for step, result in enumerate(results):
        close(result, layers(x + step, weight))


def test_threads_with_streams_of_their_own(queued):
    run, calls = queued(layers, fullgraph=False), [arguments(2000) for _ in range(4)]
    run(*calls[0])
    torch.cuda.synchronize()

    def work(call):
        torch.set_default_device("cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run(*call) for _ in range(30)]

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for call, own in zip(calls, results, strict=True):
        close(torch.stack(own), layers(*call).expand(len(own), -1, -1).contiguous())


def test_a_fault_is_raised_once_by_the_next_call_of_any_graph(queued):
    table, weight = arguments()
    other, lookup = queued(layers), queued(lambda indices: layers(F.embedding(indices, table), weight))
    other(table, weight)
    for report in (fusee.synchronize, lambda: other(table, weight)):
        lookup(torch.tensor([1, 1 << 40]))
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="index out of range.*earlier call"):
            report()
        close(lookup(torch.tensor([1, 2])), layers(table[1:3], weight))
        fusee.synchronize()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_misaligned_inputs(queued, dtype):
    def add(x, y):
        return x.add_(y).flip(0)

    run = queued(add)
    for offset in (0, 1, 3):
        got, y = torch.randint(50, (2, 300)).to(dtype)
        want = got.clone()
        close(run(got[offset : offset + 256], y[1:257]), add(want[offset : offset + 256], y[1:257]))
        assert torch.equal(got, want)


@pytest.mark.parametrize("keeps_rows", [True, False], ids=["output", "arena"])
def test_a_full_device_gives_an_error_and_stays_usable(queued, keeps_rows):
    def outer(x):
        square = (x[:, None] * x).cumsum(0)
        return square if keeps_rows else square.cumsum(1).amax(0)

    run, x = queued(outer, dynamic=True), torch.rand(40)
    close(run(x), outer(x))
    with pytest.raises(torch.OutOfMemoryError):
        run(torch.rand(1 << 19))
    close(run(x), outer(x))


def test_inside_a_users_cuda_graph(queued):
    def shifted(x, weight):
        return layers(x + torch.tensor([0.5, -1.0] * 16), weight)

    run, (x, weight), graph = queued(shifted), arguments(), torch.cuda.CUDAGraph()
    run(x, weight)
    with counting() as grown, torch.cuda.graph(graph):
        result = run(x, weight)
    assert grown["captures"] == grown["replays"] == 0
    # The user's graph must not depend on the program's staying.
    del run
    torch._dynamo.reset()
    gc.collect()
    scribbles = [torch.full((128,), torch.nan) for _ in range(100)]
    for _ in range(2):
        x.normal_()
        graph.replay()
        close(result, shifted(x, weight))
    assert all(scribble.isnan().all() for scribble in scribbles)


def test_memory_comes_from_pytorch_and_goes_back(queued):
    run, call = queued(layers), arguments(4096)
    run(*call)
    gc.collect()
    before = torch.cuda.memory_allocated()
    result = run(*call)
    assert torch.cuda.memory_allocated() == before + result.nbytes
    del result
    for _ in range(20):
        run(*call)
    assert torch.cuda.memory_allocated() == before


@whole_build
def test_a_shipped_file_takes_cpu_tensors_and_keeps_its_state(tmp_path):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    host = lambda *sizes: torch.randn(sizes, device="cpu")
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Softmax(-1)).cpu()
    shipping.agree(model, shipping.shipped(tmp_path, model, (host(3, 8),), None, ROWS, target=target), host(9, 8))
    model = Running().cpu()
    loaded = shipping.shipped(tmp_path, model, (host(5, 3), host(2, 3)), target=target)
    for _ in range(3):
        shipping.agree(model, loaded, host(5, 3), host(2, 3))
