"""Mutation: through views, of inputs that overlap, and what the caller sees of it afterwards."""

import pytest
import torch
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, compiled, growth, needs_fusee, not_as_file

WRITABLE_VIEWS = {
    "whole": lambda x: x,
    "slice": lambda x: x[1:, -5:-1, ::3],
    "empty_slice": lambda x: x[:, 4:2],
    "select": lambda x: x[-1, :, 2],
    "element": lambda x: x[1, 2, 3],
    "permute": lambda x: x.permute(2, 0, 1)[3:],
    "unflatten": lambda x: x.unflatten(1, (2, -1))[:, 1],
    "split": lambda x: x.split([2, x.shape[1] - 2], 1)[1],
    "squeeze": lambda x: x[:, 2:3].squeeze(1).unsqueeze(0),
    "diagonal": lambda x: x.diagonal(1, 0, 2),
    "unfold": lambda x: x.unfold(2, 2, 3),
    "row_of_an_expansion": lambda x: x.expand(3, -1, -1, -1)[2, 1:],
    "detach": lambda x: x.detach()[0],
    "chain": lambda x: x.transpose(0, 2)[1:].diagonal(0, 1, 2).t()[:, 1::2],
}

INPUTS = {
    "contiguous": lambda: torch.randn(5, 6, 19),
    "permuted": lambda: torch.randn(19, 5, 6).permute(1, 2, 0),
    "sliced": lambda: torch.randn(6, 7, 40)[1:, 1:, 2::2],
}


def write_through_each_view(bases):
    return {name: view(bases[name]).add_(1) for name, view in WRITABLE_VIEWS.items()}


@pytest.mark.parametrize("x", INPUTS)
def test_writing_through_views_of_inputs(x):
    agree(write_through_each_view, {name: INPUTS[x]() for name in WRITABLE_VIEWS}, **EXACT)


@pytest.mark.parametrize("x", INPUTS)
def test_writing_through_views_of_results(x):
    def fn(x):
        bases = {name: x * 2 for name in WRITABLE_VIEWS}
        write_through_each_view(bases)
        return bases

    agree(fn, INPUTS[x](), **EXACT)


def test_writes_to_one_base_at_dynamic_sizes():
    def fn(x):
        for name in ("slice", "select", "permute", "split", "unfold"):
            WRITABLE_VIEWS[name](x).mul_(2).add_(1)
        return x + 1

    agree_at_sizes(fn, [(torch.randn(shape),) for shape in [(5, 8, 19), (7, 10, 33), (9, 12, 12)]], **EXACT)


@pytest.mark.only_by("torch.compile", "file")  # fusee.compile leaves as_strided to Dynamo.
def test_a_reshape_is_written_through_only_where_it_is_a_view():
    def fn(a, b, c):
        a.reshape(-1)[5:30:4] = 7
        b.t().reshape(-1)[5:30:4] = 7
        c.as_strided((3, 2), (9, 2), 4).neg_()
        return a.contiguous().add_(1), b.t().contiguous().add_(1), c.float().add_(1), c.double().add_(1)

    agree(fn, *(torch.randn(6, 7) for _ in range(3)), **EXACT)


def test_views_see_later_writes_and_results_do_not():
    def fn(x):
        row, column, earlier, cloned = x[1], x.t()[2], x * 2, x.clone()
        row.fill_(5)
        between = column + 0
        column.sub_(3)
        x.mul_(2)
        return earlier, cloned, between, row + 0, column

    agree(fn, torch.randn(4, 37), **EXACT)


def test_assignments():
    def fn(x, y, i):
        x[0] = 1.5
        x[1:3, ::2] = y[:10]
        x[:, -1] = y[:7].long()
        x[i] = y
        x[i, i] += 1
        x[4].masked_fill_(y > 0, -2)
        x[5:].t().index_copy_(0, i, y[:6].view(3, 2))
        x[2].index_add_(0, i, y[:3])
        x[3].scatter_(0, i, y)

    agree(fn, torch.randn(7, 19), torch.randn(19), torch.tensor([6, 0, 3]), **EXACT)


def test_a_write_reads_its_own_target_as_it_was():
    def fn(shifted, turned, flipped, scaled, swapped, gathered, i):
        shifted[1:] = shifted[:-1].clone()
        turned.copy_(turned.t() + 0)
        flipped.add_(flipped.flip(1))
        scaled.sub_(scaled[0].clone()).sub_(scaled.amax(0))
        first = swapped[0].clone()
        swapped[0] = swapped[1]
        swapped[1] = first
        gathered.copy_(gathered[i])

    agree(fn, *(torch.randn(300, 300) for _ in range(6)), torch.randperm(300), **EXACT)


def test_anchors_written_over_their_own_operands():
    def fn(a, b, weight):
        a.copy_(a @ weight)
        b.add_(b.softmax(0))
        return a + b

    agree(fn, torch.randn(70, 130), torch.randn(70, 130), torch.randn(130, 130), within=OPERATOR_BOUND)


def test_two_inputs_trade_values():
    def fn(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    agree(fn, torch.randn(5, 37), torch.randn(37, 5).t(), **EXACT)


def test_out_arguments():
    def fn(a, b, out):
        torch.mul(a, b, out=out[0])
        return torch.add(out[0], a, out=out[1])

    agree(fn, torch.randn(37), torch.randn(37), torch.zeros(3, 37), **EXACT)


def test_views_taken_in_place():
    def fn(x):
        y = x * 2
        flat = y.view(-1)
        y.t_().unsqueeze_(0)[0, 1].zero_()
        return y, flat + 1

    agree(fn, torch.randn(3, 5), **EXACT)


OVERLAPS = {
    "same": lambda x: (x[:4, :4],) * 2,
    "equal": lambda x: (x[:4, :4], x[:4, :4]),
    "shifted": lambda x: (x[:4, :4], x[1:5, 2:6]),
    "shifted_back": lambda x: (x[1:5, 2:6], x[:4, :4]),
    "transposed": lambda x: (x[:4, :4], x[:4, :4].t()),
    "interleaved": lambda x: (x[:4, ::2], x[:4, 1::2]),
    "apart": lambda x: (x[:4, :4], x[4:, :4]),
}


def write_both(a, b):
    before = b * 2
    a.add_(1)
    between = b * 2
    b.mul_(2)
    return before, between, a + b, a[1:]


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_inputs_that_overlap(overlap):
    agree(write_both, *OVERLAPS[overlap](torch.randn(8, 8)), **EXACT)


def test_overlap_that_changes_between_calls():
    # Sizes and strides stay the same, so no guard of Dynamo's notices.
    run, x = compiled(write_both), torch.randn(8, 8)
    for overlap in ("shifted", "apart", "equal", "shifted_back", "shifted"):
        agree(write_both, *OVERLAPS[overlap](x), run=run, **EXACT)
    agree(write_both, x[:4, :4], torch.randn(8, 8)[:4, :4], run=run, **EXACT)


@not_as_file
def test_a_storage_offset_that_changes_between_calls():
    def fn(row):
        row[2:].neg_()
        return row[1::2]

    run, got = compiled(fn), torch.randn(5, 9)
    want = got.clone()
    for i in (0, 3, 1):
        assert run(got[i]).storage_offset() == fn(want[i]).storage_offset()
        assert torch.equal(got, want)


def test_only_written_inputs_get_a_new_version():
    def fn(whole, part, read):
        whole.add_(read)
        part[1:3].zero_()

    run, args = compiled(fn), [torch.randn(9), torch.randn(2, 9)[1], torch.randn(9)]
    for _ in range(2):
        before = [t._version for t in args]
        run(*args)
        assert [t._version > version for t, version in zip(args, before, strict=True)] == [True, True, False]


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight, x = torch.randn(9, requires_grad=True), torch.randn(9)
    loss = (weight * x).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mutation_in_inference_mode():
    def fn(x):
        return x[1].add_(1), x * 2

    with torch.inference_mode():
        agree(fn, torch.randn(3, 9), **EXACT)


@not_as_file
def test_returned_aliases_stay_linked():
    def fn(x):
        y = x * 2
        return x.add_(1), x[1], y, y.t()

    x = torch.randn(3, 5)
    same, row, y, turned = compiled(fn)(x)
    assert same is x
    versions = x._version, y._version
    row.fill_(7)
    turned[0] = 8
    assert x[1].eq(7).all() and y[:, 0].eq(8).all()
    assert x._version > versions[0] and y._version > versions[1]


@not_as_file
def test_a_buffer_carries_state_from_call_to_call():
    class History(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(6, 9))
            self.register_buffer("count", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            self.rows.index_copy_(0, self.count, x)
            self.count += 1
            return self.rows.amax(0)

    model, reference = History(), History()
    run = compiled(model)
    for x in torch.randn(5, 1, 9):
        assert torch.equal(run(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **EXACT)


ROW_WRITES = {
    "assigned": lambda cache, row, i: cache[7].copy_(row),
    "added": lambda cache, row, i: cache[7:8].add_(row),
    "column": lambda cache, row, i: cache.t()[7].copy_(row),
    "index_copy": lambda cache, row, i: cache.index_copy_(0, i, row[None]),
    "index_put": lambda cache, row, i: cache.index_put_((i,), row),
    "scatter": lambda cache, row, i: cache.scatter_(0, i.expand(1, 1024), row[None]),
}


@needs_fusee
@pytest.mark.parametrize("write", ROW_WRITES)
def test_writing_one_row_of_a_large_input_copies_nothing(write):
    def fn(cache, row, i):
        ROW_WRITES[write](cache, row * 2, i)
        return cache.amax(1)

    cache = torch.randn(1024, 1024)
    grown = growth(fn, cache, torch.randn(1024), torch.tensor([7]), **EXACT)
    assert grown["graphs"] == 1
    assert grown["arena_bytes"] < cache.nbytes / 64
