"""A small serving engine: requests of different lengths join and leave a running batch over a paged cache.

The engine's attention is an ordinary `torch.library` operator. Fusee cuts the model at it, compiles what lies between
once, and after the warm-up never compiles again. It serves transformers' causal models.
"""

import collections
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf

import fusee

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 16


@torch.library.custom_op("engine::paged_attention", mutates_args=())
def paged_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    pages: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    """Queries are [tokens, heads, size], and the caches [slots, heads, size].

    For each request, `pages` lists its pages, and `spans` has its numbers of new tokens and of all tokens.
    """
    results = []
    counts, lengths = spans.T.tolist()
    for own, table, length in zip(queries.split(counts), pages, lengths, strict=True):
        seen = torch.arange(length, device=queries.device)
        slots = table[seen // PAGE] * PAGE + seen % PAGE
        distance = seen[length - len(own) :, None] - seen
        visible = (distance >= 0) & (distance < (window or length))
        q, k, v = (x.transpose(0, 1) for x in (own, keys[slots], values[slots]))
        results.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(results).contiguous()


@paged_attention.register_fake
def _(queries: torch.Tensor, *_: Any) -> torch.Tensor:
    return queries.new_empty(queries.shape)


@dataclass
class Batch:
    """One step's work: all requests' new tokens, one after another."""

    positions: torch.Tensor
    slots: torch.Tensor
    pages: torch.Tensor
    spans: torch.Tensor
    # Where each request's last token is.
    lasts: torch.Tensor


def attend(
    layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: Any, *, batch: Batch, caches: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    """What transformers calls for attention. The writes to the cache are fused with what leads to them."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    keys, values = caches[layer.layer_idx]
    keys.index_copy_(0, batch.slots, k)
    values.index_copy_(0, batch.slots, v)
    scale, window = given.get("scaling") or q.shape[-1] ** -0.5, given.get("sliding_window") or 0
    return paged_attention(q.contiguous(), keys, values, batch.pages, batch.spans, scale, window)[None], None


hf.AttentionInterface.register("example_engine", attend)


@fusee.compile(splitting_ops=["engine::paged_attention"], compile_sizes=[1], capture_sizes=[1, 2, 4, 8, 16])
class Step(torch.nn.Module):
    def __init__(self, model: Any, page_count: int) -> None:
        super().__init__()
        model.set_attn_implementation("example_engine")
        self.model, config = model, model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape, like = (page_count * PAGE, heads, size), next(model.parameters())
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(config.num_hidden_layers)]

    def forward(self, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": batch.positions[None], "logits_to_keep": batch.lasts}
        return self.model(**inputs, use_cache=False, batch=batch, caches=self.caches).logits[0].argmax(-1)


@dataclass
class Request:
    tokens: list[int]
    most_new_tokens: int
    stop_token: int | None = None
    reply: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.tokens) + self.most_new_tokens) // PAGE)

    @property
    def is_done(self) -> bool:
        return len(self.reply) >= self.most_new_tokens or self.reply[-1:] == [self.stop_token]


class Engine:
    """It takes the model over: from here on, that attends through the engine's cache."""

    def __init__(self, model: Any, page_count: int = 64, most_requests: int = 4) -> None:
        self._step = Step(model, page_count)
        self._device = model.device
        self._page_count, self._most_requests = page_count, most_requests
        self._free_pages = list(range(page_count))
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []
        with torch.no_grad():
            fusee.warm_up(self._step, *self._prepare([Request([0] * 3, 1, pages=[0]), Request([0] * 2, 1, pages=[1])]))

    def add(self, request: Request) -> None:
        if not request.tokens or request.most_new_tokens < 1 or request.pages_needed > self._page_count:
            raise ValueError(
                f"a request needs a prompt, room for a token, and at most {self._page_count * PAGE} in all"
            )
        self._waiting.append(request)

    def run(self) -> Iterator[list[Request]]:
        """Yields, after each step, the requests that it has finished. More may be added in between."""
        while self._waiting or self._running:
            self._admit()
            with torch.no_grad():
                tokens = self._step(*self._prepare(self._running)).tolist()
            for request, token in zip(self._running, tokens, strict=True):
                request.cached = len(request.tokens) + len(request.reply)
                request.reply.append(token)
            finished = [request for request in self._running if request.is_done]
            self._running = [request for request in self._running if not request.is_done]
            for request in finished:
                self._free_pages += request.pages
            yield finished

    def _admit(self) -> None:
        """A request gets all its pages at once, so none has to be put back later."""
        while self._waiting and len(self._running) < self._most_requests:
            if self._waiting[0].pages_needed > len(self._free_pages):
                return
            request = self._waiting.popleft()
            request.pages = [self._free_pages.pop() for _ in range(request.pages_needed)]
            self._running.append(request)

    def _prepare(self, requests: list[Request]) -> tuple[torch.Tensor, Batch]:
        tokens: list[int] = []
        positions, slots, pages, spans, lasts = [], [], [], [], []
        for request in requests:
            whole = request.tokens + request.reply
            new = range(request.cached, len(whole))
            tokens += whole[request.cached :]
            positions += list(new)
            slots += [request.pages[position // PAGE] * PAGE + position % PAGE for position in new]
            pages.append(request.pages + [0] * (self._page_count - len(request.pages)))
            spans.append([len(new), len(whole)])
            lasts.append(len(tokens) - 1)
        first, *rest = (torch.tensor(x, device=self._device) for x in (tokens, positions, slots, pages, spans, lasts))
        return first, Batch(*rest)


def main() -> None:
    questions = sys.argv[1:] or [
        "What is the capital of France?",
        "Write one sentence about the sea.",
        "Name three prime numbers.",
        "Explain in a few words what a compiler does, and why programmers need one.",
        "What is 2 + 2?",
    ]
    tokenizer = hf.AutoTokenizer.from_pretrained(CHECKPOINT)
    engine = Engine(hf.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).eval())
    asked = {}
    for question in questions:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        request = Request(prompt["input_ids"], 40, tokenizer.eos_token_id)
        asked[id(request)] = question
        engine.add(request)
    for step, finished in enumerate(engine.run(), 1):
        for request in finished:
            print(f"Step {step}: {asked[id(request)]}\n  {tokenizer.decode(request.reply, skip_special_tokens=True)}")
    counters = fusee.counters()
    print(f"{counters['pieces']} pieces, {counters['pieces_compiled']} builds, {counters['replays']} replays")


if __name__ == "__main__":
    main()
