"""Streams SmolLM2's reply to a question, from weights in 8 bits: `python examples/chat.py [question]`."""

import sys
import time
from typing import Any

import huggingface_hub as hub
import torch
import transformers as hf

import fusee

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in three sentences what a compiler does."


def load() -> tuple[Any, Any]:
    is_cached = hub.try_to_load_from_cache(CHECKPOINT, "model.safetensors") is not None
    if not is_cached:
        # One short request first: without a network, transformers retries for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(CHECKPOINT, "config.json"), timeout=5)
        print(f"Downloading {CHECKPOINT} (270 MB).")
    tokenizer = hf.AutoTokenizer.from_pretrained(CHECKPOINT, local_files_only=is_cached)
    return hf.AutoModelForCausalLM.from_pretrained(
        CHECKPOINT, dtype=torch.float32, local_files_only=is_cached
    ), tokenizer


def main() -> None:
    hf.logging.disable_progress_bar()
    try:
        model, tokenizer = load()
    except Exception as error:  # The hub's HTTP library, and so its exceptions, differ between versions.
        print(f"Cannot load {CHECKPOINT} ({type(error).__name__}), so there is no reply. Is there a network?")
        return
    question = " ".join(sys.argv[1:]) or QUESTION
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    start = time.perf_counter()
    # Two rows also compile the step that checks guessed tokens.
    for rows in (1, 2):
        fusee.generate(model, prompt.repeat(rows, 1), 2, quantize="int8", share_prefixes=False)
    print(f"\nReady in {time.perf_counter() - start:.1f} s; later starts use the cache.\n> {question}")
    streamer = hf.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    count = fusee.generate(model, prompt, 150, quantize="int8", streamer=streamer).shape[1] - prompt.shape[1]
    print(f"{count} tokens, {count / (time.perf_counter() - start):.0f} a second, the prompt included")


if __name__ == "__main__":
    main()
