"""A native engine, with the pools that it indexes and the steps that it runs."""

import functools
import weakref
from typing import Any

import torch
from torch.nn.functional import pad

from fusee import _native
from fusee._core.dtensors import is_dtensor
from fusee._direct.compiled_function import CompiledFunction, Found, as_call
from fusee._generation.layout import OtherShape, ReadsLength, slot_dim
from fusee._generation.steps import Steps


class Session:
    def __init__(self, steps: Steps, limits: _native.EngineLimits) -> None:
        self.steps = steps
        self._pools = steps.new_pools(0)
        # For each step that has written to the pools: its last arguments, and its plan and weights then.
        self._used: dict[CompiledFunction, tuple[tuple[Any, ...], Any]] = {}
        # What the next step reads in place of tokens, from its start.
        self._embeddings: torch.Tensor | None = None
        # For each plan, the positions among its weights of those that the model does not own.
        self._captured: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._contents: list[Any] | None = None
        # The collector cannot see through the native engine, so nothing there may keep the model alive.
        self.engine = _native.Engine(weakref.proxy(self), steps.traits(), limits)
        steps.options.packed_weights.users.add(self)

    @property
    def pool_bytes(self) -> int:
        return sum(tensor.nbytes for pool in self._pools.values() for tensor in pool)

    def check_weights(self, reads_contents: bool) -> None:
        """Drops the keys that are kept if the model has changed since they were made.

        A write through `.data` leaves no trace but the contents, which are read if no request is under way.
        """

        def has_changed(is_busy: bool) -> bool:
            with torch.no_grad():
                found = {step: step.find(as_call(arguments, {})) for step, (arguments, _) in self._used.items()}
            now = {step: each and self._identity(each) for step, each in found.items()}
            differs = any(not now[step] or now[step] != was for step, (_, was) in self._used.items())
            if reads_contents and not is_busy and not self.steps.options.freezes:
                before, self._contents = self._contents, _digests(self.steps.model)
                differs |= self._contents is None or self._contents != before
            if differs:
                self._used.clear()
            return differs

        self.engine.refresh(has_changed)

    def forget_weights(self) -> None:
        self.engine.refresh(lambda _: False)

    def add_sources(self, job: _native.Job, inputs: torch.Tensor, masks: torch.Tensor) -> None:
        for number, (source, mask) in enumerate(zip(inputs.split(1), masks.split(1), strict=True)):
            if not self.steps.architecture.audio_positions:
                # Padding at the end changes nothing. But a length of 1 would need a program of its own.
                length = max(int(mask.nonzero()[-1, 1]) + 1, 2)
                source, mask = (pad(x, (0, 0) * (x.dim() - 2) + (0, length - x.shape[1])) for x in (source, mask))
            encode = functools.partial(Session._encode, weakref.proxy(self), source.contiguous(), mask.contiguous())
            job.set_source(number, mask[0].tolist(), encode)

    def add_embeddings(self, job: _native.Job, embeddings: torch.Tensor) -> None:
        if self._embeddings is None:
            with torch.inference_mode(False):
                self._embeddings = torch.empty(
                    self.steps.traits().chunk, embeddings.shape[2], dtype=embeddings.dtype, device="cpu"
                )
        for number, prompt in enumerate(embeddings):
            job.set_embeddings(number, functools.partial(_copy_rows, prompt, self._embeddings))

    # The engine calls these.

    def resize(self, pool: int, slots: int) -> None:
        name = self.steps.pool_names[pool]
        tensors, dim = self._pools[name], slot_dim(name)
        with torch.inference_mode(False):
            # One at a time, so that the old and the new pool are never both there.
            for number, old in enumerate(tensors):
                new = old.new_empty(*old.shape[:dim], slots, *old.shape[dim + 1 :])
                # Memory that is not touched costs nothing, but calibration looks at all of it.
                new.narrow(dim, 0, slots if self.steps.options.is_observed else 1).zero_()
                new.narrow(dim, 0, min(old.shape[dim], slots)).copy_(old.narrow(dim, 0, min(old.shape[dim], slots)))
                tensors[number] = new

    def bind(self, rows: int, length: int, keys: int, sources: int, is_embedded: bool) -> tuple[Any, ...]:
        arguments = self.steps.arguments(rows, length, keys, sources, self._pools)
        if is_embedded and self._embeddings is not None:
            arguments += (self._embeddings[:length].view(1, length, -1),)
        loaded, flat = self._prepare(self.steps.for_sizes(rows, length, is_embedded), arguments)
        bound = None if self.steps.options.is_observed else loaded.variant.bind(flat)
        if bound is not None:
            run, (logits, *_) = bound
        else:
            # Python has to run a step that is observed, or whose sizes depend on data.
            step = torch.no_grad()(functools.partial(loaded.run, flat, as_call(arguments, {})))
            logits = torch.empty(rows, self.steps.architecture.logit_count, dtype=torch.float32, device="cpu")

            def run() -> None:
                found = step()
                if found.shape != logits.shape:
                    raise _native.Unsupported(f"it gives {found.shape[1]} logits, not {logits.shape[1]}")
                logits.copy_(found)

        return run, *arguments[:3], arguments[0] if arguments[3] is None else arguments[3], logits, loaded.variant

    def _encode(self, source: torch.Tensor, mask: torch.Tensor, slots: list[int]) -> None:
        arguments = source, mask, torch.tensor([slots], device="cpu"), self._pools["encoded"]
        loaded, flat = self._prepare(self.steps.encoder, arguments)
        with torch.no_grad():
            loaded.run(flat, as_call(arguments, {}))

    def _prepare(self, step: CompiledFunction, arguments: tuple[Any, ...]) -> Found:
        try:
            with torch.no_grad():
                found = step.prepare(as_call(arguments, {}))
        except (OtherShape, ReadsLength) as finding:
            raise _native.Unsupported("its steps differ in how they use the cache") from finding
        identity = self._identity(found)
        # Keys that two states of the model have made belong to neither.
        self._used[step] = arguments, identity if self._used.get(step, (None, identity))[1] == identity else None
        return found

    def _identity(self, found: Found) -> Any:
        """With the contents of tensors that the model reads but does not own, such as those that a hook captured."""
        loaded, flat = found
        weights = [x for x in flat[len(flat) - len(loaded.plan.weights) :] if isinstance(x, torch.Tensor)]
        if loaded not in self._captured:
            owned = {*map(id, self.steps.model.parameters()), *map(id, self.steps.model.buffers())}
            self._captured[loaded] = [n for n, x in enumerate(weights) if id(x) not in owned and _can_be_hashed(x)]
        return (
            weakref.ref(loaded),
            _native.stamp(weights, range(len(weights))),
            [_digest(weights[n]) for n in self._captured[loaded]],
        )


def _copy_rows(source: torch.Tensor, to: torch.Tensor, first: int, count: int) -> None:
    to[:count] = source[first : first + count]


def _digests(model: Any) -> list[Any] | None:
    """None where reading them would take longer than a prompt."""
    tensors = [*model.parameters(), *model.buffers()]
    return [*map(_digest, tensors)] if all(map(_can_be_hashed, tensors)) else None


def _can_be_hashed(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not is_dtensor(tensor) and type(tensor.data) is torch.Tensor


def _digest(tensor: torch.Tensor) -> Any:
    return _native.digest_of(tensor.detach().contiguous(), tensor.nbytes)
