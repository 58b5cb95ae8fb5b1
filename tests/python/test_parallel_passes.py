"""`sequence_parallel` and `collective_fusion`, against the unsharded model in eager."""

import itertools
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from agreement import MODEL_BOUND, agree, assert_matches, compiled, counting, cpu_only, launches, needs_fusee, traced
from fake_cuda import Fakes
from ranks import on_ranks, passes_on_ranks

from bench.language.fusion_cases import FP8, llama_norm
from fusee import _native
from fusee._distributed import peers as _peers

pytestmark = [needs_fusee, cpu_only]
WIDTH, HIDDEN, LAYERS = 32, 192, 2
SUMS = LAYERS + 1


def total(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD)


def share(weight, dim):
    return weight.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def quantized(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8)


class Stack(torch.nn.Module):
    """A sum at the start, as of a sharded embedding, and one after each layer. A norm follows each."""

    def __init__(self, is_sharded, norm=llama_norm, in_fp8=False):
        super().__init__()
        torch.manual_seed(0)
        cut = share if is_sharded else lambda weight, _: weight
        self.total = total if is_sharded else lambda x: x
        self.norm, self.in_fp8, self.scale = norm, in_fp8, torch.tensor(1 / 16)
        self.table = cut(torch.randn(WIDTH, 24) / 4, 1)
        self.columns = cut(torch.arange(24), 0)
        self.gains = [torch.rand(WIDTH) + 0.5 for _ in range(SUMS)]
        dtype = FP8 if in_fp8 else torch.float32
        self.ups = [cut(torch.randn(HIDDEN, WIDTH) * 2, 0).to(dtype) for _ in range(LAYERS)]
        self.downs = [cut(torch.randn(WIDTH, HIDDEN), 1).to(dtype) for _ in range(LAYERS)]

    def linear(self, x, weight):
        if not self.in_fp8:
            return F.linear(x, weight) / 16
        rows = quantized(x, self.scale).flatten(0, -2)
        product = torch._scaled_mm(rows, weight.t(), self.scale, self.scale, out_dtype=torch.float32)
        return product.unflatten(0, x.shape[:-1])

    def forward(self, x):
        residual = self.total(F.linear(x[..., self.columns], self.table))
        for gain, up, down in zip(self.gains, self.ups, self.downs, strict=False):
            hidden = F.silu(self.linear(self.norm(residual, gain), up))
            residual = residual + self.total(self.linear(hidden, down))
        return self.norm(residual, self.gains[-1]), residual


def switches(sequence, fusion):
    return {"sequence_parallel": sequence, "collective_fusion": fusion}


def check_stack(run, whole, shapes, within=MODEL_BOUND):
    for shape in shapes:
        x = torch.randn(*shape, 24)
        for got, want in zip(run(x), whole(x), strict=True):
            assert_matches(got, want, f"for {shape}", within=within)


def transfers_of(run):
    """Of a model that has been called, and whose passes are forced."""
    (strategy,) = run.forward._bindings[0].loaded.variant.strategies.values()
    return strategy.describe([12])


@pytest.mark.parametrize("ranks", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (3, 4))])
def test_each_pass_on_and_off(ranks):
    def check():
        whole, sharded = Stack(False), Stack(True)
        for sequence, fusion in itertools.product([False, True], repeat=2):
            run = traced(sharded, passes=switches(sequence, fusion))
            with counting() as grown:
                check_stack(run, whole, [(24,), (7,), (65,), (1,), (2,)])
            # With shards: each sum, and each gather before a matmul. Without: each residual before a norm.
            fused = fusion * (SUMS + LAYERS if sequence else LAYERS)
            assert grown["graphs"] == 1
            assert grown["rewrites.sequence_parallel"] == SUMS * sequence
            assert grown["rewrites.collective_fusion"] == fused

    passes_on_ranks(ranks, check)


@pytest.mark.parametrize("front_end", ["trace", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_batches_in_bf16_with_layer_norm(front_end):
    def layer_norm(x, gain):
        return F.layer_norm(x.bfloat16(), x.shape[-1:], gain.bfloat16()).float()

    def check():
        sharded, passes = Stack(True, layer_norm), switches(True, True)
        if front_end == "trace":
            run = traced(sharded, {"x": [0, 1]}, passes=passes)
        else:
            run = compiled(sharded, dynamic=True, options={"passes": passes})
        with counting() as grown:
            check_stack(run, Stack(False, layer_norm), [(2, 12), (5, 13), (2, 2)], within=2**-7)
        assert (grown["rewrites.sequence_parallel"], grown["rewrites.collective_fusion"]) == (SUMS, SUMS + LAYERS)

    passes_on_ranks(3, check)


@pytest.mark.parametrize("fusion", [pytest.param(False, marks=pytest.mark.slow), True])
def test_fp8_is_gathered_after_its_quantisation(fusion):
    def check():
        run = traced(Stack(True, in_fp8=True), passes=switches(True, fusion))
        with counting() as grown:
            check_stack(run, Stack(False, in_fp8=True), [(12,), (5,)])
        assert grown["rewrites.collective_fusion"] == fusion * (SUMS + LAYERS)
        assert sum(line.endswith(f"of {6 * WIDTH} e4m3") for line in transfers_of(run)) == LAYERS

    passes_on_ranks(2, check)


def test_few_tokens_get_one_kernel_from_the_sum_to_the_codes():
    def fn(part, residual, gain, scale):
        residual = residual + total(part)
        return quantized(llama_norm(residual, gain), scale).float(), residual

    def check():
        arguments = torch.randn(2, WIDTH), torch.randn(2, WIDTH), torch.rand(WIDTH), torch.tensor(0.01)
        assert launches(fn, *arguments, within=MODEL_BOUND) == 2  # The other is the copy that is sent.

    passes_on_ranks(2, check)


def price_all_reduces_by_the_byte(seconds):
    """And only as the first rank measures it."""
    prices = dict.fromkeys(("all_gather", "reduce_scatter", "shift"), (1e-3, 0.0))
    prices["all_reduce"] = 1e-3, seconds * (dist.get_rank() == 0)
    _peers.measure_link = lambda *_: _native.Link(prices, 0, 1e12, 1e12)


def test_the_link_and_the_size_choose_and_the_slowest_rank_decides():
    def chosen(seconds_per_byte):
        price_all_reduces_by_the_byte(seconds_per_byte)
        run, whole, counts = traced(Stack(True)), Stack(False), []
        for tokens in (2, 500):
            with counting() as grown:
                check_stack(run, whole, [(tokens,)])
            counts.append(grown["rewrites.sequence_parallel"])
        return counts

    assert on_ranks(2, lambda: chosen(1e-6)) == [[0, SUMS]] * 2
    assert on_ranks(2, lambda: chosen(0)) == [[0, 0]] * 2


def test_ranks_whose_norms_differ_are_not_mixed():
    def fn(x):
        return F.rms_norm(x + total(x), [WIDTH])

    def check():
        x, rank = torch.randn(6, WIDTH), dist.get_rank()
        forced = {"passes": {"sequence_parallel": True}}
        with pytest.raises(ValueError, match="to be the same on all ranks, but they differ"):
            traced(fn, **forced)(x + rank)
        price_all_reduces_by_the_byte(1.0)
        with counting() as grown:
            agree(fn, x + rank, run=traced(fn), within=MODEL_BOUND)
        assert grown["rewrites.sequence_parallel"] == 1
        with pytest.raises(RuntimeError, match="the ranks compiled different programs"):
            traced(lambda x: F.rms_norm(total(x), [WIDTH], eps=1.0 + rank), **forced)(x)

    passes_on_ranks(2, check)


@pytest.mark.parametrize(
    "options",
    [
        {"splitting_ops": ["aten::silu"], "compile_sizes": [8], "capture_sizes": [8], "capture": True},
        pytest.param({"freeze": True}, marks=pytest.mark.slow),
        pytest.param({"mode": "max-autotune", "tuning_seconds": 2}, marks=pytest.mark.slow),
    ],
    ids=["pieces", "freeze", "tuning"],
)
def test_other_options_work_on_each_rank(options, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_TUNING_DIR", str(tmp_path))
    check_on_each_rank(options)


@pytest.mark.slow
def test_opencl_works_on_each_rank():
    """The ranks are forks, so their parent must not have used OpenCL."""
    code = "import conftest, test_parallel_passes as tests; tests.check_on_each_rank({'device': 'opencl'})"
    subprocess.run([sys.executable, "-c", code], cwd=pathlib.Path(__file__).parent, check=True)


def check_on_each_rank(options):
    fired = {"splitting_ops": "replays", "freeze": "packed_bytes", "mode": "tuning_trials", "device": "kernel_launches"}

    def check():
        run = traced(Stack(True), passes=switches(True, True), **options)
        with counting() as grown:
            check_stack(run, Stack(False), [(8,), (8,), (5,), (11,)])
        assert grown["rewrites.sequence_parallel"] and grown[fired[next(iter(options))]]

    passes_on_ranks(2, check)


@pytest.mark.slow
def test_each_strategy_compiles_for_cuda():
    def fn(x, down, gain, up):
        return F.linear(llama_norm(total(F.linear(x, down)), gain), up)

    def check():
        fakes = Fakes()
        arguments = [
            fakes.like(torch.empty(sizes, dtype=torch.bfloat16)) for sizes in ((9, 64), (32, 64), 32, (64, 32))
        ]
        strategies = _native.strategies_for(fakes.record(fn, *arguments).trace._finish({}), {})
        assert len(strategies) == 3
        for strategy in strategies:
            functions = _native.compile(
                strategy.graph, _native.CompileOptions({}, _native.cuda_target(90))
            ).device_functions
            assert functions and all(function.binary for function in functions)

    passes_on_ranks(2, check)
