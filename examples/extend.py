"""Extends Fusee from Python with an operator, a kernel, a pattern and a pass. docs/extending.md explains each."""

import torch

import fusee

library = fusee.Library("example")

# An operator in terms of others is compiled and fused with its neighbours, on every device.
softcap = library.define("softcap(Tensor x, float cap=30.) -> Tensor")
library.decomposition(softcap, lambda x, cap: torch.tanh(x / cap) * cap)


# An operator with a kernel is called from the compiled program. Its shape rule tells the compiler what it will give.
def count_distinct(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([len(set(row)) for row in x.tolist()])


distinct = library.define("distinct(Tensor x) -> Tensor")
library.shape_rule(distinct, lambda x: x.new_empty(x.shape[0], dtype=torch.int64))
library.kernel(distinct, "CPU", count_distinct)

# The examples only have to be something that both functions take: the pattern matches tensors of any size.
library.pattern("stable_log1p", lambda x: torch.log(1 + x), torch.log1p, [torch.empty(4)])


def merge_exponentials(nodes: list[fusee.Node]) -> dict[fusee.Node, fusee.Node]:
    """exp(a) * exp(b) is exp(a + b)."""
    return {
        node: fusee.Node("exp", [fusee.Node("add", [factor.operands[0] for factor in node.operands])])
        for node in nodes
        if node.op == "mul" and all(factor.op == "exp" for factor in node.operands)
    }


library.graph_pass("merge_exponentials", merge_exponentials)


def model(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    scores = torch.ops.example.softcap(torch.log(1 + x.exp() * y.exp()), 2.0)
    return scores * torch.ops.example.distinct(x.round())[:, None]


def main() -> None:
    x, y = torch.randn(3, 8), torch.randn(3, 8)
    compiled = torch.compile(model, backend="fusee", fullgraph=True, options={"fallback": False})
    torch.testing.assert_close(compiled(x, y), model(x, y))
    print(library.table(distinct))
    for name in ("rewrites.stable_log1p", "rewrites.merge_exponentials", "fallback_calls"):
        print(f"{name}: {fusee.counters().get(name, 0)}")


if __name__ == "__main__":
    main()
