"""Programs that read numbers from data, branch and loop, by each way in and with sizes that vary."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from agreement import OPERATOR_BOUND, Net, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import agree, as_module, command, inspected, shipped
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

pytestmark = [needs_fusee, whole_build]
ANY_ROWS = {0: torch.export.Dim.DYNAMIC}


@pytest.fixture(params=["torch.compile", "fusee.compile", "file"])
def build(request, tmp_path):
    """Compiles for any size of dimension 0 of the first argument."""

    def by_this_way(model, *args, **options):
        if request.param == "file":
            sizes = (ANY_ROWS, *[None] * (len(args) - 1))
            return shipped(tmp_path, model, args, None, (sizes,) if isinstance(model, Net) else sizes, **options)
        if request.param == "fusee.compile":
            return torch.no_grad()(traced(model, **options))
        return compiled(model, dynamic=True, options=options)

    return by_this_way


def check(build, model, *calls, **options):
    """Nothing is compiled after the first call."""
    oracle, run = copy.deepcopy(model), build(model, *calls[0], **options)
    agree(oracle, run, *calls[0])
    with counting() as grown:
        for args in calls[1:]:
            agree(oracle, run, *args)
    assert (grown["kernels_compiled"], grown["fallback_calls"]) == (0, 0)


def with_positives(rows, count):
    x = -torch.rand(rows, 6) - 0.1
    x.view(-1)[torch.randperm(x.numel())[:count]] *= -1
    return x


def padded_to_eight(x):
    chosen = x[x > 0][:8]
    return F.pad(chosen, (0, 8 - chosen.shape[0]))


def the_best_few(x):
    chosen = x[x > 0]
    return chosen.topk(torch.sym_min(3, chosen.shape[0])).values


def split_by_counts(x):
    group = (x[:, 0] > 0).long() + (x[:, 1] > 0).long()
    counts = F.one_hot(group, 3).sum(0).tolist()
    parts = x[group.argsort(stable=True)].split(counts)
    return torch.cat([part * (number + 2) for number, part in enumerate(parts)])


def written_under_a_mask(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].cumsum(0)
    x[mask] *= 2
    return y


def a_branch_in_a_loop(x):
    def step(count, y):
        return count + 1, torch.cond(y.sum() > 0, lambda: y - 0.75, lambda: y * -0.5)

    return torch.while_loop(lambda count, y: count < (x > 0).sum(), step, (x.new_zeros((), dtype=torch.int64), x))


def a_loop_in_a_branch(x):
    def halved():
        return torch.while_loop(lambda y: y.abs().max() > 0.1, lambda y: (y / 2,), (x,))[0]

    return torch.cond((x > 0).any(), halved, lambda: x + 1)


def a_mask_in_a_loop(x):
    def step(i, total):
        return i + 1, total + x[x > i * 0.3].sum()

    return torch.while_loop(lambda i, total: i < 4, step, (x.new_zeros(()), x.new_zeros(())))[1]


def rows_by_a_counter(x):
    def step(i, rows):
        at, rows = i.item(), rows.clone()
        rows[at] = rows[at - 1] * 0.5 + x[at]
        return i + 1, rows

    return torch.while_loop(lambda i, rows: i < x.shape[0], step, (x.new_zeros((), dtype=torch.int64), x))[1]


def branches_of_other_sizes(x):
    chosen = torch.cond(x.sum() > 0, lambda: x[x[:, 0] > 0], lambda: torch.cat([x, x]))
    return chosen.exp(), chosen.sum(0)


def a_mask_in_a_branch_and_after_it(x):
    mask = x > 0
    return torch.cond(x[0, 0] > 0, lambda: x[mask].sum(), lambda: x.sum()), x[mask]


def a_running_mean(x):
    def step(mean, row):
        mean = 0.9 * mean + 0.1 * row
        return mean, (mean.clone(), row.sum())

    return scan(step, x.new_zeros(6), x), scan(step, x[0].clone(), x, reverse=True)


def a_scan_of_what_was_selected(x):
    rows = torch.cat([x[x[:, 0] > 0], x[:1]])
    return scan(lambda total, row: (total + row, total * row), x.new_ones(6), rows)


def numbers_in_arithmetic(x):
    count, first = (x > 0).sum().item(), x[0, 0].item()
    return x * first + count // 3, x.new_ones(count % 4 + 1), x * ((count & 5) << 1), x / max(count, 1), count * 0.5


def distinct(x):
    small, wide = (x * 4).long(), (x * 1e12).long()
    return [
        y.unique(return_inverse=True, return_counts=True) for y in (small, wide, x.round())
    ], small.abs().flatten().bincount()


PROGRAMS = {
    "masks": lambda x: (x[x > 0], x[x[:, 0] > 0, 1:] * 2, x.masked_select(x[0] > 0), (x > 0).nonzero()),
    "where": lambda x: (*torch.where(x > 0), x.argwhere(), (x > 0).nonzero(as_tuple=True)[1]),
    "a mask of a mask": lambda x: (lambda y: y[y > 0.5].sort().values)(x[x > 0]),
    "a returned count": lambda x: (x[x > 0].shape[0], (x > 0).any().item(), x.sum().item() > 0),
    "repeats": lambda x: x.repeat_interleave((x > 0).sum(1), dim=0),
    "a prefix": lambda x: x.flatten()[: (x > 0).sum().item()] * 2,
    "a suffix": lambda x: x.flatten()[-(x > 0).sum().item() - 1 :],
    "a row": lambda x: x[(x > 0).sum(1).argmax().item() - 1],
    "a product of selected rows": lambda x: (lambda y: (y @ y.t()).softmax(-1) @ y)(x[x[:, 0] > 0]),
    "map": lambda x: map_rows(lambda row, total: row.softmax(0) + total, x, x.sum(0)),
    **{
        program.__name__.replace("_", " "): program
        for program in (
            *(padded_to_eight, the_best_few, split_by_counts, written_under_a_mask, numbers_in_arithmetic, distinct),
            *(a_branch_in_a_loop, a_loop_in_a_branch, a_mask_in_a_loop, rows_by_a_counter, branches_of_other_sizes),
            *(a_mask_in_a_branch_and_after_it, a_running_mean, a_scan_of_what_was_selected),
        )
    },
}


UNTRACED_IN_2_11 = {
    *("fusee.compile-a row", "fusee.compile-rows by a counter"),
    *("file-a returned count", "file-distinct", "file-a scan of what was selected"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_all_data(build, name, request):
    if name in ("a returned count", "numbers in arithmetic") and "fusee.compile" in request.node.name:
        pytest.skip("its Python code compares numbers from data, which fusee.compile leaves to Dynamo")
    if torch.__version__ < "2.12" and request.node.callspec.id in UNTRACED_IN_2_11:
        pytest.skip("PyTorch 2.11 cannot trace it this way")
    counts = [(7, 20), (7, 0), (2, 1), (9, 54), (40, 100), (3, 2)]
    check(build, PROGRAMS[name], *[(with_positives(rows, count),) for rows, count in counts])


def test_a_branch_that_is_not_taken_does_not_raise(build):
    def fn(x, ids):
        return torch.cond(ids.max() < x.shape[0], lambda: x[ids] * 2, lambda: x[ids % 2] / (ids[0] - 1))

    check(build, fn, *[(torch.randn(5, 3), torch.tensor(ids)) for ids in ([1, 4], [2, 99])])


def test_state_is_written_at_a_position_from_data(build):
    def forward(self, x, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + x.shape[0] <= 16)
        self.cache.narrow(0, start, x.shape[0]).copy_(x)
        return self.cache.sum(0)

    model = Net(forward, cache=nn.Buffer(torch.zeros(16, 4)))
    oracle, calls = (
        copy.deepcopy(model),
        [(torch.randn(rows, 4), torch.tensor(at)) for rows, at in [(3, 0), (2, 14), (5, 4)]],
    )
    run = build(model, *calls[0])
    for x, position in calls:
        agree(oracle, run, x, position)
        # A failed call has written nothing.
        with pytest.raises(RuntimeError, match="assertion|Expected cond"):
            run(x, torch.tensor(15))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="bodies may not write to their inputs")
def test_bodies_write_to_tensors_from_outside(build):
    def fn(x, log):
        def step(i, y):
            log[0] += log[1] + y.sum()
            log[1] += 1
            return i + 1, y * 0.5

        def noted(y):
            log[2] = y.amax()
            return y + 1

        first = log[0]
        _, y = torch.while_loop(lambda i, y: i < (x > 0).sum(), step, (x.new_zeros(()), x * 2))
        return torch.cond(y.sum() > 0, noted, torch.neg, (y,)), first * 2

    check(build, fn, *[(with_positives(rows, count), torch.ones(3)) for rows, count in [(4, 3), (2, 0), (3, 18)]])


def test_an_operator_that_asks_about_a_count_gets_a_graph_for_each_answer(build):
    def fn(x):
        return torch.isin(torch.tensor([1, 2, 3]), (x[x > 0] * 5).long())

    run = build(fn, with_positives(40, 9))
    for count in (9, 0, 200, 1):
        agree(fn, run, with_positives(40, count))


def test_random_numbers_are_drawn_once_when_a_call_starts_over():
    def fn(x):
        chosen = x[x + torch.rand_like(x) * 0.01 > 0]
        return torch.isin(torch.tensor([1, 2]), chosen.long()), torch.rand(3)

    run = compiled(fn)
    for count in (9, 0):
        x = with_positives(7, count)
        torch.manual_seed(count)
        with counting() as grown:
            got = run(x)
        torch.manual_seed(count)
        torch.testing.assert_close(got, fn(x))
        assert grown["graphs"] == 1


@pytest.mark.parametrize("size", [2**31, 2**62, -3])
def test_a_size_that_no_memory_could_hold_is_an_error(build, size):
    def fn(x, size):
        return x.new_ones(size.item(), size.item()) * x.sum()

    x = torch.randn(3)
    run = build(fn, x, torch.tensor(2))
    agree(fn, run, x, torch.tensor(2))
    with pytest.raises(RuntimeError, match="no memory could hold" if size > 0 else "negative|assertion"):
        run(x, torch.tensor(size))
    agree(fn, run, x, torch.tensor(4))


def boxes_and_scores(count):
    corners = torch.rand(count, 2) * 60
    return torch.cat([corners, corners + torch.rand(count, 2) * 40], 1), torch.rand(count).round(decimals=2)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 1.0])
def test_suppression_keeps_torchvisions_boxes(build, threshold):
    def fn(table):
        return torchvision.ops.nms(table[:, :4], table[:, 4], threshold)

    tables = [torch.column_stack(boxes_and_scores(count)) for count in (30, 2, 700)]
    tables.append(tables[0][[0, 0, 1, 1]])
    tables.append(torch.zeros(3, 5))
    check(build, fn, *[(table,) for table in tables])


def test_a_detector_with_a_threshold_and_suppression(build):
    def forward(self, images):
        cells = self.head(images).permute(0, 2, 3, 1).flatten(0, 2)
        scores, labels = cells[:, 4:].sigmoid().max(1)
        passes = scores > 0.7
        boxes = torchvision.ops.box_convert(cells[passes, :4].exp(), "cxcywh", "xyxy")
        kept = torchvision.ops.nms(boxes + labels[passes, None] * 100, scores[passes], 0.45)[:20]
        return boxes[kept], scores[passes][kept], labels[passes][kept]

    model = Net(forward, head=nn.Conv2d(3, 7, 4, stride=4))
    check(build, model, *[(torch.randn(batch, 3, 32, 32) * scale,) for batch, scale in [(2, 1), (3, 0), (5, 3)]])


@pytest.mark.parametrize("options", [{"freeze": True}, {"quantize": "int8"}], ids=str)
def test_weights_are_packed_in_every_part(build, options):
    def forward(self, x):
        x = self.first(x)
        x = torch.cond(x.sum() > 0, self.second, lambda x: self.first(x) * 2, (x,))
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.second(x)), (x.new_zeros(()), x))[1]

    model = Net(forward, first=nn.Linear(64, 64), second=nn.Linear(64, 64))
    x = torch.randn(5, 64)
    with counting() as grown:
        run = build(model, x, **options)
        for scaled in (x * 9, x * -9):
            agree(model, run, scaled, within=0.05 if "quantize" in options else OPERATOR_BOUND)
    assert grown["rewrites.freeze_weights"] >= 4


LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, num_layers=2, bidirectional=True),
    "gru": lambda: nn.GRU(5, 7, num_layers=2),
    "rnn": lambda: nn.RNN(5, 7, bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_ships_for_any_length(tmp_path, name):
    import fusee

    model = Net(lambda self, x: self.layer(x), layer=LAYERS[name]()).eval()
    fusee.export(model, (torch.randn(6, 3, 5),), {}, tmp_path / "it.fusee", ((ANY_ROWS,),), target="native")
    loaded = fusee.load(tmp_path / "it.fusee")
    for length in (6, 1, 2, 3, 35, 100):
        agree(model, loaded, torch.randn(length, 3, 5))


@cpu_only
def test_a_longer_sequence_takes_no_more_code(tmp_path):
    layer, found = nn.LSTM(5, 7, num_layers=2).eval(), []
    for length in (10, 1000):
        shipped(tmp_path, as_module(layer), (torch.randn(length, 1, 5),))
        found.append(inspected(tmp_path / "model.fusee")["targets"][0]["steps"])
    assert found[0] == found[1]


def test_a_size_from_data_is_shown_as_unknown(tmp_path):
    shipped(tmp_path, lambda x: x[x[:, 0] > 0], (torch.randn(4, 3),))
    assert "f32[?, 3]" in command("inspect", tmp_path / "model.fusee")


def adds_its_counter(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + i.item()), (torch.tensor(0), x))


def scales_by_a_chosen_constant(x):
    a, b = torch.tensor(1), torch.tensor(2)
    return x * torch.cond(x.sum() > 0, lambda: a + 1, lambda: b + 5, ()).item()


@pytest.mark.parametrize("fn", [adds_its_counter, scales_by_a_chosen_constant])
def test_a_constant_that_passes_through_a_body_is_read_at_run_time(fn):
    run = torch.no_grad()(traced(fn))
    for x in (torch.rand(3), -torch.rand(5)):
        agree(fn, run, x)
