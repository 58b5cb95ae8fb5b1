"""`fusee.generate`: one job for an engine that stays with the model, and its result in transformers' form."""

import contextlib
from typing import Any

import torch
from transformers import generation

from fusee import _native
from fusee._core.options import OPTION_NAMES, Options
from fusee._generation.architecture import Architecture, base_model
from fusee._generation.generator import Generator, unwrapped
from fusee._generation.jobs import Job
from fusee._generation.refusing import refusing
from fusee._generation.session import Session
from fusee._generation.whisper import is_whisper, transcribe

# Reading live weights to see that they have not changed takes as long as a few steps. Shorter jobs do without.
_SHORTEST_TO_KEEP = 64


def generate(model: Any, input_ids: Any, attention_mask: torch.Tensor | None, keywords: dict[str, Any]) -> Any:
    model, options = unwrapped(model, keywords)
    keywords = {name: value for name, value in keywords.items() if name not in OPTION_NAMES}
    if "log_probabilities" in keywords:
        raise TypeError("fusee.generate gives log-probabilities through return_dict_in_generate and output_logits.")
    if not is_whisper(model):
        return _generate(model, options, input_ids, attention_mask, keywords)
    features = keywords.pop("input_features", input_ids)
    return transcribe(
        base_model(model), features, attention_mask, keywords, lambda x, own: _generate(model, options, x, None, own)
    )


def _generate(model: Any, options: Options, input_ids: Any, attention_mask: Any, keywords: dict[str, Any]) -> Any:
    streamer, assistant = keywords.get("streamer"), keywords.pop("assistant_model", None)
    with contextlib.ExitStack() as stack:
        if streamer is not None:
            stack.callback(streamer.end)
        stack.enter_context(refusing())
        architecture = Architecture(model)
        job = Job.of(model, architecture, input_ids, attention_mask, keywords)
        architecture.check_length(job.native.longest, job.settings.values)
        job.native.shares_prefixes &= options.freezes or job.native.longest >= _SHORTEST_TO_KEEP
        rows, length = job.prompts.shape
        sizes = (1, length) if length > 1 and job.embeddings is None else (rows, 1)
        session = stack.enter_context(_session(model, architecture, options, sizes, job.native.shares_prefixes))
        if assistant is not None:
            job.native.draft_with(stack.enter_context(_assistants_session(assistant, options, length)).engine)
        if streamer is not None:
            streamer.put(job.prompts[:, job.hooks.placeholders :])
        results = session.engine.results(job.submit_to(session))
    return _output(results, job)


@contextlib.contextmanager
def _session(model: Any, architecture: Architecture, options: Options, sizes: Any, shares_prefixes: bool) -> Any:
    generator = Generator.of(model, options)
    with generator.session(generator.steps(architecture, sizes)) as session:
        session.check_weights(reads_contents=shares_prefixes)
        yield session


def _assistants_session(assistant: Any, options: Options, length: int) -> contextlib.AbstractContextManager[Session]:
    """Its guesses are checked, so keys from other weights could only make them worse."""
    shared = {name: getattr(options, name) for name in ("device", "fallback", "freeze", "quantize", "cache", "mode")}
    model, own = unwrapped(assistant, shared)
    architecture = Architecture(model)
    if architecture.has_encoder:
        raise ValueError("fusee.generate: assistant_model must be a causal model.")
    return _session(model, architecture, own, (1, length), shares_prefixes=False)


def _padded(rows: list[list[int]], filler: int, device: Any) -> torch.Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + [filler] * (longest - len(row)) for row in rows], dtype=torch.int64, device=device)


def _output(results: list[_native.SearchResult], job: Job) -> Any:
    values, hooks, device = job.settings.values, job.hooks, job.hooks.device
    # Only beams differ in length. transformers takes a pad_token_id of 0 for none there.
    filler = next(filter(None, values["pad_token_id"]), values["eos_token_id"][0]) if values["eos_token_id"] else -1
    sequences = _padded([result.tokens[hooks.placeholders :] for result in results], filler, device)
    if not values["return_dict_in_generate"]:
        return sequences
    fields = {"sequences": sequences, "scores": hooks.scores and tuple(hooks.scores)}
    fields["logits"] = hooks.logits and tuple(hooks.logits)
    if job.settings.has_beams:
        fields["beam_indices"] = _padded([result.rows for result in results], -1, device).int()
        if hooks.scores:
            fields["sequences_scores"] = torch.tensor([x.score for x in results], dtype=torch.float32, device=device)
    kind = f"Generate{'Beam' * job.settings.has_beams}{'EncoderDecoder' if job.sources else 'DecoderOnly'}Output"
    return getattr(generation, kind)(**fields)
