"""A fresh process that starts a model under one compiler: `python -m bench.language.start_worker ENGINE THREADS`."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.process import serve


class Small(torch.nn.Module):
    """So little arithmetic that a call is all overhead."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers: Any = torch.nn.ModuleList(torch.nn.LayerNorm(8) for _ in range(layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x * layer.weight + layer.bias
        return x


class Starter:
    def __init__(self, engine: str, threads: str) -> None:
        torch.set_num_threads(int(threads))
        torch.set_grad_enabled(False)
        self._engine = engine
        self._small: dict[int, Callable[..., Any]] = {}

    def _compile(self, model: torch.nn.Module, dynamic_dims: Any = None) -> Callable[..., Any]:
        if self._engine != "fusee.compile":
            return torch.compile(model, backend=self._engine, dynamic=bool(dynamic_dims) or None)
        import fusee

        return fusee.compile(model, dynamic_dims=dynamic_dims, fallback=False)

    def first_call(self, name: str) -> float:
        """Seconds from the loaded model to its first result, for any batch and length, with the compiler's imports."""
        import transformers as hf

        from bench.language import models

        model = hf.BertModel(hf.BertConfig()).eval() if name == "bert" else models.load(name)
        tokens = models.prompts(2, 16)
        tensors = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        expected = model(**tensors, use_cache=False)[0]
        start = time.perf_counter()
        result = self._compile(model, dict.fromkeys(tensors, (0, 1)))(**tensors, use_cache=False)[0]
        seconds = time.perf_counter() - start
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        return seconds

    def start(self) -> dict[str, float]:
        """From the loaded model to its first result, with the compiler's imports, less one later call."""
        from bench.language import models

        model, tokens = models.load("smollm2"), models.prompts(2, 16)
        expected = model(tokens, use_cache=False).logits
        times = [time.perf_counter()]
        compiled = self._compile(model)
        for _ in range(2):
            logits = compiled(tokens, use_cache=False).logits
            times.append(time.perf_counter())
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        kernels = sys.modules["fusee"].counters()["kernels_compiled"] if "fusee" in sys.modules else 0
        return {"seconds": (times[1] - times[0]) - (times[2] - times[1]), "kernels": kernels}

    def call(self, layers: int) -> float:
        """Microseconds."""
        if layers not in self._small:
            self._small[layers] = self._compile(Small(layers))
        compiled, x, times = self._small[layers], torch.randn(2, 8), []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(1000):
                compiled(x)
            times.append(1e3 * (time.perf_counter() - start))
        return statistics.median(times)


if __name__ == "__main__":
    serve(lambda: Starter(*sys.argv[1:]))
