"""One engine with one model in one format: `python -m bench.language.generation_worker ENGINE MODEL FORMAT THREADS`."""

import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.language import models
from bench.process import serve

PLAIN = {"eos_token_id": None, "share_prefixes": False, "prompt_lookup_num_tokens": 0}


class Arrival(NamedTuple):
    seconds: float
    prompt: list[int]
    new_tokens: int


def arrivals(count: int) -> list[Arrival]:
    """Prompts of 16 to 256 tokens and replies of 32 to 128, 50 ms apart on average."""
    draw = random.Random(0)
    times = itertools.accumulate(draw.expovariate(20) for _ in range(count))
    return [
        Arrival(seconds, models.prompts(1, draw.randint(16, 256))[0].tolist(), draw.randint(32, 128))
        for seconds in times
    ]


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Fusee:
    def __init__(self, name: str, form: str, threads: int) -> None:
        import fusee

        torch.set_num_threads(threads)
        self._fusee, self._model = fusee, models.load(name)
        self._options: dict[str, Any] = {"quantize": form, "fallback": False}
        self._name, self._turns = name, iter(models.prompts(1000, 64))
        self._engine: Any = None
        self._weights = sum(weight.numel() for weight in self._model.parameters())

    def _generate(self, prompts: torch.Tensor, tokens: int, streamer: Any = None, **settings: Any) -> torch.Tensor:
        """Unless `settings` say otherwise, it does all the work that llama.cpp does."""
        settings = PLAIN | {"streamer": streamer} | settings
        return self._fusee.generate(self._model, prompts, tokens, **settings, **self._options)

    def later_turn(self, context: int, added: int) -> float:
        chat = models.prompts(1, context)
        self._generate(chat, 1, share_prefixes=True)
        chat = torch.cat([chat, next(self._turns)[None, :added]], 1)
        start = time.perf_counter()
        self._generate(chat, 1, share_prefixes=True)
        return added / (time.perf_counter() - start)

    def serve(self, count: int) -> float:
        self._engine = self._engine or self._fusee.Engine(self._model, **self._options)
        engine, requests = self._engine, arrivals(count)

        def ask(request: Arrival) -> int:
            time.sleep(max(start + request.seconds - time.perf_counter(), 0))
            return len(engine.submit(request.prompt, max_new_tokens=request.new_tokens, **PLAIN).replies()[0])

        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            return sum(pool.map(ask, requests)) / (time.perf_counter() - start)

    def reply(self, task: str, speculates: bool) -> float:
        clock, prompt = Clock(), models.chat_prompt(self._name, task)
        self._generate(prompt, 128, clock, prompt_lookup_num_tokens=None if speculates else 0)
        return 127 / (clock.times[-1] - clock.times[1])

    def prompt(self, length: int) -> float:
        prompts = models.prompts(1, length)
        start = time.perf_counter()
        self._generate(prompts, 1)
        return length / (time.perf_counter() - start)

    def decode(self, batch: int, context: int, steps: int) -> float:
        clock = Clock()
        self._generate(models.prompts(batch, context), steps + 1, clock)
        return batch * steps / (clock.times[-1] - clock.times[1])

    def export(self, path: str) -> None:
        # A fresh model, as this one may have released its weights.
        self._fusee.export(models.load(self._name), path=path, task="generate", quantize=self._options["quantize"])

    def memory(self) -> dict[str, float]:
        self._generate(models.prompts(1, 16), 2)
        before = resident_megabytes()
        full = sum(weight.nbytes for weight in self._model.parameters())
        left = full - self._fusee.release_weights(self._model) + self._fusee.counters()["packed_bytes"]
        return {"bits": 8 * left / self._weights, "before": before, "after": resident_megabytes()}


class LlamaCpp:
    """Through its C interface, with what `llama-bench` does: no sampling, and logits for the last token alone."""

    def __init__(self, name: str, form: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        torch.set_num_threads(1)
        self._api, self._threads, self._flash_attention = llama_cpp, threads, flash_attention
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(models.gguf_file(name, form)), llama_cpp.llama_model_default_params()
        )
        self._batch = llama_cpp.llama_batch_init(4096, 0, 1)
        self._contexts: dict[tuple[int, int, bool], Any] = {}
        self._filled: set[tuple[int, int]] = set()

    def _context(self, batch: int, length: int, is_unified: bool = False) -> Any:
        if (key := (batch, length, is_unified)) not in self._contexts:
            settings = self._api.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max = batch * length, 4096, batch
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type, settings.kv_unified = int(self._flash_attention), is_unified
            self._contexts[key] = self._api.llama_init_from_model(self._model, settings)
        return self._contexts[key]

    def _run(self, context: Any, rows: list[list[int]], start: int) -> float:
        return self._run_parts(context, {sequence: (start, row) for sequence, row in enumerate(rows)})

    def _run_parts(self, context: Any, parts: dict[int, tuple[int, list[int]]]) -> float:
        """Each sequence reads its tokens from a position on. Returns the seconds that llama.cpp took."""
        batch, place = self._batch, 0
        for sequence, (start, row) in parts.items():
            for offset, token in enumerate(row):
                batch.token[place], batch.pos[place], batch.n_seq_id[place] = token, start + offset, 1
                batch.seq_id[place][0], batch.logits[place] = sequence, offset == len(row) - 1
                place += 1
        batch.n_tokens = place
        began = time.perf_counter()
        if self._api.llama_decode(context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        self._api.llama_synchronize(context)
        return time.perf_counter() - began

    def _forget(self, context: Any, start: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(context), -1, start, -1)

    def prompt(self, length: int) -> float:
        context = self._context(1, length)
        self._forget(context, 0)
        return length / self._run(context, models.prompts(1, length).tolist(), 0)

    def decode(self, batch: int, context: int, steps: int) -> float:
        state = self._context(batch, context + steps)
        if (batch, context) not in self._filled:
            self._filled.add((batch, context))
            self._run(state, models.prompts(batch, context).tolist(), 0)
        self._forget(state, context)
        columns = models.prompts(batch, steps).split(1, dim=1)
        return (
            batch
            * steps
            / sum(self._run(state, column.tolist(), context + step) for step, column in enumerate(columns))
        )

    def later_turn(self, context: int, added: int) -> float:
        state = self._context(1, context + added)
        if (1, context) not in self._filled:
            self._filled.add((1, context))
            self._run(state, models.prompts(1, context).tolist(), 0)
        self._forget(state, context)
        return added / self._run(state, models.prompts(1, added).tolist(), context)

    def serve(self, count: int) -> float:
        """As its server does, each batch has a token of every running request, and the prompts that have arrived.

        The clock counts only its own time and that of waiting. It is given the better of its two kinds of cache.
        """
        return max(self._serve(arrivals(count), self._context(count, 512, is_unified)) for is_unified in (False, True))

    def _serve(self, requests: list[Arrival], state: Any) -> float:
        self._forget(state, 0)
        waiting, running, now = dict(enumerate(requests)), dict[int, int](), 0.0
        while waiting or running:
            now = now if running else max(now, min(request.seconds for request in waiting.values()))
            parts = {sequence: (position, [100 + position]) for sequence, position in running.items()}
            for sequence in [sequence for sequence, request in waiting.items() if request.seconds <= now]:
                parts[sequence] = 0, waiting.pop(sequence).prompt
            now += self._run_parts(state, parts)
            running = {sequence: start + len(row) for sequence, (start, row) in parts.items()}
            for sequence, position in list(running.items()):
                if position == len(requests[sequence].prompt) + requests[sequence].new_tokens - 1:
                    self._api.llama_memory_seq_rm(self._api.llama_get_memory(state), sequence, -1, -1)
                    del running[sequence]
        return sum(request.new_tokens for request in requests) / now

    def memory(self) -> dict[str, float]:
        return {"bits": 8 * self._api.llama_model_size(self._model) / self._api.llama_model_n_params(self._model)}


def make_engine(engine: str, name: str, form: str, threads: str) -> object:
    return (
        Fusee(name, form, int(threads))
        if engine == "fusee"
        else LlamaCpp(name, form, int(threads), engine.endswith("flash"))
    )


if __name__ == "__main__":
    serve(lambda: make_engine(*sys.argv[1:]))
