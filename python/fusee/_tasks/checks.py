"""Runs a new file as its users will, from text on, and compares it with the model in eager."""

from typing import Any

import numpy as np
import torch

from fusee import _native
from fusee._text.encoder import Encoder
from fusee._text.generator import TextGenerator
from fusee._text.task_file import Refusal, TaskFile

_TEXTS = [
    "What is the capital of France?",
    "  Crème brûlée at the CAFÉ, 東京 🙂\n",
    "The ferry leaves the north pier at seven each morning, and returns before dark. " * 60,
]
_NEW_TOKENS = 16


def difference_from_eager(file: TaskFile, model: Any, tokenizer: Any) -> float | None:
    """The largest distance of a vector or a score, or the mean one of the tokens' probabilities: from 0 to 2.

    It is None if the file has no target that this machine can run.
    """
    try:
        loaded = TextGenerator(file) if file.task["name"] == "generate" else Encoder(file)
    except _native.Unsupported:
        return None
    if isinstance(loaded, TextGenerator):
        return _difference_in_reply(loaded, model, tokenizer)
    return _difference_in_results(loaded, model)


def _difference_in_results(encoder: Encoder, model: Any) -> float:
    _check_rows(encoder, model)
    if encoder.file.task["name"] == "embed":
        got, want = encoder.run(encoder.rows_of(_TEXTS)), model.encode(_TEXTS, show_progress_bar=False)
        return float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())
    got = encoder.run(encoder.rows_of_pairs(_TEXTS[0], _TEXTS))
    want = model.predict([(_TEXTS[0], text) for text in _TEXTS], show_progress_bar=False)
    return float(np.abs(got - want).max() / max(np.abs(want).max(), 1))


def _check_rows(encoder: Encoder, model: Any) -> None:
    """Rounded weights could hide other tokens."""
    task = encoder.file.task
    texts, prompts = [*_TEXTS, "so " * min(task["max_tokens"], 1 << 16)], task["prompts"]
    if task["name"] == "rerank":
        prompt, pairs = prompts.get(task["default_prompt"]), [(texts[0], text) for text in texts]
        cases = [(encoder.rows_of_pairs(texts[0], texts), model.preprocess(pairs, prompt))]
    else:
        cases = [(encoder.rows_of(texts), model.preprocess(texts, prompts.get(task["default_prompt"])))]
        cases += [(encoder.rows_of(texts, x), model.preprocess(texts, prompts[x], task=x)) for x in prompts]
    for rows, want in cases:
        kept = [ids[mask != 0].tolist() for ids, mask in zip(want["input_ids"], want["attention_mask"], strict=True)]
        if [row.tokens for row in rows] != kept:
            raise _native.Unsupported(
                "fusee: this model does more to its texts than a file can, which is to add a prompt and cut them to "
                "max_seq_length. It may have a chat template, processing_kwargs, or other lengths for queries."
            )


@torch.no_grad()
def _difference_in_reply(generator: TextGenerator, model: Any, tokenizer: Any) -> float:
    text = " ".join(_TEXTS[:2])[: generator.file.task["max_tokens"] // 2]
    if generator.file.chat_template:
        messages = [{"role": "user", "content": text}]
        try:
            prompt = generator.tokens_of_chat(messages)
        except Refusal:
            messages.insert(0, {"role": "system", "content": "Be brief."})
            prompt = generator.tokens_of_chat(messages)
        want = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompt, want = generator.tokens_of_text(text), tokenizer(text)["input_ids"]
    if prompt != want:
        raise RuntimeError("fusee: the file's tokeniser or chat template gives other tokens than transformers' does.")
    count = min(_NEW_TOKENS, generator.file.task["max_tokens"] - len(prompt))
    job = generator.job(
        prompt, count, {"do_sample": False, "num_beams": 1, "eos_token_id": None, "log_probabilities": True}
    )
    (reply,) = generator.engine.results(generator.engine.submit(job))
    logits = model(torch.tensor([reply.tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    eager = logits.float().softmax(1)[range(len(logits)), reply.added]
    got = torch.tensor(reply.log_probabilities).exp()
    return float((2 * (got - eager).abs() / (got + eager)).mean())
