"""The two models, as transformers and as llama.cpp load them, and the text on which their quality is measured."""

import ctypes
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.initialization import no_init_weights

from bench.files import CACHE

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = CACHE / "language"
# llama.cpp's names for what Fusee's formats are compared with.
PEER_FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def load(name: str) -> Any:
    """In fp32. The larger has the sizes of Llama 3.2 1B, and seeded weights."""
    if name == "smollm2":
        return hf.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).eval()
    return seeded_llama(LLAMA_1B)


def seeded_llama(sizes: dict[str, Any]) -> Any:
    config = hf.LlamaConfig(**sizes)
    with no_init_weights():
        model = hf.LlamaForCausalLM(config).eval()
    model.tie_weights()
    # Drawing a billion numbers would take longer than the race.
    numbers = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0)) * 0.02
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(numbers)) if weight.dim() == 2 else ():
            part.copy_(numbers[: len(part)])
    return model


def prompts(batch: int, length: int) -> torch.Tensor:
    return torch.randint(10, 30000, (batch, length), generator=torch.Generator().manual_seed(length))


def passages(count: int = 16, length: int = 256) -> torch.Tensor:
    """Spread evenly over the language reference that comes with Python."""
    topics = pydoc_data.topics.topics
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = hf.AutoTokenizer.from_pretrained(CHECKPOINT)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[:: len(rows) // count][:count]


def perplexity(logits_of: Any) -> float:
    losses = [torch.nn.functional.cross_entropy(logits_of(row)[:-1], row[1:]) for row in passages()]
    return torch.stack(losses).mean().exp().item()


def gguf_file(name: str, form: str) -> Path:
    """Quantised by llama.cpp itself, with its own choice for each tensor, from the same weights."""
    import llama_cpp

    source, path = FOLDER / f"{name}-F32.gguf", FOLDER / f"{name}-{PEER_FORMATS[form]}.gguf"
    unfinished = path.with_suffix(".part")
    if not path.exists():
        if not source.exists():
            _write_gguf(load(name), unfinished)
            unfinished.rename(source)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{PEER_FORMATS[form]}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(settings)) != 0:
            raise RuntimeError(f"llama.cpp could not quantise {source}")
        unfinished.rename(path)
    return path


def _write_gguf(model: Any, path: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not a head's halves.
            weight = weight.view(-1, 2, config.head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
