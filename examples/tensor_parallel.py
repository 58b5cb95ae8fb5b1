"""Generates from a model of which each rank holds a part: `torchrun --nproc-per-node 2 examples/tensor_parallel.py`.

Under plain `python`, one process holds all of it, and gives the same tokens.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
import transformers as hf
from transformers.distributed import DistributedConfig

import fusee


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Explain in three sentences what a compiler does.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s (3.4 GB)")
    parser.add_argument("--tokens", type=int, default=32, help="default: %(default)s")
    arguments = parser.parse_args()

    hf.logging.disable_progress_bar()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)
    # transformers makes the process group: NCCL's if there are GPUs, and otherwise Gloo's.
    sharding = {"distributed_config": DistributedConfig(tp_plan="auto")} if ranks > 1 else {}
    model = hf.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, **sharding)
    messages = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    fusee.generate(model, prompt, 2, fallback=False)
    start = time.perf_counter()
    reply = fusee.generate(model, prompt, arguments.tokens, fallback=False)[0, prompt.shape[1] :]
    seconds = time.perf_counter() - start

    if rank == 0:
        print(tokenizer.decode(reply, skip_special_tokens=True))
        print(f"tokens: {reply.tolist()}")
        held = sum(getattr(weight, "to_local", weight.detach)().nbytes for weight in model.parameters())
        print(f"{len(reply) / seconds:.1f} tokens a second on {ranks} rank(s); this one holds {held / 1e9:.2f} GB")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
