"""A small serving engine: requests of different lengths join and leave a running batch over a paged cache.

The engine's attention is an ordinary `torch.library` operator. Fusee cuts the model at it, compiles what lies between
once, and after the warm-up never compiles again. It serves transformers' causal models with full or sliding
attention, and refuses the others.
"""

import collections
import inspect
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
# What models pass to attention that has no effect on its result.
IGNORED = {
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}


@torch.library.custom_op("engine::paged_attention", mutates_args=())
def paged_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    pages: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Queries are [tokens, heads, size], and the caches [slots, heads, size].

    For each request, `pages` lists its pages, and `spans` has its numbers of new tokens and of all tokens. A `window`
    or `softcap` of 0 is none. `sinks` has a score for each head, which takes a share of the softmax but has no value.
    """
    results = []
    counts, lengths = spans.T.tolist()
    for own, table, length in zip(queries.split(counts), pages, lengths, strict=True):
        seen = torch.arange(length, device=queries.device)
        slots = table[seen // PAGE] * PAGE + seen % PAGE
        distance = seen[length - len(own) :, None] - seen
        visible = (distance >= 0) & (distance < (window or length))
        q, k, v = (x.transpose(0, 1) for x in (own, keys[slots], values[slots]))
        if softcap or sinks is not None:
            k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
            scores = (q @ k.mT * scale).float()
            scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(own), 1)], -1)
            attended = scores.softmax(-1)[..., :length].to(v.dtype) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        results.append(attended.transpose(0, 1))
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
    layer: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: Any,
    *,
    batch: Batch,
    caches: dict[int, tuple[torch.Tensor, torch.Tensor]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """What transformers calls for attention. The writes to the cache are fused with what leads to them.

    Each layer takes its own cache out of `caches`.
    """
    others |= {"attention_mask": attention_mask, "dropout": dropout or None}
    if unknown := [name for name, value in others.items() if value is not None and name not in IGNORED]:
        raise ValueError(f"the engine's attention cannot honour {unknown[0]}")
    if not getattr(layer, "is_causal", True) or layer.layer_idx not in caches:
        raise ValueError("the engine needs one causal attention in each layer")
    keys, values = caches.pop(layer.layer_idx)
    if not sliding_window and 0 < window_of(layer) < len(keys):
        raise ValueError("the engine cannot honour a window that the model does not pass to attention")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    keys.index_copy_(0, batch.slots, k)
    values.index_copy_(0, batch.slots, v)
    settings = scaling or q.shape[-1] ** -0.5, sliding_window or 0, softcap or 0.0, s_aux
    return paged_attention(q.contiguous(), keys, values, batch.pages, batch.spans, *settings)[None], None


def window_of(layer: Any) -> int:
    """What the config says of a layer's sliding window or chunks, or 0."""
    config = layer.config
    if (kinds := getattr(config, "layer_types", None)) and kinds[layer.layer_idx] == "full_attention":
        return 0
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or 0


def check_model(model: Any, most_tokens: int) -> None:
    """Requests lie one after another in a batch, so only attention may mix tokens, and only by the given positions."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError("the engine needs a model that takes position_ids, and has only full or sliding attention")
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (each for each in (given, *given.values()) if isinstance(each, dict)):
        kind = rope.get("rope_type")
        if kind == "dynamic" or (kind == "longrope" and most_tokens > rope["original_max_position_embeddings"]):
            raise ValueError("the engine cannot honour rotary frequencies that change with the batch's longest request")


hf.AttentionInterface.register("example_engine", attend)


@fusee.compile(splitting_ops=["engine::paged_attention"], compile_sizes=[1], capture_sizes=[1, 2, 4, 8, 16])
class Step(torch.nn.Module):
    def __init__(self, model: Any, page_count: int) -> None:
        super().__init__()
        check_model(model, page_count * PAGE)
        model.set_attn_implementation("example_engine")
        self.model, config = model, model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape, like = (page_count * PAGE, heads, size), next(model.parameters())
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(config.num_hidden_layers)]

    def forward(self, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": batch.positions[None], "logits_to_keep": batch.lasts}
        unused = dict(enumerate(self.caches))
        logits = self.model(**inputs, use_cache=False, batch=batch, caches=unused).logits
        if unused:
            raise ValueError("the engine needs one causal attention in each layer, by transformers' interface")
        return logits[0].argmax(-1)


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
