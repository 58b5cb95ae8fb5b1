"""Embeds sentences with MiniLM under Fusee, and compares the answer and the speed with eager PyTorch."""

import statistics
import sys
import time
import zlib
from collections.abc import Callable

import huggingface_hub as hub
import torch
import transformers as hf

import fusee

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing a guitar on stage.",
    "The cat sleeps on the warm windowsill.",
    "Interest rates rose again this quarter.",
    "A musician performs a song for the crowd.",
    "The recipe calls for two eggs and some flour.",
    "Our train was delayed by heavy snow.",
]
TOLERANCE = 1e-4

Inputs = dict[str, torch.Tensor]


def load_checkpoint(cached_only: bool) -> tuple[torch.nn.Module, Inputs]:
    # Without this file, transformers quietly makes a tokenizer that knows no words.
    hub.hf_hub_download(CHECKPOINT, "tokenizer.json", local_files_only=cached_only)
    model = hf.AutoModel.from_pretrained(CHECKPOINT, local_files_only=cached_only)
    tokenizer = hf.AutoTokenizer.from_pretrained(CHECKPOINT, local_files_only=cached_only)
    return model, dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))


def load_seeded() -> tuple[torch.nn.Module, Inputs]:
    """The same architecture with random weights, and a hash of each word for a tokenizer."""
    torch.manual_seed(0)
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    rows = [torch.tensor([1 + zlib.crc32(word.encode()) % 30000 for word in text.split()]) for text in SENTENCES]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return hf.BertModel(config), {"input_ids": ids, "attention_mask": (ids != 0).long()}


def load() -> tuple[torch.nn.Module, Inputs]:
    try:
        return load_checkpoint(cached_only=True)
    except OSError:
        pass
    try:
        # One short request first: without a network, transformers retries for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(CHECKPOINT, "config.json"), timeout=5)
        print(f"Downloading {CHECKPOINT} (90 MB).")
        return load_checkpoint(cached_only=False)
    except Exception as error:  # The hub's HTTP library, and so its exceptions, differ between versions.
        print(f"Cannot download {CHECKPOINT} ({type(error).__name__}); is there a network?")
        print("Using seeded weights instead: the timings hold, but the closest pair means nothing.")
        return load_seeded()


def embed(model: Callable, inputs: Inputs) -> torch.Tensor:
    """A unit vector per sentence: the mean of its tokens' states."""
    states = model(**inputs).last_hidden_state
    mask = inputs["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1), dim=1)


def seconds(model: Callable, inputs: Inputs) -> float:
    start = time.perf_counter()
    embed(model, inputs)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    hf.logging.disable_progress_bar()
    model, inputs = load()
    model.eval()

    compiled = torch.compile(model, backend="fusee", options={"fallback": False})
    first_call = seconds(compiled, inputs)

    embeddings, expected = embed(compiled, inputs), embed(model, inputs)
    difference = (embeddings - expected).abs().max().item()
    similarity = (embeddings @ embeddings.T).fill_diagonal_(-1)
    first, second = divmod(int(similarity.argmax()), len(SENTENCES))
    # In turns, so that a busy machine slows both alike.
    rounds = [(seconds(model, inputs), seconds(compiled, inputs)) for _ in range(40)]
    eager_ms, fusee_ms = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))

    print(f"Closest pair (cosine {similarity[first, second]:.2f}):\n  {SENTENCES[first]}\n  {SENTENCES[second]}")
    print(f"Largest difference from eager: {difference:.1e}")
    print(f"Compile time: {fusee.counters()['compile_seconds']:.2f} s (first call, with Dynamo: {first_call:.2f} s)")
    print(f"Speed-up: {eager_ms / fusee_ms:.2f}x (eager {eager_ms:.1f} ms, Fusee {fusee_ms:.1f} ms)")
    if not difference <= TOLERANCE * expected.abs().max():
        sys.exit("The answer differs from eager's by more than rounding explains.")


if __name__ == "__main__":
    main()
