"""Small programs of the kinds that shipped compilers have got wrong. Eager is the oracle."""

import pytest
import torch
import torch.nn.functional as F
from agreement import agree, compiled, not_as_file, refuses

NAN = float("nan")


def test_a_copy_keeps_the_value_from_before_its_source_changed():
    def fn(target, source):
        target[:] = source[:]
        source += 1

    agree(fn, torch.zeros(3, 5), torch.randn(3, 5))


def test_inputs_that_overlap_only_on_a_later_call():
    def fn(a, b):
        return a.mul_(3) + b

    run, base = compiled(fn), torch.ones(9)
    agree(fn, torch.ones(5), torch.ones(5), run=run)
    agree(fn, base[:5], base[3:8], run=run)


def test_an_identity_result_has_its_own_storage():
    agree(lambda x: (x * 1, x + 0, x / 1.0), torch.randn(6))


def test_a_returned_view_shares_its_base():
    agree(lambda x: (x.t(), x[1:, ::2]), torch.randn(4, 6))


def test_a_result_survives_the_next_call():
    run, x = compiled(lambda x: x.exp()), torch.randn(64)
    first = run(x)
    for _ in range(4):
        run(-x)
    torch.testing.assert_close(first, x.exp())


def test_channels_last_stays_channels_last():
    x = torch.randn(2, 3, 4, 2, 3).contiguous(memory_format=torch.channels_last_3d)
    agree(lambda x: F.interpolate(x, size=(5, 4, 7)), x)


def test_integer_division_signs():
    a, b = torch.tensor([-7, 7, -7, 7, 0]), torch.tensor([2, -2, -2, 2, -3])
    agree(lambda a, b: (a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc")), a, b)


def test_integer_division_by_zero_raises():
    refuses(
        lambda a, b: a // b, (torch.tensor([4, 6]), torch.tensor([2, 3])), (torch.tensor([4, 6]), torch.tensor([2, 0]))
    )


def test_float_floor_division_near_a_whole_number():
    agree(lambda x: x // 0.1, torch.tensor([1.0, 2.0, -1.0, 0.5]))


def test_nan_wins_argmax_and_ties_go_to_the_first():
    agree(lambda x: (x.argmax(1), x.amax(1), x.relu()), torch.tensor([[NAN, 3.0, 1.0], [2.0, 2.0, 0.0]]))


def test_a_fully_masked_attention_row():
    q, k, v = torch.randn(3, 2, 2, 9, 16).unbind()
    mask = torch.ones(9, 9, dtype=torch.bool)
    mask[4] = False
    agree(lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m), q, k, v, mask)


def test_narrow_integers_wrap_before_they_widen():
    agree(lambda x: (x + x).to(torch.int32), torch.tensor([100, 128, 200], dtype=torch.uint8))


def test_a_cast_there_and_back_rounds():
    agree(lambda x: x.half().float(), torch.arange(20.0) / 3, rtol=0, atol=0)


def test_concatenating_an_empty_cache():
    agree(lambda past, new: torch.cat([past, new], -2), torch.empty(0), torch.randn(1, 2, 3, 8))


def test_a_negative_embedding_id_raises():
    table = torch.randn(6, 4)
    refuses(F.embedding, (torch.tensor([1, 5]), table), (torch.tensor([1, -1]), table))


def test_a_negative_index_counts_from_the_end():
    agree(lambda x, i: x[:, i], torch.randn(2, 7, 5), torch.tensor([-1, 0, -7]))


def test_layer_norm_far_from_zero():
    agree(lambda x: F.layer_norm(x, (8,)), 30000 + torch.arange(8.0).view(1, 8), rtol=1e-2, atol=1e-2)


def test_ceil_mode_adds_no_window_that_starts_outside():
    agree(lambda x: F.max_pool2d(x, 1, 2, ceil_mode=True), torch.randn(1, 2, 8, 5))


def test_same_padding_with_an_even_kernel():
    agree(lambda x, w: F.conv1d(x, w, padding="same"), torch.randn(1, 3, 17), torch.randn(5, 3, 4))


def test_a_scale_factor_that_leaves_the_size_alone():
    agree(lambda x: F.interpolate(x, scale_factor=(1.2, 1.5)), torch.randn(1, 1, 4, 6))


def test_softmax_over_another_dimension_is_not_attention():
    q, k, v = torch.randn(3, 3, 2, 5, 8).unbind()
    agree(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(0) @ v, q, k, v)


def test_a_fused_intermediate_with_a_second_reader():
    def fn(x, w):
        y = F.conv2d(x, w, padding=1)
        return y.relu(), y + 1

    agree(fn, torch.randn(1, 3, 9, 9), torch.randn(4, 3, 3, 3))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict(torch.nn.Linear(96, 80).state_dict()),
        lambda m: m.load_state_dict(torch.nn.Linear(96, 80).state_dict(), assign=True),
        lambda m: m.weight.data[41, 7:9].add_(1),
    ],
    ids=["loaded", "assigned", "through-data"],
)
@not_as_file
def test_changed_weights_are_seen(change):
    model, x = torch.nn.Linear(96, 80), torch.randn(32, 96)
    run = compiled(model)
    agree(model, x, run=run)
    change(model)
    agree(model, x, run=run)


def test_a_python_float_that_changes_between_calls():
    def fn(x, limit):
        return F.silu(x).clamp(max=limit)

    run, x = compiled(fn), torch.randn(3, 20)
    for limit in (0.5, 0.25, 0.125, 0.5):
        agree(fn, x, limit, run=run)


def test_a_dynamic_size_that_turns_out_to_be_one():
    def fn(a, b):
        return a.view(-1, 3) * b.view(-1, 3)

    run = compiled(fn, dynamic=True)
    for m, n in ((3, 12), (12, 12), (6, 3)):
        agree(fn, torch.randn(m), torch.randn(n), run=run)
