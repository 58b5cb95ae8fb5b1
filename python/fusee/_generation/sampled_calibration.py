"""The calibration that `fusee.generate` makes for 4-bit weights, on text that the model samples itself."""

import pickle
import time
import warnings
from typing import Any

import torch

from fusee import _native
from fusee._core.options import Options
from fusee._execute.calibrating import Observer
from fusee._execute.compiled_program import HOST_VERSION
from fusee._generation.architecture import Architecture
from fusee._generation.hooks import Hooks
from fusee._generation.layout import Layout
from fusee._generation.session import Session
from fusee._generation.settings import Settings
from fusee._generation.steps import Steps

# On SmolLM2, 128 tokens calibrate as well as 2,048. Each step reads all weights, so a batch costs little more than one.
BATCH = 8
MOST_STEPS = 32


def can_sample(model: Any, options: Options) -> bool:
    """Weights that are released or quantised already are of other classes. Ranks may share a model in any way."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_wanted = options.quantize == "int4" and options.passes.get("rescale_channels", True)
    is_plain = all(type(x) is torch.nn.Parameter and x.is_cpu for x in model.parameters())
    is_plain = is_plain and not getattr(model.config, "is_encoder_decoder", False)
    return is_wanted and is_plain and options.device in (None, "cpu") and not has_ranks


def sampled_calibration(
    model: Any, architecture: Architecture, layout: Layout, options: Options
) -> _native.Calibration:
    steps = min(MOST_STEPS, architecture.context or MOST_STEPS)
    key = _key(model, options) if options.cache and _native.has_cache() else None
    if key and (stored := _native.load_from_cache(key)):
        return pickle.loads(stored)
    began, observer = time.perf_counter(), Observer(options, measures=False)
    observer.calibrator.begin_example("the text that the model sampled for its calibration")
    try:
        _sample(Steps.settled(model, architecture, layout, observer.exact_options, (BATCH, 1)), steps)
    except (ValueError, IndexError, _native.Unsupported) as error:
        # Nobody asked for these calls, and the user's own may well work.
        warnings.warn(f"fusee: the weights are quantised without calibration, which failed: {error}", stacklevel=1)
        return _native.Calibration()
    result = observer.finish()
    _native.count("sampled_calibrations", 1)
    _native.log(f"calibrated on {BATCH * steps} sampled tokens in {time.perf_counter() - began:.1f} s")
    if key:
        _native.store_in_cache(key, pickle.dumps(result))
    return result


def _sample(steps: Steps, count: int) -> None:
    """Each sequence has the token that begins a text, if there is one, and then a random one, so that they differ."""
    vocabulary, first = (
        steps.architecture.vocabulary,
        getattr(steps.model.config.get_text_config(), "bos_token_id", None),
    )
    has_first = isinstance(first, int) and 0 <= first < vocabulary
    prompts = torch.randint(vocabulary, (BATCH, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    if has_first:
        prompts.fill_(first)  # type: ignore[arg-type]

    def process(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.nan_to_num() * (sequences.shape[1] > has_first)
        scores[:, vocabulary:] = -torch.inf
        return scores

    settings = Settings.of(None, None, {"max_new_tokens": count, "do_sample": True, "top_k": 0})
    job = settings.job(prompts, torch.ones_like(prompts, dtype=torch.bool), None, (), 0)
    job.set_hooks(Hooks(settings, "cpu", 0, processors=[process]))
    session = Session(steps, _native.EngineLimits())
    session.engine.results(session.engine.submit(job))


def _key(model: Any, options: Options) -> list[tuple[str, str]]:
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    contents = [
        (name, x.dtype, x.shape, _native.digest_of(x.detach().contiguous(), x.nbytes)) for name, x in tensors.items()
    ]
    return [
        ("calibration", f"{type(model).__qualname__} {model.config.to_json_string()}"),
        ("the modules", repr(model)),
        ("the weights", repr(contents)),
        ("the options", ascii((options.keep_exact, options.passes))),
        ("PyTorch's version", HOST_VERSION),
    ]
