"""Users' patterns and whole-graph passes."""

import pytest
import torch
import torch.nn.functional as F
from agreement import agree, agree_at_sizes, compiled, counting, growth, needs_fusee, not_in_2_11

import fusee
from fusee import Node

pytestmark = needs_fusee


@pytest.fixture
def lib():
    with fusee.Library("test_user_rewrites") as library:
        yield library


def gated(x, y):
    return torch.sigmoid(x) * (y + 2)


def rms(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pattern_matches_other_sizes_dtypes_and_spellings(lib, dtype):
    lib.pattern("gate", gated, lambda x, y: x - y, [torch.empty(2), torch.empty(2)])

    def fn(x, y):
        return gated(x, y), (2 + y) * x.t().contiguous().t().sigmoid(), gated(gated(x.exp(), x), y[1:2])

    x, y = torch.randn(3, 5, dtype=dtype), torch.randn(5, dtype=dtype)
    with counting() as grown:
        results = compiled(fn)(x, y)
    torch.testing.assert_close(results, (x - y, x - y, x.exp() - x - y[1:2]))
    assert grown["rewrites.gate"] == 4


def test_near_misses_do_not_match(lib):
    lib.pattern("gate", gated, lambda x, y: x - y, [torch.empty(2), torch.empty(2)])
    lib.pattern("centre", lambda x: x - x.mean(-1, keepdim=True), torch.zeros_like, [torch.empty(2, 3)])

    def written_in_between(x, y):
        gate = x.sigmoid()
        x.add_(1)
        return gate * (y + 2)

    def fn(x, y):
        others = x.sigmoid() * (y + 3), x.sigmoid().t() * (y + 2), x.sigmoid().half() * (y + 2)
        return *others, x - x.mean(0, keepdim=True), x - y.mean(-1, keepdim=True), written_in_between(x, y)

    grown = growth(fn, torch.randn(4, 4), torch.randn(4, 4), rtol=2e-3, atol=2e-3)
    assert grown["rewrites.gate"] == grown["rewrites.centre"] == 0


def test_a_pattern_puts_a_kernel_in_place_at_dynamic_sizes(lib):
    op, calls = lib.define("rms(Tensor x, Tensor weight, SymInt width) -> Tensor"), []
    lib.shape_rule(op, lambda x, weight, width: torch.empty_like(x))
    for key in ("CPU", "CUDA"):
        lib.kernel(op, key, lambda x, weight, width: calls.append(width) or rms(x, weight))
    lib.pattern("my_rms", rms, lambda x, weight: op(x, weight, x.shape[-1]), [torch.empty(2, 8), torch.empty(8)])
    cases = [(torch.randn(2, n, n + 4).bfloat16(), torch.randn(n + 4).bfloat16()) for n in (3, 5)]
    with counting() as grown:
        agree_at_sizes(lambda x, weight: rms(x + 1, weight), cases)
    assert calls == [7, 9] and grown["graphs"] == 1


@not_in_2_11("the layer gives a view, and no pattern matches across a write to one")
def test_a_pattern_sees_through_a_linear_layers_views_and_an_operator_in_place(lib):
    examples = [torch.empty(2, 3), torch.empty(4, 3), torch.empty(4)]
    lib.pattern(
        "dense", lambda x, w, b: F.linear(x, w, b).relu(), lambda x, w, b: (x @ w.t() + b).clamp(min=0), examples
    )

    def fn(x, w, b):
        return F.linear(F.linear(x, w, b).relu_(), w, b).relu()

    assert growth(fn, torch.randn(2, 5, 6), torch.randn(6, 6), torch.randn(6))["rewrites.dense"] == 2


def test_a_replacement_that_is_an_input_does_not_alias_it(lib):
    lib.pattern("twice_negated", lambda x: -(-x), lambda x: x, [torch.empty(2)])  # noqa: B002
    assert growth(lambda x: x.neg().neg().add_(1), torch.randn(3))["rewrites.twice_negated"] == 1


def drop_tanh(nodes):
    return {node: node.operands[0] for node in nodes if node.op == "tanh"}


@pytest.mark.parametrize("kind", ["pass", "pattern"])
def test_each_has_a_counter_a_switch_and_a_handle(lib, kind):
    def add(name):
        if kind == "pass":
            return lib.graph_pass(name, drop_tanh)
        return lib.pattern(name, torch.tanh, lambda x: x, [torch.empty(1)])

    def fn(x):
        return x.tanh().tanh() + 1

    handle, x = add("no_tanh"), torch.randn(4)
    with counting() as grown:
        torch.testing.assert_close(compiled(fn)(x), x + 1)
    assert grown["rewrites.no_tanh"] == 2
    assert growth(fn, x, options={"passes": {"no_tanh": False}})["rewrites.no_tanh"] == 0
    for name in ("no_tanh", "reinplace", "a/b"):
        with pytest.raises(ValueError, match="pass"):
            add(name)
    handle.remove()
    agree(fn, x)


def test_a_pass_builds_nodes_of_symbolic_sizes_around_writes(lib):
    def halve_by_multiplying(nodes):
        return {
            node: Node("mul", [node.operands[0], Node("full", [], [node.dtype, node.shape, 0.5])])
            for node in nodes
            if node.op == "div" and node.operands[1].op == "full" and node.operands[1].attributes[1:] == (node.shape, 2)
        }

    def fn(x):
        y = x / 2
        x.add_(torch.tensor([1.0, 2.0, 3.0]))
        return y, x / 2 / 3

    lib.graph_pass("halve", halve_by_multiplying)
    with counting() as grown:
        agree_at_sizes(fn, [(torch.randn(n, 3),) for n in (2, 7)])
    assert grown["rewrites.halve"] == 2


BAD_EDITS = {
    "f64.* cannot replace a f32": lambda x, exp, copy: {exp: Node("cast", [x], [torch.float64])},
    "comes after": lambda x, exp, copy: {exp: copy},
    "cannot replace a node": lambda x, exp, copy: {copy: exp},
    "no primitive": lambda x, exp, copy: {exp: Node("sine", [x])},
    "wrong number of operands": lambda x, exp, copy: {exp: Node("add", [x])},
    "cannot have the attribute": lambda x, exp, copy: {exp: Node("cast", [x], [None])},
    "where a fusee.Node belongs": lambda x, exp, copy: {exp: 1},
    "must return a dict": lambda x, exp, copy: [exp],
    "division by zero": lambda x, exp, copy: 1 / 0,
}


def test_a_faulty_pass_is_an_error(lib):
    for message, edit in BAD_EDITS.items():
        handle = lib.graph_pass("faulty", lambda nodes, edit=edit: edit(*nodes))
        with pytest.raises(RuntimeError, match=message):
            compiled(lambda x: x.exp())(torch.ones(2))
        handle.remove()


def test_patterns_that_cannot_be_matched_are_refused(lib):
    for message, (search, replace) in {
        "more than a view": (lambda x, y: x.t(), torch.add),
        "each of its inputs": (lambda x, y: x.exp(), torch.add),
        "must not write": (torch.add, lambda x, y: x.add_(y)),
        "searches for aten::rand_like": (lambda x, y: torch.rand_like(x) + y, torch.add),
        r"by a torch.float32 tensor of shape \[\]": (torch.add, lambda x, y: x.sum()),
    }.items():
        with pytest.raises(ValueError, match=message):
            lib.pattern("refused", search, replace, [torch.empty(2, 2), torch.empty(2, 2)])
