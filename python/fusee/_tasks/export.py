"""`fusee.export(task=...)`."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fusee._files.export import Extras, checked_destination
from fusee._files.generation_export import export_for_generation, settings_for_file
from fusee._generation.architecture import Architecture
from fusee._generation.generator import unwrapped
from fusee._generation.refusing import refusing
from fusee._tasks import encoders

TASKS = ("generate", "embed", "rerank")
# For a model that names no context, such as a recurrent one.
_MOST_TOKENS = 1 << 16
# A larger difference from eager is a fault. Rounding to 4 bits leaves about a third of the second.
_MOST_DIFFERENCE_IF_EXACT, _MOST_DIFFERENCE_IF_ROUNDED = 2e-3, 0.9


def export_task(
    model: Any,
    tokenizer: Any,
    task: str,
    path: Any,
    options: dict[str, Any],
    show: Callable[[str], None] = lambda _: None,
) -> float | None:
    """Returns the file's difference from eager, or None if it has no tokeniser or cannot run here."""
    if task not in TASKS:
        raise ValueError(f"fusee.export has no task {task!r}. There are {', '.join(map(repr, TASKS))}.")
    destination = checked_destination(path)
    if task == "generate" and tokenizer is None:
        export_for_generation(model, path, options, Extras(show=show))
        return None
    if task != "generate" and tokenizer is not None:
        raise TypeError(f"fusee: the task {task!r} takes the model's own tokeniser. Leave out `tokenizer`.")
    if "examples" in options:
        raise TypeError("fusee.export takes no examples with a task.")
    described = {"name": task} | (
        _generation(model, tokenizer, options) if task == "generate" else encoders.describe(model, task)
    )
    extras = Extras(
        attachments=_attachments(described, tokenizer if task == "generate" else model.tokenizer), show=show
    )
    # What was at the path stays there unless the new file passes its check.
    with tempfile.TemporaryDirectory(prefix=".fusee-", dir=destination.parent) as scratch:
        unchecked = Path(scratch, destination.name)
        if task == "generate":
            export_for_generation(model, unchecked, options, extras)
        else:
            encoders.export_encoder(model, described, unchecked, options, extras)
        show("checking against eager")
        difference = _check(unchecked, model, tokenizer, options.get("quantize") is not None)
        os.replace(unchecked, destination)
    return difference


def _generation(model: Any, tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    model = unwrapped(model, options)[0]
    with refusing():
        architecture, settings = Architecture(model), settings_for_file(model, options).values
    return {
        "max_tokens": architecture.context or _MOST_TOKENS,
        "max_new_tokens": settings["max_new_tokens"],
        "max_length": settings["max_length"],
        "num_beams": settings["num_beams"],
        "vocabulary": architecture.vocabulary,
        "logit_count": architecture.logit_count,
        "stop_tokens": settings["eos_token_id"],
        "special_tokens": {
            name: x for name, x in getattr(tokenizer, "special_tokens_map", {}).items() if isinstance(x, str)
        },
    }


def _attachments(task: dict[str, Any], tokenizer: Any) -> dict[str, str]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"fusee: a file takes a tokeniser that the `tokenizers` library runs, not a {type(tokenizer).__name__}."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("fusee: the tokeniser has only special tokens. Its files may be missing.")
    texts = {"task.json": json.dumps(task), "tokenizer.json": tokenizer.backend_tokenizer.to_str()}
    if task["name"] == "generate" and tokenizer.chat_template:
        texts["chat_template.jinja"] = tokenizer.get_chat_template()
    return texts


def _check(path: Path, model: Any, tokenizer: Any, is_quantized: bool) -> float | None:
    from fusee._tasks.checks import difference_from_eager
    from fusee._text.task_file import TaskFile

    if (difference := difference_from_eager(TaskFile.read(path), model, tokenizer)) is None:
        return None
    is_exact = not is_quantized and all(weight.dtype == torch.float32 for weight in model.parameters())
    if not difference <= (_MOST_DIFFERENCE_IF_EXACT if is_exact else _MOST_DIFFERENCE_IF_ROUNDED):
        advice = " Quantise it less." if is_quantized else ""
        if tokenizer is None and model.tokenizer.padding_side == "left":
            advice = " It pads on the left, which may make eager's results depend on the batch."
        raise RuntimeError(f"fusee: the file differs from eager by {difference:.2g}, and so was not written.{advice}")
    return difference
