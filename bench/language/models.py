"""The models, as transformers and as llama.cpp load them."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.initialization import no_init_weights

from bench.files import CACHE, completed

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = {"smollm2": CHECKPOINT, "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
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

PASSAGE = (
    "The ferry to the island leaves the north pier at seven each morning, and returns before dark. In winter the "
    "crossing takes almost two hours, becuase the captain has to steer around the sandbanks that storms have moved. "
    "Most passengers are farmers who bring cheese and wool to the market, though a few visitors come to watch the "
    "seals. Tickets are sold on board, and children under six travel for free. Bicycles must be left on the lower "
    "deck, where the crew ties them to the rail. If the wind is too strong, a red flag hangs from the harbour office, "
    "and all crossings are put off untill the next day. The timetable for the summer is printed in April, and can be "
    "picked up at the bakery or at the post office."
)
TASKS = {
    "quoting": f"Repeat this text word for word.\n\n{PASSAGE}",
    "editing": f"Correct the spelling in this text, and change nothing else.\n\n{PASSAGE}",
    "chat": "Why is the sky blue, and why are sunsets red? Explain it in detail.",
}


def load(name: str) -> Any:
    """In fp32. The largest has the sizes of Llama 3.2 1B, and seeded weights."""
    if name in CHECKPOINTS:
        return hf.AutoModelForCausalLM.from_pretrained(CHECKPOINTS[name], dtype=torch.float32).eval()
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


def chat_prompt(name: str, task: str) -> torch.Tensor:
    messages = [{"role": "user", "content": TASKS[task]}]
    tokenizer = hf.AutoTokenizer.from_pretrained(CHECKPOINTS[name])
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def gguf_file(name: str, form: str) -> Path:
    """Quantised by llama.cpp itself, with its own choice for each tensor, from the same weights."""
    source, path = FOLDER / f"{name}-F32.gguf", FOLDER / f"{name}-{PEER_FORMATS[form]}.gguf"
    if not path.exists():
        if not source.exists():
            with completed(source) as part:
                write_gguf(load(name), part)
        quantize_gguf(source, path, form)
    return path


def quantize_gguf(source: Path, path: Path, form: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{PEER_FORMATS[form]}")
    with completed(path) as part:
        if llama_cpp.llama_model_quantize(bytes(source), bytes(part), ctypes.byref(settings)) != 0:
            raise RuntimeError(f"llama.cpp could not quantise {source}")


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """Without a tokenizer, llama.cpp takes only token ids."""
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
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        specials = set(tokenizer.all_special_ids)
        kinds = [gguf.TokenType.CONTROL if x in specials else gguf.TokenType.NORMAL for x in range(config.vocab_size)]
        writer.add_token_types(kinds)
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
    for name, weight in gguf_weights(model).items():
        writer.add_tensor(name, in_gguf_order(model, name, weight).reshape(weight.shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_weights(model: Any) -> dict[str, torch.Tensor]:
    """The parameters, under llama.cpp's names."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {names.get_name(name, try_suffixes=(".weight",)): weight for name, weight in model.named_parameters()}


def in_gguf_order(model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
    """A view of the weight. llama.cpp rotates neighbours, not a head's halves."""
    if "attn_q" in name or "attn_k" in name:
        return weight.detach().view(-1, 2, model.config.head_dim // 2, weight.shape[1]).transpose(1, 2)
    return weight.detach()
