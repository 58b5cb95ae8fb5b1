"""Runs one entry's samples eagerly and compiled, and says what Fusee made of them."""

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import fusee
from conformance.comparison import difference
from conformance.samples import Case, Sample
from fusee._native import CallOut

# An entry gets the first of these that any of its samples gets.
KINDS = {
    "wrong": "Values, dtypes, shapes, strides or aliasing differ from eager's, or the call raises, crashes or hangs",
    "fallback": "Right, but PyTorch ran an operator or the whole graph for lack of a kernel",
    "untraced": "Dynamo cannot trace a sample as one graph, with any backend",
    "called out": "Right, with random numbers or a `torch.library` operator, which PyTorch runs by design",
    "native": "Right, and Fusee alone ran it",
    "no graph": "Dynamo finds nothing to compile, or eager itself refuses every sample",
}


@dataclass(frozen=True)
class Settings:
    samples: int = 8
    seed: int = 0
    dynamic: bool = False
    device: str | None = None
    exported: bool = False
    extremes: bool = False


@dataclass(frozen=True)
class Verdict:
    kind: str
    reason: str = ""


def judge(case: Case, settings: Settings) -> Verdict:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = accepted_samples(case, settings)
        if not samples:
            return Verdict("no graph", "eager refuses every sample")
        # One graph for all is several times cheaper, but a sample that stops it must not hide the others.
        verdict = _judge_graph(case, samples, settings)
        if len(samples) == 1 or verdict.kind not in ("wrong", "untraced"):
            return verdict
        alone = worst([_judge_graph(case, [sample], settings) for sample in samples])
        return verdict if verdict.kind == "wrong" and alone.kind != "wrong" else alone


def worst(verdicts: list[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: list(KINDS).index(verdict.kind))


def accepted_samples(case: Case, settings: Settings) -> list[Sample]:
    return [
        each for each in case.samples(settings.samples, settings.seed, settings.extremes) if _runs_eagerly(case, each)
    ]


def _runs_eagerly(case: Case, sample: Sample) -> bool:
    try:
        outcomes(case, [sample])
    except Exception:
        return False
    return True


def _judge_graph(case: Case, samples: list[Sample], settings: Settings) -> Verdict:
    options = {"device": settings.device} if settings.device else {}
    compiler = functools.partial(torch.compile, fullgraph=True, dynamic=settings.dynamic)
    before, call_outs = fusee.counters(), mock.Mock(side_effect=CallOut.run)
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(CallOut, "run", lambda *args: call_outs(*args)),
    ):
        warnings.simplefilter("always")
        problem = _problem(case, samples, functools.partial(compiler, backend="fusee", options=options))
    grown = {name for name, total in fusee.counters().items() if total > before.get(name, 0)}

    if problem:
        dynamos_own = _problem(case, samples, functools.partial(compiler, backend="eager"))
        return Verdict("untraced", dynamos_own) if dynamos_own else Verdict("wrong", problem)
    if "fallback_calls" in grown:
        messages = [str(warning.message) for warning in caught if str(warning.message).startswith("fusee: cannot")]
        return Verdict(
            "fallback", re.sub(r" at \S+:\d+|fusee: cannot compile |\. It runs in.*", "", " ".join(messages))
        )
    # Those without results only check their operands.
    if names := {call.args[0].op.name() for call in call_outs.call_args_list if call.args[0].op._schema.returns}:
        return Verdict("called out", ", ".join(sorted(names)))
    return Verdict("native" if "graphs" in grown else "no graph")


def _problem(case: Case, samples: list[Sample], compiler: Callable[..., Any]) -> str | None:
    torch._dynamo.reset()
    try:
        results = outcomes(case, samples, compiler)
    except Exception as error:
        return f"sample {samples[0].number}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    for sample, got, want in zip(samples, results, outcomes(case, samples), strict=True):
        if found := difference(case, sample, got, want, functools.partial(exact_outcome, case, sample)):
            return f"sample {sample.number}: {found}"
    return None


def outcomes(case: Case, samples: list[Sample], compiler: Callable[..., Any] = lambda run: run) -> list[Any]:
    """Each sample's result, and its tensors after the call. Dynamo makes the tensors inputs of the graph."""
    function = case.function
    calls = [(own.args, own.kwargs) for own in map(Sample.copy, samples)]
    torch.manual_seed(0)
    results = compiler(lambda: [function(*args, **kwargs) for args, kwargs in calls])()
    return [
        (result, [leaf for leaf in tree_leaves(call) if isinstance(leaf, torch.Tensor)])
        for result, call in zip(results, calls, strict=True)
    ]


def exact_outcome(case: Case, sample: Sample) -> Any:
    """None if the operator does not run in fp64."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return outcomes(case, [sample.in_double()])[0]
    except Exception:
        return None
    finally:
        torch.set_default_dtype(default)
