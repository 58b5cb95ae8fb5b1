"""The table of totals, and the coverage page."""

import textwrap
from collections import Counter

import torch

from conformance.samples import DTYPES, Case
from conformance.verdicts import KINDS, Settings, Verdict

_METHOD = """\
# Operator coverage

`make conformance` writes this page. It runs up to {samples} samples of each entry of PyTorch {version}'s OpInfo
database through `torch.compile(backend="fusee")` on the CPU, and compares the results and the arguments with eager's.
An entry gets the first verdict in this table that any of its samples gets.

{totals}

Integers must be equal. A float must be within `torch.testing.assert_close`'s default tolerance of eager's or of the
result in fp64, or at most twice as far from fp64 as eager's is. Where an operator is not pointwise, the tensor's
largest error and largest value set these bounds. Uninitialised elements are not compared. A sort that is not stable,
`topk`, `kthvalue`, `median` and `mode` may give the position of any of several equal elements.

`ARGS` narrow the sweep, and then this page stays as it is:

```
make conformance ARGS="'special.*' sort --dtype bf16 --samples 50"
make conformance ARGS="--last wrong --last fallback"
```

Below, `F` is `nn.functional`. An entry's dtypes are named only if its verdict differs among them.
"""


def totals(verdicts: dict[Case, Verdict]) -> str:
    counts = Counter((verdict.kind, case.dtype) for case, verdict in verdicts.items())
    rows = [["Verdict", *DTYPES, "Meaning"], ["---", *["--:"] * len(DTYPES), "---"]]
    rows += [[kind, *(str(counts[kind, dtype]) for dtype in DTYPES), meaning] for kind, meaning in KINDS.items()]
    rows.append(["all", *(str(sum(case.dtype == dtype for case in verdicts)) for dtype in DTYPES), ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _short(name: str) -> str:
    return name.replace("nn.functional.", "F.")


def _files(from_files: dict[Case, Verdict]) -> str:
    names = {kind: [f"`{_short(case.name)}`" for case in from_files if from_files[case].kind == kind] for kind in KINDS}
    text = (
        "The entries that are native in fp32 also go through `torch.export` and a `.fusee` file, as `ARGS=--exported` "
        f"does for any. Files serve {len(names['native'])} of these {len(from_files)}."
    )
    if names["untraced"]:
        text += f" `torch.export` itself fails on some samples of {', '.join(names['untraced'])}."
    if failed := names["wrong"] + names["fallback"]:
        text += f" Files refuse or get wrong {', '.join(failed)}."
    return f"## From files\n\n{textwrap.fill(text, 120, break_long_words=False)}\n"


def page(verdicts: dict[Case, Verdict], from_files: dict[Case, Verdict], settings: Settings) -> str:
    by_name: dict[str, dict[str, str]] = {}
    for case, verdict in verdicts.items():
        by_name.setdefault(_short(case.name), {})[case.dtype] = verdict.kind
    sections = [_METHOD.format(samples=settings.samples, version=torch.__version__, totals=totals(verdicts))]
    sections.append(_files(from_files))
    for kind in KINDS:
        listed = []
        for name, kinds in sorted(by_name.items()):
            if dtypes := [dtype for dtype in DTYPES if kinds.get(dtype) == kind]:
                listed.append(f"`{name}`" + ("" if len(dtypes) == len(kinds) else f" ({', '.join(dtypes)})"))
        if listed:
            names = textwrap.fill(", ".join(listed), 120, break_long_words=False)
            sections.append(f"## {kind.capitalize()}\n\n{names}\n")
    return "\n".join(sections)
