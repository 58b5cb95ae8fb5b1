"""What `fusee.explain` found, and its form as text."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_ORIGIN = re.compile(r"(\S+) at (?:(.+):(\d+)|an unknown line)", re.DOTALL)


@dataclass(frozen=True)
class Origin:
    """An operator, and the user's line that called it."""

    operator: str
    file: str
    line: int
    source: str

    @staticmethod
    def parse(text: str) -> Origin | None:
        match = _ORIGIN.fullmatch(text)
        if match is None:
            return None
        operator, file, line = match[1], match[2] or "", int(match[3] or 0)
        return Origin(operator.removeprefix("aten::"), file, line, linecache.getline(file, line).strip())

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "inside PyTorch"


@dataclass
class Kernel:
    name: str
    #: "kernel"; "fallback"; or "call-out", for what runs in PyTorch by design.
    kind: str
    origins: tuple[Origin, ...]
    flops: float = 0
    bytes: float = 0
    #: These three are known only on the CPU. The least is the time at the ceiling of "arithmetic" or of "memory".
    seconds: float | None = None
    least_seconds: float | None = None
    bound_by: str = ""

    @property
    def share_of_ceiling(self) -> float | None:
        return self.least_seconds / self.seconds if self.seconds and self.least_seconds is not None else None

    @property
    def lines(self) -> list[tuple[Origin, list[str]]]:
        """Each of its source lines, with the operators that it took from there."""
        found: dict[tuple[str, int], tuple[Origin, list[str]]] = {}
        for origin in self.origins:
            found.setdefault((origin.file, origin.line), (origin, []))[1].append(origin.operator)
        return list(found.values())


@dataclass(frozen=True)
class Memory:
    """In bytes. The weights are among the inputs, and the temporaries share the arena."""

    inputs: int
    outputs: int
    constants: int
    temporaries: int
    arena: int

    @property
    def total(self) -> int:
        return self.inputs + self.outputs + self.constants + self.arena

    def __str__(self) -> str:
        return (
            f"{size(self.inputs)} of inputs and weights, {size(self.outputs)} of outputs, {size(self.constants)} of "
            f"constants, and an arena of {size(self.arena)} for {size(self.temporaries)} of temporaries"
        )


@dataclass(frozen=True)
class Graph:
    device: str
    #: How often the model called it, and how long one call takes.
    calls: int
    seconds: float
    #: In the order in which they run.
    kernels: list[Kernel]
    memory: Memory
    #: For each launch, the bytes of temporaries that are in use.
    alive: list[int]

    def summary(self) -> str:
        native = sum(kernel.kind == "kernel" for kernel in self.kernels)
        others = len(self.kernels) - native
        return (
            f"{counted(native, 'kernel')} on {self.device}"
            + (f" and {counted(others, 'operator')} in PyTorch" if others else "")
            + f", {duration(self.seconds)}"
            + (f", called {self.calls} times" if self.calls > 1 else "")
        )

    def totals(self) -> list[tuple[int, Kernel]]:
        """Kernels that do the same for the same lines, counted and added up, the slowest first."""
        groups: dict[tuple[str, tuple[Origin, ...]], list[Kernel]] = {}
        for kernel in self.kernels:
            groups.setdefault((kernel.name, kernel.origins), []).append(kernel)

        def added(group: list[Kernel]) -> Kernel:
            amounts = ("flops", "bytes", "seconds", "least_seconds")
            known = [name for name in amounts if getattr(group[0], name) is not None]
            sums: dict[str, Any] = {name: sum(getattr(kernel, name) for kernel in group) for name in known}
            return replace(group[0], **sums)

        return sorted(((len(group), added(group)) for group in groups.values()), key=lambda row: -(row[1].seconds or 0))


@dataclass(frozen=True)
class Weight:
    name: str
    #: What `quantize` rounded it to. If None, it stayed exact, for that reason.
    format: str | None
    reason: str

    @property
    def outcome(self) -> str:
        return self.format or f"exact ({self.reason})"


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: list[Graph]
    #: What ran in PyTorch for lack of a kernel, and where Dynamo ended a graph early; each with its reason.
    fallbacks: list[str]
    breaks: list[str]
    #: The CPU's ceilings, if a graph ran there: in f32, and for reading as much memory as the model works on.
    threads: int
    flops_per_second: float | None
    bytes_per_second: float | None
    #: Under `quantize`, the weights of the products that it looked at.
    weights: list[Weight]
    #: With `calibration`: what quantising changes in the worst result of its calls, relative to its norm.
    calibrated_error: float | None = None

    def html(self) -> str:
        """One page, which needs no other file."""
        from fusee._profile.explanation_page import page

        return page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes that page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def summary(self) -> str:
        seconds = sum(graph.seconds * graph.calls for graph in self.graphs)
        text = f"{counted(len(self.graphs), 'compiled graph')}, {duration(seconds)} in all."
        if self.flops_per_second and self.bytes_per_second:
            text += (
                f" Ceilings on {counted(self.threads, 'thread')}: {self.flops_per_second / 1e9:.0f} GFLOP/s, "
                f"{self.bytes_per_second / 1e9:.0f} GB/s."
            )
        return text

    def weights_summary(self) -> str:
        count = sum(bool(weight.format) for weight in self.weights)
        error = (
            "" if self.calibrated_error is None else f", with an error of {self.calibrated_error:.2%} in calibration"
        )
        return f"Quantised {count} of {counted(len(self.weights), 'weight')}{error}"

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._text()))

    def _text(self) -> Iterator[str]:
        yield f"{self.name}: {self.summary()}"
        yield from [f"Fell back: {problem}" for problem in self.fallbacks] or ["Nothing fell back."]
        yield from (f"Graph break: {reason}" for reason in self.breaks)
        for number, graph in enumerate(self.graphs, 1):
            yield from ("", f"Graph {number}: {graph.summary()}", f"Memory: {graph.memory}", "")
            yield f"{'time':>10}{'of graph':>10}{'of ceiling':>16}{'count':>7}  kernel, and its lines"
            for count, kernel in graph.totals():
                share = "-" if kernel.seconds is None else f"{kernel.seconds / graph.seconds:.0%}"
                yield f"{duration(kernel.seconds):>10}{share:>10}{ceiling(kernel):>16}{count:>7}  {title(kernel)}"
                for origin, operators in kernel.lines:
                    yield f"{'':47}{origin.place} ({', '.join(operators)})  {origin.source}"
        if self.weights:
            yield from ("", f"{self.weights_summary()}:")
            yield from (f"  {weight.name}: {weight.outcome}" for weight in self.weights)


def title(kernel: Kernel) -> str:
    return kernel.name if kernel.kind == "kernel" else f"{kernel.name} in PyTorch ({kernel.kind})"


def ceiling(kernel: Kernel) -> str:
    return "-" if kernel.share_of_ceiling is None else f"{kernel.share_of_ceiling:.0%} {kernel.bound_by}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(count: float) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """Control characters in a user's text must not reach a terminal or a page."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
