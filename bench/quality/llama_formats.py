"""Gives a language model the weights that llama.cpp's quantiser chooses for it, given an importance matrix.

The model then runs in fp32. That favours llama.cpp a little, whose own kernels round the activations to 8 bits too.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers as hf

from bench.files import completed
from bench.language import models
from bench.quality.tasks import Task, cache_path

#: A type for the layers, one for the embeddings, and exceptions. K-quants need rows of a multiple of 256 weights, so
#: most of SmolLM2's layers fall back on other types, and its embeddings would take 8 bits.
MIXTURES = [
    "Q4_0 Q5_1",
    "IQ4_NL Q5_1",
    "IQ4_NL Q5_1 attn_v=q8_0 ffn_down=q4_k",
    "IQ4_NL Q5_1 attn_v=q8_0 attn_k=q5_1 attn_output=q5_1 ffn_down=q5_k",
    "Q4_K_S IQ4_NL",
    "IQ4_NL Q8_0",
]


def quantized_models(task: Task, programs: Path) -> Iterator[tuple[str, Any, int]]:
    """Yields each mixture, the model with its weights, and their bytes. The quantised files are kept."""
    model, tokenizer = task.load(), hf.AutoTokenizer.from_pretrained(models.CHECKPOINT)
    tokens = torch.cat([call["input_ids"] for call in task.calibration])
    folder = cache_path("llama.cpp", task.calibration)
    folder.mkdir(exist_ok=True)
    source, text, importance = (folder / name for name in ("F32.gguf", "calibration.txt", "importance.gguf"))

    def run(program: str, *arguments: object) -> None:
        subprocess.run([programs / program, *map(str, arguments)], check=True, capture_output=True)

    if not importance.exists():
        models.write_gguf(model, source, tokenizer)
        text.write_text(tokenizer.decode(tokens.flatten()), "utf-8")
        with completed(importance) as part:
            run("llama-imatrix", "-m", source, "-f", text, "-c", tokens.shape[1], "--process-output", "-o", part)
    for mixture in MIXTURES:
        layers, embeddings, *exceptions = mixture.split()
        flags = [word for each in exceptions for word in ("--tensor-type", each)]
        if not (target := folder / f"{mixture}.gguf").exists():
            with completed(target) as part:
                flags += ["--token-embedding-type", embeddings]
                run("llama-quantize", "--imatrix", importance, *flags, source, part, layers)
        yield mixture, model, _read_weights(model, target)


def _read_weights(model: Any, path: Path) -> int:
    weights, tensors = models.gguf_weights(model), gguf.GGUFReader(path).tensors
    for tensor in tensors:
        rows = models.in_gguf_order(model, tensor.name, weights[tensor.name])
        rows.copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(rows.shape))
    return sum(int(tensor.n_bytes) for tensor in tensors)
