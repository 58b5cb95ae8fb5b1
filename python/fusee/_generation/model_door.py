"""`fusee.Engine` over one of transformers' models."""

from typing import Any

import torch

from fusee import _native
from fusee._core.options import OPTION_NAMES
from fusee._generation.architecture import Architecture
from fusee._generation.generator import Generator, unwrapped
from fusee._generation.jobs import Job
from fusee._generation.refusing import refusing
from fusee._generation.session import Session
from fusee._generation.steps import BATCH, PREFILL, SINGLE
from fusee._generation.whisper import is_whisper

# A request gives tokens, and has no result in transformers' form.
_ONLY_FOR_GENERATE = ("return_dict_in_generate", "assistant_model", "attention_mask", "inputs_embeds", "streamer")


class ModelDoor:
    def __init__(self, model: Any, limits: _native.EngineLimits, options: dict[str, Any]) -> None:
        if unknown := options.keys() - set(OPTION_NAMES):
            raise TypeError(f"fusee.Engine has no option {min(unknown)!r}. Settings go to `submit`.")
        self._model, parsed = unwrapped(model, options)
        if is_whisper(self._model):
            raise TypeError("fusee.Engine takes requests of tokens. For Whisper, use fusee.generate.")
        with refusing(), torch.no_grad():
            steps = Generator.of(self._model, parsed).steps(Architecture(self._model), PREFILL)
            for sizes in (PREFILL, SINGLE, BATCH):
                steps.warm_up(*sizes)
        self.session = Session(steps, limits)
        self.engine = self.session.engine

    def submit(self, token_ids: list[int], settings: dict[str, Any]) -> _native.EngineRequest:
        if refused := settings.keys() & {*_ONLY_FOR_GENERATE, *OPTION_NAMES}:
            raise TypeError(f"fusee: a request cannot have {min(refused)!r}.")
        tokens, architecture = torch.tensor([token_ids], device="cpu"), self.session.steps.architecture
        with refusing():
            if Architecture(self._model).facts != architecture.facts:
                raise RuntimeError("fusee: the model's config, dtype or device has changed. Make a new Engine.")
            job = Job.of(self._model, architecture, tokens, torch.ones_like(tokens), settings)
            job.native.fit_to_context(self.engine)
            architecture.check_length(job.native.longest, job.settings.values)
            self.session.check_weights(reads_contents=job.native.shares_prefixes)
            return job.submit_to(self.session)
