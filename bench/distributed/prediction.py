"""What the cost model predicts for Llama 3 70B on H100s. One rank's program is compiled, but never run."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import transformers as hf
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusee import _native
from fusee._core.options import parse_options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction, as_call
from fusee._generation.architecture import Architecture
from fusee._generation.decoding_step import Step
from fusee._generation.layout import POOLS, Layout
from fusee._generation.steps import Steps

# From the data sheet of the H100 SXM: dense bf16, and its memory.
FLOPS, MEMORY_BYTES = 989e12, 3.35e12
# By ranks: bytes a second each way (NVLink; a 400 Gbit/s adapter for each GPU), and a guess at the latency.
LINKS = {8: (450e9, 10e-6), 16: (50e9, 30e-6)}
# A guess too: NCCL's kernels take some of the multiprocessors.
HIDDEN = 0.8
CONTEXT = 4096
# The batch, and the tokens of each sequence.
CASES = {"prefill of 4096": (1, CONTEXT), "decode, batch 1": (1, 1)}


def link_of(ranks: int) -> _native.Link:
    bandwidth, latency = LINKS[ranks]
    ring = (ranks - 1) / ranks / bandwidth
    per_byte = {"all_reduce": 2 * ring, "all_gather": ring, "reduce_scatter": ring, "shift": 1 / bandwidth}
    return _native.Link({kind: (latency, price) for kind, price in per_byte.items()}, HIDDEN, FLOPS, MEMORY_BYTES)


def shard_of_70b(ranks: int) -> Any:
    """Its weights are never touched, and so take no memory. With 16 ranks, two hold each head of keys and values."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672 // ranks, "vocab_size": 128256 // ranks, "head_dim": 128}
    heads = {"num_attention_heads": 64 // ranks, "num_key_value_heads": 1}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=80, **sizes, **heads)).bfloat16()
    world: Any = dist.group.WORLD
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.register_forward_hook(lambda _, __, part: collectives.all_reduce(part, "sum", world))
    model.lm_head.register_forward_hook(lambda _, __, part: collectives.all_gather_tensor(part, 2, world))
    return model.to_empty(device="cpu").eval()


@torch.no_grad()
def predictions(ranks: int) -> Iterator[tuple[str, str, float, float]]:
    """For each case and strategy: the bytes that a rank sends and the seconds, both for one token."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model, options = shard_of_70b(ranks), parse_options(None, {"fallback": False})
    architecture = Architecture(model)
    layout = Layout.guess(model, architecture, is_quantized=False)
    steps, step = Steps(model, architecture, layout, options), Step(model, architecture, layout)
    fixed = DynamicDims(step.forward, dict.fromkeys(("numbers", "tokens", "tables", "full")))
    for case, (batch, length) in CASES.items():
        pools = {name: layout.tensors(name, batch * CONTEXT, "cpu") for name in POOLS}
        call = as_call(steps.arguments(batch, length, CONTEXT, 0, pools), {})
        loaded: Any = CompiledFunction(step, fixed, options).prepare(call)[0]
        for name, strategy in loaded.variant.strategies.items():
            seconds = strategy.predict_seconds([], link_of(ranks))
            yield case, name, strategy.bytes_sent([]) / (batch * length), seconds / (batch * length)
    dist.destroy_process_group()
