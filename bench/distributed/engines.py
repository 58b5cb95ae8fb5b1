"""Greedy generation from one sharded model, by eager, Inductor and Fusee."""

import time
from typing import Any

import torch
import transformers as hf

import fusee
from bench.language.generation_worker import Clock

# The new tokens, and the seconds for the prompt and for each later token.
Outcome = tuple[list[int], float, float]


def _outcome(tokens: list[int], times: list[float]) -> Outcome:
    return tokens, times[1] - times[0], (times[-1] - times[1]) / max(len(tokens) - 1, 1)


class PyTorch:
    """A bare loop, which spares it the cost of `model.generate`. Inductor gets a static cache, and fixed sizes."""

    def __init__(self, model: Any, compiles: bool) -> None:
        self._model, self._compiles = model, compiles
        self._forward = torch.compile(model.forward, dynamic=False, fullgraph=True) if compiles else model.forward
        self._caches: dict[int, Any] = {}

    def _cache(self, length: int) -> Any:
        config = self._model.config
        if not self._compiles:
            return hf.DynamicCache(config=config)
        if length not in self._caches:
            self._caches[length] = cache = hf.StaticCache(config=config, max_cache_len=length)
            heads = config.num_key_value_heads // torch.distributed.get_world_size()
            cache.early_initialization(1, heads, config.head_dim, self._model.dtype, self._model.device)
        self._caches[length].reset()
        return self._caches[length]

    def __call__(self, prompt: torch.Tensor, count: int) -> Outcome:
        cache, tokens, following = self._cache(prompt.shape[1] + count), [], prompt
        times = [time.perf_counter()]
        for _ in range(count):
            logits = self._forward(input_ids=following, cache=cache, logits_to_keep=1).logits
            following = logits[:, -1].argmax(-1, keepdim=True)
            tokens.append(int(following))
            times.append(time.perf_counter())
        return _outcome(tokens, times)


class Fusee:
    def __init__(self, model: Any, **options: Any) -> None:
        self._model = model
        self._options: dict[str, Any] = options | {"fallback": False, "eos_token_id": None}
        # The peers read each prompt whole, and take a step for each token.
        self._options |= {"share_prefixes": False, "prompt_lookup_num_tokens": 0}

    def __call__(self, prompt: torch.Tensor, count: int) -> Outcome:
        clock, start = Clock(), time.perf_counter()
        tokens = fusee.generate(self._model, prompt, count, streamer=clock, **self._options)
        return _outcome(tokens[0, prompt.shape[1] :].tolist(), [start, *clock.times[1:]])
