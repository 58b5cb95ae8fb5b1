"""An explanation as one HTML page, without scripts or other files."""

import html
from collections.abc import Iterator, Sequence

from fusee._profile.explanation import Explanation, Graph, Kernel, Origin, ceiling, duration, printable, size, title

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #5f6b7a; --rule: #dde2e8; --paper: #fff;
  --arithmetic: #2f6fd0; --memory: #1a9a7c; --fallback: #d9552b; --call-out: #9467c9; --kernel: #8592a3; }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e8ef; --faint: #9aa6b5; --rule: #333b47; --paper: #161a20; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1150px; margin: 2em auto; padding: 0 1.5em; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { margin: 2em 0 0; } h3 { margin: 1.5em 0 .3em; } p { margin: .4em 0; }
svg { width: 100%; margin-top: 1em; } svg text { font-size: 12px; fill: var(--faint); }
svg line { stroke: var(--rule); }
rect, i { fill: var(--kind); background: var(--kind); }
i { display: inline-block; width: .8em; height: .8em; margin-right: .45em; border-radius: 2px; }
.arithmetic { --kind: var(--arithmetic); } .memory { --kind: var(--memory); } .kernel { --kind: var(--kernel); }
.fallback { --kind: var(--fallback); } .call-out { --kind: var(--call-out); }
.slot { opacity: .14; } .slot.fallback, .slot.call-out { opacity: .4; } a:hover .slot { opacity: .55; }
.legend span { margin-right: 1.5em; }
.problem { border-left: 3px solid var(--kind); padding: .2em .8em; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .4em .6em; border-bottom: 1px solid var(--rule); }
th, .faint { color: var(--faint); font-weight: normal; } tr:target { outline: 2px solid var(--arithmetic); }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.line { display: flex; gap: 1em; margin-top: .2em; } .line .faint { flex: none; max-width: 50%; }
code { font: 12px ui-monospace, monospace; } a { color: inherit; }
"""
_KINDS = {
    "arithmetic": "bound by arithmetic",
    "memory": "bound by memory",
    "fallback": "fallback",
    "call-out": "in PyTorch by design",
}
# The picture's left margin and the width of its plots.
_LEFT, _WIDTH = 70, 1070


def page(explanation: Explanation) -> str:
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>Fusee: {_text(explanation.name)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{_text(explanation.name)}</h1><p>{_text(explanation.summary())}</p>",
        *(f'<p class="problem fallback"><b>Fell back:</b> {_text(problem)}</p>' for problem in explanation.fallbacks),
        "" if explanation.fallbacks else "<p>Nothing fell back.</p>",
        *(f'<p class="problem kernel"><b>Graph break:</b> {_text(reason)}</p>' for reason in explanation.breaks),
    ]
    for number, graph in enumerate(explanation.graphs, 1):
        parts += _Section(number, graph).parts()
    return "\n".join([*parts, *_weight_table(explanation), "</body></html>\n"])


def _weight_table(explanation: Explanation) -> Iterator[str]:
    if explanation.weights:
        yield f"<h2>{explanation.weights_summary()}</h2><table><tr><th>weight</th><th>format</th></tr>"
        for weight in explanation.weights:
            yield f"<tr><td><code>{_text(weight.name)}</code></td><td>{_text(weight.outcome)}</td></tr>"
        yield "</table>"


def _text(text: object) -> str:
    return html.escape(printable(str(text)))


def _kind(kernel: Kernel) -> str:
    return kernel.bound_by or kernel.kind


def _source(origin: Origin, operators: Sequence[str] = ()) -> str:
    hint = _text(f"{origin.file}: {', '.join(operators)}" if operators else origin.file)
    place = f'<code class="faint" title="{hint}">{_text(origin.place)}</code>'
    return f'<div class="line">{place}<code>{_text(origin.source or ", ".join(operators))}</code></div>'


class _Section:
    def __init__(self, number: int, graph: Graph) -> None:
        self._number = number
        self._graph = graph
        self._totals = graph.totals()
        self._rows = {(kernel.name, kernel.origins): row for row, (_, kernel) in enumerate(self._totals, 1)}

    def parts(self) -> Iterator[str]:
        yield f"<h2>Graph {self._number}</h2><p>{_text(self._graph.summary())}. Memory: {self._graph.memory}.</p>"
        if self._graph.kernels:
            yield from self._picture()
            yield from self._kernel_table()
            yield from self._line_table()

    def _anchor(self, kernel: Kernel) -> str:
        return f"g{self._number}k{self._rows[kernel.name, kernel.origins]}"

    def _picture(self) -> Iterator[str]:
        """Time runs from left to right. Where it is not known, each launch is equally wide."""
        kernels, alive = self._graph.kernels, self._graph.alive
        is_timed = all(kernel.seconds is not None for kernel in kernels)
        spans = [kernel.seconds or 0 for kernel in kernels] if is_timed else [1.0] * len(alive)
        scale = _WIDTH / (sum(spans) or 1)
        floor = 290 if is_timed else 90
        yield f'<svg viewBox="0 0 {_LEFT + _WIDTH} {floor + 20}" role="img" aria-label="The kernels over time">'
        if is_timed:
            yield f'<text x="{_LEFT}" y="14">Share of the ceiling</text>'
            yield from (_rule(184 - 160 * share, f"{share:.0%}") for share in (0, 0.5, 1))
        peak = max(alive, default=0)
        yield f'<text x="{_LEFT}" y="{floor - 70}">Temporaries in use</text>'
        yield _rule(floor, "0") + (_rule(floor - 60, size(peak)) if peak else "")
        x: float = _LEFT
        for step, span in enumerate(spans):
            if is_timed:
                yield self._bar(kernels[step], x, span * scale)
            yield _box("kernel", x, span * scale, floor, 60 * alive[step] / (peak or 1))
            x += span * scale
        ends = ("0", duration(sum(spans))) if is_timed else ("first launch", "last launch")
        yield f'<text x="{_LEFT}" y="{floor + 16}">{ends[0]}</text>'
        yield f'<text x="{_LEFT + _WIDTH}" y="{floor + 16}" text-anchor="end">{ends[1]}</text></svg>'
        if is_timed:
            present = {_kind(kernel) for kernel in kernels}
            legend = (f'<span><i class="{kind}"></i>{name}</span>' for kind, name in _KINDS.items() if kind in present)
            yield f'<p class="legend faint">{"".join(legend)}</p>'

    def _bar(self, kernel: Kernel, x: float, width: float) -> str:
        share = min(kernel.share_of_ceiling or 0, 1)
        # A gap tells neighbours apart, where there is room for one.
        width -= 1 if width > 4 else 0
        return (
            f'<a href="#{self._anchor(kernel)}"><title>{_text(title(kernel))}: {duration(kernel.seconds)}</title>'
            f"{_box(f'slot {_kind(kernel)}', x, width, 184, 160)}{_box(_kind(kernel), x, width, 184, 160 * share)}</a>"
        )

    def _kernel_table(self) -> Iterator[str]:
        headings = ("count", "time", "of graph", "of ceiling", "reads and writes")
        yield '<h3>Kernels</h3><table><tr><th class="number">#</th><th>kernel, and its lines</th>'
        yield "".join(f'<th class="number">{heading}</th>' for heading in headings) + "</tr>"
        for row, (count, kernel) in enumerate(self._totals, 1):
            share = "-" if kernel.seconds is None else f"{kernel.seconds / self._graph.seconds:.0%}"
            moved = size(kernel.bytes) if kernel.kind == "kernel" else "-"
            cells = (count, duration(kernel.seconds), share, ceiling(kernel), moved)
            yield f'<tr id="{self._anchor(kernel)}"><td class="number faint">{row}</td>'
            yield f'<td><i class="{_kind(kernel)}"></i><b>{_text(title(kernel))}</b>'
            yield from (_source(origin, operators) for origin, operators in kernel.lines)
            yield "</td>" + "".join(f'<td class="number">{cell}</td>' for cell in cells) + "</tr>"
        yield "</table>"

    def _line_table(self) -> Iterator[str]:
        lines: dict[tuple[str, int], tuple[Origin, list[str]]] = {}
        for row, (_, kernel) in enumerate(self._totals, 1):
            link = f'<a href="#{self._anchor(kernel)}">#{row} {_text(kernel.name.partition(" ")[0])}</a>'
            for origin, _ in kernel.lines:
                lines.setdefault((origin.file, origin.line), (origin, []))[1].append(link)
        yield "<h3>Lines</h3><table><tr><th>line</th><th>became part of</th></tr>"
        for _, (origin, links) in sorted(lines.items()):
            yield f"<tr><td>{_source(origin)}</td><td>{', '.join(links)}</td></tr>"
        yield "</table>"


def _rule(y: float, label: str) -> str:
    return (
        f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>'
        f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>'
    )


def _box(classes: str, x: float, width: float, floor: float, height: float) -> str:
    return f'<rect class="{classes}" x="{x:.2f}" y="{floor - height:.1f}" width="{width:.2f}" height="{height:.1f}"/>'
