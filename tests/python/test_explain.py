"""`fusee.explain` maps lines to kernels, tells what fell back, and has the effects of one call."""

import copy
import html.parser
import inspect
import re

import pytest
import torch
from agreement import DEVICE, counting, cpu_only, device_options, needs_fusee

import fusee

pytestmark = needs_fusee


def explain(model, *args, **kwargs):
    return fusee.explain(model, *args, fusee_options=device_options(), **kwargs)


def lines_of(kernel):
    return [origin.source for origin, _ in kernel.lines]


def block(x, weight, table, ids):
    hidden = x @ weight
    hidden = hidden.relu()
    return hidden.softmax(-1), table[ids] * 2


def test_lines_work_and_memory():
    found = explain(block, torch.randn(32, 64), torch.randn(64, 48), torch.randn(1000, 8), ids=torch.tensor([1, 5]))
    (graph,) = found.graphs
    kernels = {kernel.name.split()[0]: kernel for kernel in graph.kernels}
    product = kernels["matmul"]
    assert product.name == "matmul f32[32, 48, 64]"
    assert lines_of(product) == ["hidden = x @ weight", "hidden = hidden.relu()"]
    assert (product.origins[0].file, product.origins[0].line) == (__file__, inspect.getsourcelines(block)[1] + 1)
    assert (product.flops, product.bytes) == (2 * 32 * 48 * 64, 4 * (32 * 64 + 64 * 48 + 32 * 48))
    assert kernels["gather"].bytes == 2 * 8 + 2 * (4 * 2 * 8)
    assert graph.memory.inputs == 4 * (32 * 64 + 64 * 48 + 1000 * 8) + 2 * 8
    assert graph.memory.outputs == 4 * (32 * 48 + 2 * 8)
    assert graph.memory.arena >= max(graph.alive) >= 4 * 32 * 48
    assert (found.fallbacks, found.breaks) == ([], [])
    assert graph.seconds > 0
    assert all((kernel.share_of_ceiling is not None) == (DEVICE == "cpu") for kernel in graph.kernels)
    for text in (str(found), found.html()):
        assert "matmul f32[32, 48, 64]" in text and "hidden = hidden.relu()" in text and "Nothing fell back" in text


def test_breaks_and_fallbacks():
    def model(x):
        x = torch.linalg.eigvalsh(x + x.t()) + torch.rand(4)
        torch._dynamo.graph_break()
        x = x * 3
        torch._dynamo.graph_break()
        return torch.complex(x, x).chalf()

    found = explain(model, torch.randn(4, 4))
    assert len(found.graphs) == 2 and len(found.breaks) == 2 and __file__ in found.breaks[0]
    assert [kernel.kind for kernel in found.graphs[0].kernels if kernel.kind != "kernel"] == ["fallback", "call-out"]
    assert "eigh" in found.fallbacks[0] and "complex" in found.fallbacks[1]
    assert all(problem in str(found) for problem in found.fallbacks + found.breaks)


CALLS = []


@torch.library.custom_op("fusee_explain::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.clone())
    return x.long().clamp(0, 3)


logged.register_fake(lambda x: x.long())


@cpu_only
def test_operators_in_pytorch_inside_branches_and_loops():
    def model(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: torch.linalg.eigvalsh(x.diag()), (x,))
        return torch.while_loop(lambda x: x.sum() < 30, lambda x: (x + logged(x),), (x,))

    CALLS.clear()
    (graph,) = explain(model, torch.ones(4)).graphs
    seconds = {kernel.kind: kernel.seconds for kernel in graph.kernels}
    assert seconds["fallback"] == 0 < seconds["call-out"] and len(CALLS) == 3


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.total += torch.rand(4)
        x[1:].mul_(2)
        return self.total[logged(x)]


def test_has_the_effects_of_one_call():
    def state_after(run):
        model, x = Stateful(), torch.ones(4)
        torch.manual_seed(1)
        CALLS.clear()
        run(model, x)
        return model.total, x, model.calls, copy.copy(CALLS), torch.rand(1), torch.is_grad_enabled()

    torch.testing.assert_close(state_after(explain), state_after(lambda model, x: model(x)), rtol=0, atol=0)


@cpu_only
def test_leaves_the_users_compiles_alone():
    double = lambda x: x * 2
    run = torch.compile(double, backend="fusee")
    run(torch.ones(3))
    with torch._dynamo.config.patch(recompile_limit=1):
        assert [len(explain(model, torch.ones(3)).graphs) for model in (double, run)] == [1, 1]
    with counting() as grown:
        run(torch.ones(3))
    assert (grown["graphs"], grown["kernel_launches"]) == (0, 1)


def test_users_text_stays_text(tmp_path):
    source = "def model(x):\n    return x.sin()  # </code><script src='x'>&amp; \x1b[31m\n"
    path = tmp_path / "<b onload='x'>.py"
    path.write_text(source)
    scope = {}
    exec(compile(source, str(path), "exec"), scope)
    scope["model"].__name__ = "</title><img src=x>"
    found = explain(scope["model"], torch.ones(3))
    found.save(tmp_path / "page.html")

    tags, text = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = text.append
    parser.feed(page := (tmp_path / "page.html").read_text())
    assert "svg" in tags and not tags & {"script", "img", "link", "src", "onload"}
    assert "</code><script src='x'>&amp; \\x1b[31m" in "".join(text) and "\x1b" not in str(found)
    assert not re.search(r"https?:|url\(", page)


def test_nothing_to_compile_and_bad_input():
    assert "0 compiled graphs" in explain(lambda: 1).html()
    assert "0 kernels" in str(explain(lambda x: x.t(), torch.ones(2, 3)))
    with pytest.raises(TypeError, match="a module or a function, not str"):
        fusee.explain("model")
    with pytest.raises(ValueError, match="no option 'speed'"):
        fusee.explain(torch.sin, torch.ones(1), fusee_options={"speed": 1})
    with pytest.raises(IndexError):
        explain(lambda x, i: x[i], torch.ones(2), torch.tensor([2]))
