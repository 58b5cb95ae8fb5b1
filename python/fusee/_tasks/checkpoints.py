"""Loads a model from the hub or from a folder, as what it was made for."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.utils import cached_file

from fusee import _native


def load_checkpoint(name: str, task: str | None, trusts_code: bool, is_quiet: bool) -> tuple[str, Any, Any]:
    """Its task, the model in fp32, and the tokeniser unless the model has its own."""
    if is_quiet:
        hf.logging.disable_progress_bar()
        hf.logging.set_verbosity_error()
        logging.disable(logging.WARNING)
    try:
        task = task or _task_of(name)
        model, tokenizer = (
            _causal(name, trusts_code) if task == "generate" else (_encoder(name, task, trusts_code), None)
        )
        return task, model.eval(), tokenizer
    except (_native.Unsupported, ImportError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _native.Unsupported(
                f"{name} comes with code of its own. To run it, pass --trust-remote-code."
            ) from error
        reason = " ".join(str(error).split())[:400]
        raise FileNotFoundError(f"cannot load {name}, as a folder or from the Hugging Face hub: {reason}") from error


def _causal(name: str, trusts_code: bool) -> tuple[Any, Any]:
    # The model's own loader drops this file in silence if it cannot read it.
    if _read(name, "generation_config.json"):
        hf.GenerationConfig.from_pretrained(name)
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=trusts_code, output_loading_info=True
    )
    _refuse_missing(report["missing_keys"], "generate")
    return model, hf.AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_code)


def _encoder(name: str, task: str, trusts_code: bool) -> Any:
    import sentence_transformers as st

    kind = st.SentenceTransformer if task == "embed" else st.CrossEncoder
    model = kind(name, device="cpu", trust_remote_code=trusts_code, model_kwargs={"dtype": torch.float32})
    if (inner := getattr(model[0], "auto_model", None)) is not None:
        # sentence-transformers keeps the report of the first loading to itself.
        modules = _read(name, "modules.json")
        _, report = type(inner).from_pretrained(
            name, subfolder=modules[0]["path"] if modules else "", config=inner.config, output_loading_info=True
        )
        # Only a classifier reads BERT's pooler.
        _refuse_missing([key for key in report["missing_keys"] if not key.startswith("pooler.")], task)
    return model


def _refuse_missing(keys: Collection[str], task: str) -> None:
    """transformers fills them with random numbers."""
    if keys:
        raise ValueError(f"it lacks weights that it needs to {task}: {', '.join(sorted(keys)[:5])}.")


def _read(name: str, file: str) -> Any:
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    try:
        return json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ValueError(f"{file} is no JSON: {error}.") from None


def _task_of(name: str) -> str:
    if not (config := _read(name, "config.json")) and not _read(name, "modules.json"):
        raise FileNotFoundError("No such file or model, or the hub cannot be reached.")
    classes = " ".join(config.get("architectures") or ())
    if (
        "ForSequenceClassification" in classes
        or _read(name, "config_sentence_transformers.json").get("model_type") == "CrossEncoder"
    ):
        return "rerank"
    if _read(name, "modules.json"):
        return "embed"
    if "ForCausalLM" in classes or "LMHeadModel" in classes:
        return "generate"
    raise _native.Unsupported(
        f"{name} is a {classes or 'model of no known class'}, and no causal model, sentence-transformer or "
        "cross-encoder. Name its --task, or build it from a .pt2 archive."
    )
