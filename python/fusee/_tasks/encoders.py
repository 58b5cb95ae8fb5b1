"""Exports a `SentenceTransformer` with its pooling, or a `CrossEncoder` with its activation."""

from typing import Any

import torch

from fusee._files.export import Extras, export

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CLASSES = {"embed": "SentenceTransformer", "rerank": "CrossEncoder"}


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> torch.Tensor:
        given = zip(_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)
        results = self.model({name: x for name, x in given if x is not None} | {"modality": "text"})
        if self._task == "embed":
            return results["sentence_embedding"][:, : self.model.truncate_dim].float()
        return self.model.activation_fn(results["scores"].float()).flatten()


def describe(model: Any, task: str) -> dict[str, Any]:
    """For `task.json`."""
    if not any(kind.__name__ == _CLASSES[task] for kind in type(model).__mro__):
        raise TypeError(f"fusee: the task {task!r} takes a {_CLASSES[task]}, not a {type(model).__name__}.")
    if task == "rerank" and model.num_labels != 1:
        raise ValueError(f"fusee: to rerank, a model must give one score, but this one has {model.num_labels} labels.")
    if any(type(module).__name__ == "Router" for module in model.modules()):
        raise ValueError("fusee: this model has a Router, but a file takes all texts one way. Export each way alone.")
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if any(prompts.values()) and not all(getattr(module, "include_prompt", True) for module in model.modules()):
        raise ValueError("fusee: this model leaves its prompts out of the pooling, which a file cannot do.")
    if not hasattr(tokenizer := model.tokenizer, "truncation_side"):
        raise TypeError(f"fusee: a file takes a model that starts with a Transformer, not a {type(model[0]).__name__}.")
    if tokenizer.pad_token_id is None:
        raise ValueError("fusee: the model's tokeniser has no pad_token, which batches need.")
    return {
        "max_tokens": model.max_seq_length,
        "truncation_side": tokenizer.truncation_side,
        "vocabulary": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        # A single text is all of the first segment.
        "inputs": [*_INPUTS[: 3 if task == "rerank" and _INPUTS[2] in tokenizer.model_input_names else 2]],
        "prompts": prompts,
        "default_prompt": model.default_prompt_name,
    } | ({"dimensions": model.get_embedding_dimension()} if task == "embed" else {})


def export_encoder(model: Any, task: dict[str, Any], path: Any, options: dict[str, Any], extras: Extras) -> None:
    # Schedules follow the example's sizes.
    ones = torch.ones(8, min(64, task["max_tokens"]), dtype=torch.int64)
    inputs = {name: ones * (name != "token_type_ids") for name in task["inputs"]}
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=task["max_tokens"])}
    own = {"freeze": True} | options | {"keep_exact": [f"model.{name}" for name in options.get("keep_exact", ())]}
    export(_Encoder(model.eval(), task["name"]), (), inputs, path, dict.fromkeys(inputs, sizes), own, extras)
