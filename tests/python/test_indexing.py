"""Factories, views and the operators that move elements. These are exact."""

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, together

VIEWS = {
    "reshape": lambda x: x.reshape(-1, x.shape[2]),
    "flatten": lambda x: x.flatten(1),
    "unflatten": lambda x: x.unflatten(1, (2, -1)),
    "permute": lambda x: x.permute(2, 0, 1),
    "transpose": lambda x: x.transpose(-1, 0),
    "expand": lambda x: x[:, :1].expand(2, -1, 4, -1),
    "slice": lambda x: x[1:, -5:-1, ::3],
    "slice_past_the_end": lambda x: x[-100:100, 2:1000],
    "empty_slice": lambda x: x[:, 4:2],
    "select": lambda x: x[-1, :, 2],
    "narrow": lambda x: x.narrow(2, 1, 3),
    "split": lambda x: x.split([2, x.shape[1] - 2], 1)[1],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "squeeze": lambda x: x[:1, :, 2:3].squeeze(),
    "squeeze_of_a_long_dimension": lambda x: x.squeeze(1),
    "unsqueeze": lambda x: x.unsqueeze(-2),
    "diagonal": lambda x: x.diagonal(1, 0, 2),
    "diagonal_below": lambda x: x.diagonal(-2, 1, 2),
    "unfold": lambda x: x.unfold(2, 3, 2),
    "chain": lambda x: x.transpose(0, 2)[1:].reshape(-1, 2).t()[:, 1::2],
}

COPIES = {
    "clone": lambda x: (x.clone(), x.mT.clone(), x.mT.contiguous()),
    "channels_last": lambda x: x[None].contiguous(memory_format=torch.channels_last),
    "cat": lambda x: (torch.cat([x, x[:2] * 2]), torch.cat([x[..., 3:], x[..., :0], x, -x[..., :1]], -1)),
    "cat_promotes": lambda x: torch.cat([x.double(), x > 0], 1),
    "stack": lambda x: (torch.stack([x, -x]), torch.stack([x, x * 2, x], -1)),
    "pad": lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 3, 2, 0, 1, 1), value=-2), F.pad(x, (-1, 2, 1, -2))),
    "flip": lambda x: (x.flip(-1), x.flip(0, 1)),
    "roll": lambda x: (x.roll(2, 2), x.roll((-1, 15), (0, 1)), x.roll(5)),
    "repeat": lambda x: (x.repeat(2, 1, 3), x.repeat(2, 1, 2, 1)),
    "triangles": lambda x: (x.tril(), x.triu(1), x.tril(-2), x.triu(-100)),
    "slice_scatter": lambda x: x.slice_scatter(-x[..., :2], 2, 1, 5, 2),
    "select_scatter": lambda x: x.select_scatter(-x[:, 0], 1, -1),
}

INPUTS = {
    "contiguous": lambda: torch.randn(5, 6, 19),
    "permuted": lambda: torch.randn(19, 5, 6).permute(1, 2, 0),
    "sliced": lambda: torch.randn(6, 7, 40)[1:, 1:, 2::2],
}


@pytest.mark.parametrize("x", INPUTS)
def test_reading_through_views(x):
    agree(lambda x: {name: view(x) * 2 for name, view in VIEWS.items()}, INPUTS[x](), **EXACT)


@pytest.mark.parametrize("x", INPUTS)
def test_returned_views_of_an_input(x):
    agree(together(VIEWS), INPUTS[x](), **EXACT)


def test_returned_views_of_a_result():
    agree(lambda x: together(VIEWS)(x * 2), torch.randn(5, 6, 19), **EXACT)


def test_views_at_dynamic_sizes():
    table = {name: view for name, view in VIEWS.items() if name != "slice_past_the_end"}
    calls = [(torch.randn(shape),) for shape in [(5, 8, 19), (7, 10, 33), (9, 12, 12)]]
    agree_at_sizes(lambda x: {name: view(x) * 2 for name, view in table.items()}, calls, **EXACT)


def test_views_with_several_results():
    def fn(x):
        return [(part, part + 1) for part in (*x.split(4, 1), *x.unbind(0), *x.chunk(4, 2))]

    agree(fn, torch.randn(3, 6, 5), **EXACT)


def strided_parts(x):
    y = x * 2
    return x.as_strided((3, 4), (2, 5)) + 1, x.as_strided((4, 4), (1, 1), 3) + 1, y.as_strided((5,), (7,), 1) + 1


@pytest.mark.only_by("torch.compile", "file")  # fusee.compile leaves as_strided to Dynamo.
def test_as_strided_addresses_the_storage():
    agree(strided_parts, torch.randn(6, 8), **EXACT)
    agree(strided_parts, torch.randn(8, 6).t(), **EXACT)


@pytest.mark.only_by("torch.compile")  # A file is given a tensor, not the storage around it.
def test_as_strided_addresses_the_storage_before_a_slice():
    agree(strided_parts, torch.randn(7, 8)[1:], **EXACT)


@pytest.mark.parametrize("x", INPUTS)
@pytest.mark.parametrize("half", [0, 1])
def test_copies(x, half):
    agree(together(dict(list(COPIES.items())[half::2])), INPUTS[x](), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.int64], ids=str)
def test_elements_of_every_width_move(dtype, instruction_set):
    def fn(x, i):
        return torch.cat([x, x.flip(1)], 1), F.pad(x, (2, 1)), x.t().contiguous(), x[:, i], x.tril()

    agree(fn, torch.randint(0, 3, (7, 37)).to(dtype), torch.randint(-37, 37, (21,)), **EXACT)


def test_copies_at_dynamic_sizes():
    table = {name: COPIES[name] for name in ("cat", "stack", "pad", "flip", "repeat", "triangles")}
    calls = [(torch.randn(shape),) for shape in [(5, 6, 19), (3, 17, 49), (9, 4, 7)]]
    agree_at_sizes(together(table), calls, **EXACT)


def test_factories():
    table = {
        "constant": lambda x: (torch.zeros(3, 5), torch.ones(7, dtype=torch.bool), torch.zeros(0, 2), torch.ones(())),
        "full": lambda x: (torch.full((2, 3), 7), torch.full((5,), -1.5), torch.full((3,), 0.1, dtype=torch.half)),
        "like": lambda x: (torch.zeros_like(x), torch.ones_like(x, dtype=torch.int32), torch.full_like(x, 2.5)),
        "new": lambda x: (x.new_zeros(4), x.new_ones(2, 3, dtype=torch.long), x.new_full((3,), 9)),
        "empty": lambda x: (torch.empty(3, 4).fill_(2), torch.empty_like(x).copy_(x), x.new_empty(3).zero_()),
        "arange": lambda x: (torch.arange(37), torch.arange(3, 20, 4), torch.arange(5, -6, -3), torch.arange(0)),
        "arange_typed": lambda x: (torch.arange(-1, 2, 0.25), torch.arange(9, dtype=torch.int16)),
        "literal": lambda x: (torch.tensor([1.0, 2.0, 3.0]) * x, torch.tensor(2) + x, torch.tensor([[1, 2]])),
    }
    agree(together(table), torch.randn(3, 5).t(), **EXACT)


def test_sizes_used_as_values():
    def fn(x):
        rows, columns = x.shape
        causal = torch.arange(rows)[:, None] >= torch.arange(columns)
        return causal, x * columns + rows // 2, torch.full((rows + 1, 2 * columns), rows % 3), x[: rows // 2] + 1

    agree_at_sizes(fn, [(torch.randint(9, shape),) for shape in [(5, 7), (17, 4), (49, 49)]], **EXACT)


GATHERS = {
    "embedding": lambda x, i: (F.embedding(i, x[0]), F.embedding(i.int(), x[:, 1], padding_idx=0)),
    "index": lambda x, i: (x[i], x[:, i[0]], x[..., i - 5]),
    "adjacent_indices": lambda x, i: x[:, i, i[0]],
    "separated_indices": lambda x, i: x[i[:, :1], :, i[0]],
    "index_of_an_index": lambda x, i: x[i[0][i]],
    "index_select": lambda x, i: (x.index_select(0, i[0]), x.index_select(-1, i[1].int())),
    "gather": lambda x, i: (x.gather(2, i[None]), x.gather(0, i[:, :, None].expand(-1, -1, 4))),
    "no_indices": lambda x, i: (x[i[0, :0]], x.index_select(1, i[0, :0])),
}


@pytest.mark.parametrize("x", INPUTS)
def test_gathers(x, instruction_set):
    agree(together(GATHERS), INPUTS[x](), torch.randint(5, (3, 6)), **EXACT)


def test_gathers_at_dynamic_sizes():
    calls = [(torch.randn(n, 9, 2 * n), torch.randint(5, (3, m))) for n, m in [(7, 6), (17, 8), (49, 5)]]
    agree_at_sizes(together(GATHERS), calls, **EXACT)


SCATTERS = {
    "index_put": lambda x, i: (x.index_put((i,), -x[:3]), x.index_put((i - 5, i), x[0, 0, 0])),
    "index_copy": lambda x, i: (x.index_copy(0, i, -x[:3]), x.index_copy(2, i, -x[..., :3])),
    "scatter": lambda x, i: x.scatter(2, i.expand(4, 2, 3), -x),
    "scatter_value": lambda x, i: x.scatter(1, i[:, None].expand(5, 3, 7), 2.5),
    "no_indices": lambda x, i: x.index_copy(0, i[:0], x[:0]),
}


@pytest.mark.parametrize("x", INPUTS)
def test_scatters(x):
    agree(together(SCATTERS), INPUTS[x](), torch.tensor([4, 0, 2]), **EXACT)


@pytest.mark.parametrize("count", [21, 20_000])
def test_repeated_indices_accumulate(count, instruction_set):
    def fn(x, i, source):
        return (
            x.index_add(0, i, source, alpha=2),
            x.index_put((i,), source, accumulate=True),
            x.scatter_add(0, i[:, None].expand_as(source), source),
            torch.zeros(5, dtype=torch.long).scatter_add(0, i, torch.ones_like(i)),
        )

    # Whole numbers add exactly in any order, so one lost update shows.
    agree(fn, torch.ones(5, 19), torch.randint(5, (count,)), torch.randint(9, (count, 19)).float(), **EXACT)


def test_scatters_at_dynamic_sizes():
    def fn(x, i, source):
        return x.index_copy(1, i, source), x.index_add(1, i, source)

    calls = [(torch.randn(3, n), torch.randperm(n)[:m], torch.randn(3, m)) for n, m in [(17, 5), (300, 49), (7, 7)]]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.bool], ids=str)
def test_copies_that_interleave_reverse_or_transpose(dtype, instruction_set):
    table = {f"stack {n}": lambda x, n=n: torch.stack([x[i : i + 30] for i in range(n)], -1) for n in (2, 3, 4)}
    table["repeat"] = lambda x: x.repeat_interleave(3, 1)
    table["flip"] = lambda x: x.flip(1)
    table["transpose"] = lambda x: x.t().clone(memory_format=torch.contiguous_format)
    agree(together(table), torch.randint(3 if dtype == torch.bool else 250, (70, 83)).to(dtype), **EXACT)


def test_operands_that_lie_different_ways(instruction_set):
    table = {
        "twice": lambda a, b, flags: torch.where(flags, a, b) * a - b,
        "flipped": lambda a, b, flags: (b + a.flip(1)) * (a + b),
        "resampled": lambda a, b, flags: a.index_select(1, flags.sum(0) // 2),
        "every third and fourth": lambda a, b, flags: (b.float().flatten()[::3] + 1, a[1::4].t() * 2),
        "reduced": lambda a, b, flags: (a[:, None, :2] - a[:, :2]).amax(-1).contiguous(),
        "stacked": lambda a, b, flags: (torch.cat([b, a * b, -a]), torch.cat([b.float(), a], 1), torch.stack([a, b])),
        "joined": lambda a, b, flags: torch.cat([b[:, :21] * 2, a[:, :3], -b], 1),
    }
    a, b = torch.randint(99, (83, 70)).float().t(), torch.randint(99, (70, 83)).double()
    agree(together(table), a, b, b > 50, **EXACT)


def test_columns_that_lie_near_and_far_apart(instruction_set):
    """The last vectors of a tensor are gathered, however near their lanes are."""
    near = [torch.arange(100) // 3, torch.arange(0, 300, 3), torch.arange(230, 300), torch.arange(0, 300, 5)]
    columns = torch.cat([*near, torch.arange(40).flip(0), torch.randint(300, (45,))])
    agree(lambda x, columns: x.index_select(1, columns), torch.randn(3, 300), columns, **EXACT)
