"""Sizes and numbers that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    Net,
    agree,
    compiled,
    counting,
    device_options,
    needs_fusee,
    not_as_file,
    not_in_2_11,
    refuses,
    together,
    traced,
)

pytestmark = needs_fusee
NAN = float("nan")


def with_positives(count, shape=(7, 5)):
    x = -torch.rand(shape) - 0.1
    x.view(-1)[torch.randperm(x.numel())[:count]] *= -1
    return x


def agree_once_compiled(fn, calls, dynamic=False, **tolerance):
    """The first of `calls` compiles everything that the others need."""
    run = compiled(fn, dynamic=dynamic)
    agree(fn, *calls[0], run=run, **tolerance)
    with counting() as grown:
        for args in calls[1:]:
            agree(fn, *args, run=run, **tolerance)
    assert (grown["graphs"], grown["kernels_compiled"], grown["fallback_calls"]) == (0, 0, 0)
    assert grown["kernel_launches"] > 0


def at_counts(first=9):
    return [(with_positives(count),) for count in (first, 0, 1, 2, 35, 17)]


@pytest.mark.parametrize("first", [9, 0, 1])
def test_one_compile_serves_every_count(first):
    def fn(x):
        chosen = x[x > 0]
        return (x > 0).nonzero(), chosen * 2, chosen.sum(), chosen.shape[0]

    agree_once_compiled(fn, at_counts(first))


@not_as_file
@pytest.mark.parametrize("compiler", [compiled, traced])
def test_a_count_of_one_is_squeezed_by_a_call_that_writes(compiler):
    def fn(x):
        x.mul_(2)
        return (x > 0).nonzero()[:, :1].squeeze(), x[x > 0].squeeze(-1) * 2

    run = compiler(fn)
    for (x,) in at_counts():
        agree(fn, x, run=torch.no_grad()(run), **EXACT)


@not_in_2_11("such a graph falls back")
def test_counts_of_an_empty_input():
    nothing = torch.zeros(0, dtype=torch.long)
    agree(lambda x: (x.bincount(), x.bincount(minlength=3)), nothing, **EXACT)
    agree(lambda x: x.repeat_interleave(x), nothing, **EXACT)


def test_open_slices_of_a_selection():
    def fn(x):
        chosen = x[x > 0]
        return chosen[1:] * 2, chosen[-2:] * 2, chosen[1 : 10**12] * 2

    agree_once_compiled(fn, at_counts())


def test_a_selection_is_scattered_back():
    agree_once_compiled(lambda x: x.masked_scatter(x > 0, x[x > 0] * 2), at_counts())


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_unique_integers_that_lie_close_together_or_far_apart(dtype):
    def fn(x):
        return x.unique(return_inverse=True, return_counts=True)

    run, limits = compiled(fn), torch.iinfo(dtype)
    close = torch.randint(-9, 9, (6, 5)).to(dtype)
    for x in (close, close * 11, torch.where(close > 0, limits.max, limits.min).to(dtype), close * 0 + limits.max):
        agree(fn, x, run=run)


def test_ways_to_select():
    table = {
        "where": lambda x: torch.where(x > 0),
        "rows": lambda x: x[x[:, 0] > 0],
        "columns": lambda x: x[1:, x[0] > 0],
        "masked_select": lambda x: x.t().masked_select(x[:, 1] > 0),
        "twice": lambda x: (lambda y: y[y > 0.5])(x[x > 0]),
        "nan": lambda x: torch.where(x > 0, NAN, -0.0).view(7, 1, 5).nonzero(),
    }
    agree_once_compiled(together(table), at_counts(), **EXACT)


def test_masks_of_one_element_and_of_none():
    def fn(x, empty):
        return (x > 0).nonzero(), empty.nonzero(), empty[empty > 0], empty.long().flatten().unique()

    run = compiled(fn)
    for value in (1.0, -1.0):
        agree(fn, torch.tensor(value), torch.empty(2, 0), run=run, **EXACT)


def test_work_on_what_was_selected():
    def fn(x, weight):
        rows = x[x[:, 0] > 0]
        scores = rows @ weight
        return {
            "rows": (F.layer_norm(scores, (6,)), scores.softmax(1), scores.argmax(1), rows.flatten()),
            "across": (rows.t() @ rows, rows.mean(0), rows.sum(0), rows.cumsum(0), (rows > 0).any(), (rows > 0).all()),
            "joined": (torch.cat([rows, x]), rows[:, 1].sort().values, rows.flip(0), torch.arange(len(rows))),
        }

    weight = torch.randn(5, 6)
    calls = [(with_positives(count), weight) for count in (20, 0, 35)]
    calls.append((torch.cat([with_positives(0, (6, 5)), torch.rand(1, 5)]), weight))
    agree_once_compiled(fn, calls, within=OPERATOR_BOUND)


def test_writing_under_masks():
    def fn(x):
        y, z, mask = x.clone(), x * 2, x > 0
        y[mask] = x[mask].cumsum(0)
        z[:, mask[0]] += 1
        x[mask] *= 3
        return y, z, z.index_put((mask,), y[mask], accumulate=True)

    agree_once_compiled(fn, at_counts(), within=OPERATOR_BOUND)


def test_a_mask_that_changes_between_two_uses():
    def fn(x):
        mask = x > 0
        before = x[mask]
        mask[0] = True
        return before, x[mask]

    agree_once_compiled(fn, at_counts(), **EXACT)


def test_views_and_writes_reach_across_stages():
    def fn(x):
        y = x + 1
        row, column = y[0], x[:, 1]
        x.mul_(2)
        positions = (x > 0).nonzero()
        chosen = x[x < 0]
        row.add_(positions.shape[0])
        chosen = chosen[chosen < -1]
        column.zero_()
        return y, row, column, chosen, positions[:, 0], positions.t_()

    agree_once_compiled(fn, at_counts(), **EXACT)


def test_two_views_of_one_result_enter_a_stage_that_writes():
    def fn(x):
        y = x + 1
        row = y[2]
        row += x[x > 0].sum()
        return y * 2

    run = compiled(fn)
    for (x,) in at_counts()[:3]:
        agree(fn, x, run=run, within=OPERATOR_BOUND)


def test_dynamic_inputs_too():
    def fn(x):
        return x[x[:, 0] > 0].view(-1) + x.shape[1], x.relu().nonzero()

    calls = [
        (with_positives(count, shape),) for count, shape in [(20, (7, 5)), (0, (3, 9)), (1, (2, 2)), (300, (40, 33))]
    ]
    agree_once_compiled(fn, calls, dynamic=True, **EXACT)


def test_numbers_out_of_tensors():
    def fn(x):
        count, total, is_any = (x > 0).sum().item(), x[0, 0].item(), (x > 0).any().item()
        low, high = (x[:2, 0] * 9).long().tolist()
        return x * total + count, x.new_ones(count, 2), x + (high - low), x / (1 + abs(total)), count, total * 2, is_any

    calls = at_counts()
    calls[3][0][0, 0] = 0.0
    run = compiled(fn)
    agree(fn, *calls[0], run=run)
    with counting() as grown:
        for (x,) in calls:
            assert agree(fn, x, run=run)[4:] == fn(x)[4:]
    assert grown["kernels_compiled"] == 0


@pytest.mark.parametrize("first", [NAN, 0.25])
def test_a_float_that_is_not_finite(first):
    calls = [(torch.tensor([value, 2.0]),) for value in (first, 3.0, float("-inf"), NAN, -0.0)]
    agree_once_compiled(lambda x: x * x[0].item(), calls, **EXACT)


def test_a_number_as_a_bound_and_as_an_index():
    def fn(x, bounds):
        end, row = bounds.tolist()
        return x[:end] * 2, x[row] + 1, x[x > 0][:3]

    run = compiled(fn)
    for count, bounds in [(9, [3, 2]), (0, [0, 0]), (1, [7, 6]), (2, [9, -1]), (5, [-2, -7])]:
        agree(fn, with_positives(count), torch.tensor(bounds), run=run, **EXACT)
    with pytest.raises((IndexError, RuntimeError)):
        run(with_positives(4), torch.tensor([3, 7]))


def test_repeats_from_a_tensor():
    def fn(x, repeats):
        return x.repeat_interleave(repeats, dim=0), torch.repeat_interleave(repeats.int())

    x = torch.randn(4, 3)
    calls = [(x, torch.tensor(repeats)) for repeats in ([2, 0, 3, 1], [0, 0, 0, 0], [0, 0, 1, 0], [40, 1, 0, 0])]
    agree_once_compiled(fn, calls, **EXACT)
    assert "negative" in refuses(fn, calls[0], (x, torch.tensor([2, -1, 3, 1])))


def test_repeats_must_add_up_to_a_given_size():
    def fn(repeats):
        return torch.repeat_interleave(repeats, output_size=5)

    refuses(fn, (torch.tensor([2, 0, 3]),), (torch.tensor([2, 0, 2]),))


def test_unique_and_bincount():
    table = {
        "unique": lambda x: x.view(2, 3).unique(return_inverse=True, return_counts=True),
        "consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
        "bincount": lambda x: (x.bincount(), x.bincount(x * 0.5, minlength=4)),
    }
    calls = [(torch.tensor(values),) for values in ([3, 3, 1, 7, 1, 1], [0] * 6, [5, 4, 3, 2, 1, 90])]
    agree_once_compiled(together(table), calls, **EXACT)
    assert "negative" in refuses(torch.bincount, calls[0], (-calls[0][0],))


def test_a_check_raises_and_the_next_call_works():
    def fn(x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] <= 10)
        with torch.autocast(x.device.type):
            torch._check((x < 0).sum().item() != 30)
        return chosen + 1

    for bad in (11, 5):
        refuses(fn, (with_positives(9),), (with_positives(bad),))
        assert not torch.is_autocast_enabled(torch.empty(0).device.type)


@pytest.mark.parametrize(
    "use", [torch.max, torch.argmin, lambda y: y[0], lambda y: y[torch.tensor([0])]], ids=["max", "argmin", "0", "[0]"]
)
def test_what_needs_an_element_raises_without_one(use):
    refuses(lambda x: use(x[x > 0]), (with_positives(9),), (with_positives(0),))


def test_values_that_do_not_fit_their_mask():
    def fn(x, values):
        x[x > 0] = values

    refuses(fn, (with_positives(4), torch.randn(4)), (with_positives(5), torch.randn(4)))


def test_random_numbers_and_autocast_across_stages():
    def fn(x):
        noise = torch.rand_like(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            rows = x[noise[:, 0] > 0.5]
            product = rows @ torch.eye(5)
        return product, torch.rand(len(rows)), rows @ torch.eye(5)

    run, x = compiled(fn), torch.randn(7, 5)
    for seed in range(3):
        torch.manual_seed(seed)
        got = run(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(got, fn(x), **EXACT)


@torch.library.custom_op("fusee_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def test_a_custom_operator_whose_size_depends_on_data():
    agree_once_compiled(lambda x: positives(x * 2) + 1, at_counts(), **EXACT)


def test_unique_slices():
    table = {
        "rows": lambda x: (x > 0).long().unique(dim=0, return_inverse=True, return_counts=True),
        "columns": lambda x: x.sign().unique(dim=1),
        "runs": lambda x: (x > 0).float().unique_consecutive(dim=0, return_counts=True),
    }
    agree_once_compiled(together(table), at_counts(), **EXACT)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        weights, chosen = x[:, :2].softmax(1).max(1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(chosen == number)
            mixed.index_add_(0, tokens, F.silu(expert(x[tokens])) * weights[tokens, None])
        return mixed


@pytest.mark.parametrize("exported", [False, True])
def test_a_mixture_of_experts(exported):
    model, calls = Experts(), [(torch.randn(9, 8),) for _ in range(4)]
    calls[1][0][:, 0] = calls[2][0][1:, 0] = 9
    with torch.inference_mode(not exported):
        model = torch.export.export(model, calls[0]).module() if exported else model
        agree_once_compiled(model, calls, within=OPERATOR_BOUND)


def test_dynamos_switches_instead_of_fullgraph():
    def fn(x):
        return x[x > 0] * x.max().item()

    torch._dynamo.reset()
    run = torch.compile(fn, backend="fusee", options={"fallback": False, **device_options()})
    switches = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
    with switches, counting() as grown:
        for (x,) in at_counts():
            agree(fn, x, run=run)
    assert grown["graphs"] == 1


def test_a_branch_is_the_first_to_write_a_buffer():
    def forward(self, x):
        def count(x):
            self.total.add_(x)
            return x * 2

        return torch.cond(x.sum() > 0, count, lambda x: x + self.total, (x,))

    model = Net(forward, total=torch.zeros(3))
    run = traced(model)
    with torch.no_grad():
        results = [run(torch.full((3,), value))[0].item() for value in (1.0, 2.0, -1.0, -1.0)]
    assert results == [2, 4, 2, 2]


def test_unique_slices_along_a_dimension_counted_from_the_last():
    agree(lambda x: x.unique_consecutive(dim=-1), torch.randint(2, (2, 9)), **EXACT)
