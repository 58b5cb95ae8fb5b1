"""Runs one entry's samples eagerly and from a `.fusee` file, which Fusee's own composites break up."""

import tempfile
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fusee
from conformance.comparison import difference
from conformance.samples import Case, Sample
from conformance.verdicts import Settings, Verdict, accepted_samples, exact_outcome, judge, outcomes, worst


class _Calls(torch.nn.Module):
    """Takes the samples' tensors, and gives the leaves of their results."""

    def __init__(self, case: Case, samples: list[Sample]) -> None:
        super().__init__()
        self.function = case.function
        self.leaves, self.spec = tree_flatten([(sample.args, sample.kwargs) for sample in samples])

    def operands(self) -> list[torch.Tensor]:
        return [leaf.clone(memory_format=torch.contiguous_format) for leaf in self.leaves if torch.is_tensor(leaf)]

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        calls = tree_unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves], self.spec)
        return [tree_leaves(self.function(*args, **kwargs)) for args, kwargs in calls]


def _row_major(tree: Any) -> Any:
    """A file has neither strides nor aliasing among its results."""
    return tree_map_only(torch.Tensor, lambda x: x.to_dense().clone(memory_format=torch.contiguous_format), tree)


def _brief(error: Exception) -> str:
    return " ".join(str(error).partition("Export it again without")[0].split())[:300]


def _judge_program(case: Case, samples: list[Sample], settings: Settings) -> Verdict:
    calls = _Calls(case, samples)
    with tempfile.TemporaryDirectory() as folder:
        try:
            sizes = [[[torch.export.Dim.AUTO] * x.dim() for x in calls.operands()]] if settings.dynamic else None
            program = torch.export.export(calls, (calls.operands(),), dynamic_shapes=sizes)
            program.module()(calls.operands())
        except Exception as error:
            return Verdict("untraced", _brief(error))
        try:
            fusee.export(program, path=f"{folder}/it.fusee", target=settings.device or "native")
            results = fusee.load(f"{folder}/it.fusee")(calls.operands())
        except Exception as error:
            if not str(error).startswith("fusee:"):
                return Verdict("untraced", _brief(error))
            is_lack = isinstance(error, fusee._native.Unsupported) and " in PyTorch, but " not in str(error)
            return Verdict("fallback" if is_lack else "wrong", _brief(error))
    for sample, got, (want, _) in zip(samples, results, outcomes(case, samples), strict=True):

        def exact(sample: Sample = sample) -> Any:
            return (exact_outcome(case, sample) or [None])[0]

        got = [tuple(got) if isinstance(want, tuple) else got]
        if found := difference(case, sample, got, [_row_major(want)], exact):
            return Verdict("wrong", f"sample {sample.number}: {found}")
    return Verdict("native")


def judge_exported(case: Case, settings: Settings) -> Verdict:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = accepted_samples(case, settings)
        if not samples:
            return Verdict("no graph", "eager refuses every sample")
        samples = [Sample(sample.number, *_row_major((sample.args, sample.kwargs))) for sample in samples]
        verdict = _judge_program(case, samples, settings)
        if verdict.kind == "untraced":
            verdict = worst([_judge_program(case, [sample], settings) for sample in samples])
    if verdict.kind == "fallback" and judge(case, settings).kind == "native":
        return Verdict("wrong", f"it is native under torch.compile, but {verdict.reason}")
    return verdict
