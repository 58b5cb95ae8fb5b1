"""Scaled dot-product attention: lengths around the tile edges, masks, grouped heads and layouts."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    DEVICE,
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    assert_matches,
    compiled,
    counting,
    cpu_only,
    needs_fusee,
)
from test_frozen_weights import SETS

attention = F.scaled_dot_product_attention

# Queries, keys, head size.
SIZES = [
    (1, 1, 8),
    (1, 700, 64),
    (2, 17, 5),
    (5, 300, 32),
    (7, 2, 80),
    (17, 17, 16),
    (49, 700, 24),
    (197, 197, 64),
    (300, 49, 128),
]


def operands(queries, keys, size, batch=2, heads=3, key_heads=None):
    k, v = (torch.randn(batch, key_heads or heads, keys, size) for _ in range(2))
    return torch.randn(batch, heads, queries, size), k, v


def plain_and_causal(q, k, v):
    return {"plain": attention(q, k, v), "causal": attention(q, k, v, is_causal=True)}


def masked(q, k, v, mask):
    return attention(q, k, v, mask)


def padding(queries, keys):
    """The first sequence is padded on the left and the second on the right, by whole blocks of keys."""
    mask = torch.ones(2, 1, 1, keys, dtype=torch.bool)
    mask[0, ..., : keys * 2 // 3] = mask[1, ..., keys // 3 + 1 :] = False
    return mask


def additive(mask, value):
    return torch.zeros(mask.shape).masked_fill(~mask, value)


def with_dead_rows(queries, keys):
    mask = torch.rand(queries, keys) < 0.5
    mask[::3] = False
    return mask


MASKS = {
    "random": lambda queries, keys: torch.rand(2, 3, queries, keys) < 0.5,
    "padding": padding,
    "expanded": lambda queries, keys: padding(queries, keys).expand(2, 1, queries, keys),
    "window": lambda queries, keys: torch.ones(queries, keys, dtype=torch.bool).triu(100).tril(110),
    "late_window": lambda queries, keys: torch.ones(queries, keys, dtype=torch.bool).triu(250),
    "dead_rows": with_dead_rows,
    "bias": lambda queries, keys: torch.randn(1, 3, keys, queries).mT,
    "minus_infinity": lambda queries, keys: additive(padding(queries, keys), -math.inf),
    # Unlike -inf, the lowest finite value makes a fully masked row the mean of the values.
    "lowest_finite": lambda queries, keys: additive(with_dead_rows(queries, keys), torch.finfo().min),
}


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes(size, instruction_set):
    agree(plain_and_causal, *operands(*size), within=OPERATOR_BOUND)


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, instruction_set):
    if (mask, DEVICE) == ("lowest_finite", "cuda"):
        pytest.skip("eager's answer depends on the kernel that it picks")

    def fn(q, k, v, mask):
        return attention(q, k, v, mask), attention(q[:, :, -1:], k, v, mask[..., -1:, :])

    agree(fn, *operands(49, 300, 16), MASKS[mask](49, 300), within=OPERATOR_BOUND)


@pytest.mark.parametrize(("queries", "key_heads"), [(1, 2), (49, 2), (17, 1)])
def test_grouped_heads(queries, key_heads, instruction_set):
    def fn(q, k, v):
        def repeated(x):
            return x[:, :, None].expand(-1, -1, 6 // key_heads, -1, -1).flatten(1, 2)

        return attention(q, k, v, enable_gqa=True), attention(q, repeated(k), repeated(v), is_causal=True)

    agree(fn, *operands(queries, 70, 16, heads=6, key_heads=key_heads), within=OPERATOR_BOUND)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v)],
        lambda q, k, v: (q[:, :, 1::2], k[:, :, 5:40], v[:, :, :35]),
        lambda q, k, v: (q[..., ::2], k[..., 1::2], v.mT.contiguous().mT),
        lambda q, k, v: (q, k, v[..., :7]),
        lambda q, k, v: (q[0], k[0], v[0]),
        lambda q, k, v: (q, k[:1], v[:1]),
        lambda q, k, v: (q[:0], k[:0], v[:0]),
        lambda q, k, v: (q.double(), k.double(), v.double()),
    ],
    ids=["heads_inside", "sliced", "strided", "narrow_values", "rank_three", "shared_keys", "empty", "float64"],
)
def test_operands(change):
    agree(plain_and_causal, *change(*operands(17, 49, 16)), within=OPERATOR_BOUND)


def test_broadcast_batches_and_unlike_groups():
    def fn(q, k, v, mask):
        return {
            "rank_two": attention(q[0, 0], k[0, 0], v[0, 0], mask),
            "rank_five": attention(q.unflatten(1, (2, 3)), k[:, :, None], v[:, :, None], mask),
            "one_query_batch": attention(q[:1, :2], k, v),
            "unlike_groups": attention(q, k, q[:, :3, :7, :5], mask, enable_gqa=True),
            "no_keys": attention(q[:, :2], k[:, :, :0], v[:, :, :0]),
        }

    agree(fn, *operands(9, 7, 8, heads=6, key_heads=2), torch.rand(9, 7) < 0.7, within=OPERATOR_BOUND)


def test_attention_inside_another_function():
    layer = torch.nn.MultiheadAttention(32, 2).eval()

    def fn(x, memory, padded):
        return layer(x, memory, memory, key_padding_mask=padded, need_weights=False)[0]

    agree(fn, torch.randn(5, 2, 32), torch.randn(9, 2, 32), ~padding(5, 9).view(2, 9), within=OPERATOR_BOUND)


def test_bfloat16():
    agree(plain_and_causal, *(t.bfloat16() for t in operands(17, 300, 16)), within=2e-2)


@needs_fusee
@cpu_only
@pytest.mark.parametrize("name", [name for name in SETS if "amx" in name or "bf16" in name])
@pytest.mark.parametrize("size", [(16, 16, 32), (197, 197, 64), (70, 130, 40)], ids=str)
def test_products_in_bfloat16(size, name, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", name)

    def fn(q, k, v, mask):
        return {**plain_and_causal(q, k, v), "masked": masked(q, k, v, mask)}

    q, k, v = (t.bfloat16() for t in operands(*size))
    agree(fn, q, k, v, padding(*size[:2]), within=2e-2)
    # These instructions take subnormals for zero, which shows that they multiplied the values.
    assert compiled(lambda q, k, v: attention(q, k, v))(q, k, torch.full_like(v, 2.0**-130)).count_nonzero() == 0


@pytest.mark.skipif(DEVICE != "cuda", reason="needs tensor cores")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)], ids=str)
@pytest.mark.parametrize(
    "size", [(16, 16, 32), (128, 128, 64), (197, 197, 80), (70, 300, 256), (1, 3000, 128), (1500, 1500, 64)], ids=str
)
def test_tensor_cores(size, dtype, bound):
    def fn(q, k, v, mask):
        grouped = attention(q, k[:, :2], v[:, :2], enable_gqa=True)
        return {**plain_and_causal(q, k, v), "masked": masked(q, k, v, mask), "grouped": grouped}

    agree(fn, *(t.to(dtype) for t in operands(*size, heads=6)), padding(*size[:2]), within=bound)


def test_scores_too_large_to_exponentiate(instruction_set):
    # Whole-number scores are exact. They rise along the keys, so the running maximum keeps moving.
    q, k = torch.randint(1, 4, (1, 2, 17, 8)).float(), torch.randint(3, (1, 2, 300, 8)).float()
    k[..., 0] += torch.arange(300)

    def fn(q, k, v):
        return attention(q, k, v, scale=1.0), attention(-q, k + 100, v, scale=1.0)

    agree(fn, q, k, torch.randn(1, 2, 300, 8), within=1e-4)


def test_dynamic_lengths(instruction_set):
    def fn(q, k, v, mask):
        return attention(q, k, v, mask), attention(q, k, v, is_causal=True)

    lengths = [(5, 7), (2, 700), (17, 17), (49, 2), (197, 300), (300, 65), (1, 49)]
    calls = [(*operands(queries, keys, 16), padding(queries, keys)) for queries, keys in lengths]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 7), (2, 49), (1, 197)])
def test_between_projections(batch, length, instruction_set):
    def fn(x, into, out):
        q, k, v = F.linear(x, into).view(batch, length, 3, 4, 12).permute(2, 0, 3, 1, 4)
        return F.linear(attention(q, k, v).transpose(1, 2).flatten(2), out) + x

    agree(fn, torch.randn(batch, length, 48), torch.randn(144, 48) / 7, torch.randn(48, 48) / 7, within=OPERATOR_BOUND)


@needs_fusee
def test_the_score_matrix_is_never_stored():
    with counting() as grown:
        agree(masked, *operands(2048, 2048, 8, heads=1), padding(2048, 2048), within=OPERATOR_BOUND)
    assert grown["graphs"] == 1
    assert grown["arena_bytes"] < 2048 * 2048


@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float32), (21, torch.float16)], ids=str)
def test_one_query_over_a_growing_cache(size, dtype, instruction_set):
    def fn(q, k, v, mask):
        return attention(q, k.float(), v.float(), mask, enable_gqa=True)

    calls = [(*operands(1, keys, size, heads=6, key_heads=2), padding(1, keys)) for keys in (7, 16, 17, 300)]
    agree_at_sizes(fn, [(q, k.to(dtype), v.to(dtype), mask) for q, k, v, mask in calls], within=OPERATOR_BOUND)


@needs_fusee
@cpu_only
def test_one_query_skips_keys_behind_the_lowest_float_unless_all_are():
    q, k, v = operands(1, 300, 32)
    bias, run = torch.randn(1, 300), compiled(masked)
    for shown in (0, 40):
        mask = bias.where(torch.arange(300) < shown, torch.finfo().min)
        want = masked(q, k, v, mask)
        if shown:
            v[:, :, 64:] = torch.nan
        assert_matches(run(q, k, v, mask), want, within=OPERATOR_BOUND)


@needs_fusee
@pytest.mark.parametrize("queries", [1, 20])
def test_the_empty_end_of_a_cache_is_not_read(queries):
    (q, k, v), filled = operands(queries, 1024, 32), (torch.arange(1024) < 100)[None]
    want = masked(q, k, v, filled)
    k[:, :, 256:] = v[:, :, 256:] = torch.nan
    assert_matches(compiled(masked)(q, k, v, filled), want, within=OPERATOR_BOUND)
