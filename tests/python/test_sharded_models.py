"""Models that DTensor and transformers shard, against the whole model in eager."""

import copy
import functools
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from agreement import MODEL_BOUND, assert_matches, compiled, counting, cpu_only, needs_fusee, traced
from ranks import on_ranks, passes_on_ranks
from test_models import LANGUAGE, VOCABULARY, scrambled
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import fusee
from bench.distributed import hosts
from bench.files import CHECKOUT

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]
BOTH = {"sequence_parallel": True, "collective_fusion": True}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def llama(heads=12, shared_heads=12, layers=1):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": layers, "head_dim": 8}
    config = hf.LlamaConfig(**sizes, **LANGUAGE, num_attention_heads=heads, num_key_value_heads=shared_heads)
    return scrambled(hf.LlamaForCausalLM(config))


def parallelized(model):
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    return parallelize_module(copy.deepcopy(model), mesh(), plan)


def tokens(*sizes):
    return torch.randint(3, VOCABULARY, sizes)


def check_logits(run, whole, shapes):
    for shape in shapes:
        ids = tokens(*shape)
        assert_matches(run(ids, use_cache=False).logits, whole(ids).logits, f"for {shape}", within=MODEL_BOUND)


@pytest.mark.parametrize(
    ("ranks", "passes"), [slow(2, {}), (2, BOTH), slow(3, {}), slow(3, BOTH), slow(4, {}), slow(4, BOTH)]
)
def test_transformers_own_plan(ranks, passes, tmp_path):
    whole, prompt = llama(layers=2), tokens(1, 7)
    whole.save_pretrained(tmp_path)
    settings = {"max_new_tokens": 12, "eos_token_id": None}

    def generate():
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
        assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
        with counting() as grown:
            greedy = fusee.generate(model, prompt, fallback=False, passes=passes, **settings)
        assert grown["graphs"] == 2 + (grown["generation.guessed_tokens"] > 0)
        assert grown["rewrites.sequence_parallel"] >= 4 or not passes
        torch.manual_seed(dist.get_rank())
        drawn = fusee.generate(model, prompt, fallback=False, passes=passes, do_sample=True, temperature=5, **settings)
        return greedy.tolist(), drawn.tolist()

    greedy, drawn = zip(*on_ranks(ranks, generate), strict=True)
    assert greedy == (whole.generate(prompt, **settings).tolist(),) * ranks
    assert drawn == drawn[:1] * ranks and drawn != greedy


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "passes"), [(2, BOTH), (3, {}), (4, BOTH)])
@pytest.mark.parametrize("front_end", ["trace", "dynamo"])
def test_parallelize_module(front_end, ranks, passes):
    def check():
        whole = llama()
        if front_end == "trace":
            run = traced(parallelized(whole), {"input_ids": 1}, passes=passes)
        else:
            run = compiled(parallelized(whole), dynamic=True, options={"passes": passes})
        with counting() as grown:
            check_logits(run, whole, [(3, 13), (3, 7), (3, 2)])
        assert grown["graphs"] == 1 and (grown["rewrites.sequence_parallel"] == 2 or not passes)

    passes_on_ranks(ranks, check)


def block():
    return torch.nn.Sequential(torch.nn.RMSNorm(16), torch.nn.Linear(16, 24), torch.nn.GELU(), torch.nn.Linear(24, 16))


def test_dtensors_as_arguments_and_results_of_torch_compile():
    """This is sequence parallelism as users write it, so its gather and its sum are there to be fused."""

    def check():
        whole, ranks = block(), mesh()
        rows = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
        plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "3": rows}
        sharded = parallelize_module(copy.deepcopy(whole), ranks, plan)
        run = compiled(sharded, options={"passes": BOTH})
        for length in (6, 10, 14):
            x = torch.randn(2, length, 16)
            with counting() as grown:
                got = run(distribute_tensor(x, ranks, [Shard(1)]))
            assert got.placements == (Shard(1),)
            assert_matches(got.full_tensor(), whole(x), within=MODEL_BOUND)
            assert grown["rewrites.collective_fusion"] == 2 * grown["graphs"] == 2 * (length < 14)

    passes_on_ranks(2, check)


def sharded_block(whole):
    return parallelize_module(copy.deepcopy(whole), mesh(), {"1": ColwiseParallel(), "3": RowwiseParallel()})


def test_gradients_reach_the_dtensors():
    def check():
        sharded, x = sharded_block(block()), torch.randn(4, 16)
        with torch.enable_grad(), pytest.warns(match="needs gradients"):
            result = torch.compile(sharded, backend="fusee")(x)
        steps = [result.grad_fn]
        # A fork cannot run a backward pass if its parent has, so this follows the way that one would take.
        for step in steps:
            steps += [earlier for earlier, _ in step.next_functions if earlier]
        assert any(getattr(step, "variable", None) is sharded[1].weight for step in steps)

    passes_on_ranks(2, check)


def test_changed_shards_are_seen_and_frozen_ones_released():
    def check():
        whole, x = block(), torch.randn(4, 16)
        sharded = sharded_block(whole)
        run = traced(sharded)
        run(x)
        whole[1].weight *= 2
        sharded[1].weight._local_tensor = sharded[1].weight.to_local() * 2
        assert_matches(run(x), whole(x), within=MODEL_BOUND)

        frozen = traced(sharded, freeze=True)
        frozen(x)
        assert fusee.release_weights(sharded) >= 2 * 12 * 16 * 4
        assert_matches(frozen(x), whole(x), within=MODEL_BOUND)

    passes_on_ranks(2, check)


def test_a_warm_start_traces_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_BYTES", str(1 << 30))
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))

    def traces():
        whole, x = block(), torch.randn(4, 16)
        with counting() as grown:
            assert_matches(traced(sharded_block(whole))(x), whole(x), within=MODEL_BOUND)
        return grown["graphs"]

    assert on_ranks(2, traces) == [1, 1]
    assert on_ranks(2, traces) == [0, 0]


def test_heads_that_the_ranks_do_not_divide():
    def check():
        model = parallelized(llama(heads=6, shared_heads=3))
        for run in (traced(model), functools.partial(fusee.generate, model)):
            with pytest.raises(ValueError, match="self_attn.k_proj has 3 heads, which 2 ranks cannot share evenly"):
                run(tokens(1, 4))

    passes_on_ranks(2, check)


@pytest.mark.slow
def test_the_example_gives_the_same_tokens_on_one_process_one_host_and_two():
    script = [str(CHECKOUT / "examples" / "tensor_parallel.py"), "--tokens=8"]
    alone = subprocess.check_output([sys.executable, *script], text=True)
    tokens = re.search(r"tokens: \[\d.*", alone)[0]
    log = CHECKOUT / "build" / "tensor_parallel.log"
    assert tokens in hosts.launch(hosts.LOOPBACK, script, log)
    try:
        with hosts.two_hosts(None) as pair:
            assert tokens in hosts.launch(pair, script, log)
    except (hosts.NoNamespaces, FileNotFoundError) as reason:
        pytest.skip(str(reason))
