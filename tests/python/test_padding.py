"""Padding and dead rows are not computed, and no result shows it."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from agreement import MODEL_BOUND, Net, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import assert_same, command, saved, shipped
from test_models import scrambled
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only]

WIDTH = 48
SIZES = dict(vocab_size=100, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=3, intermediate_size=80)
SPECIAL_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)
CONFIGS = {
    "bert": SIZES,
    "roberta": SIZES,
    "distilbert": dict(vocab_size=100, dim=WIDTH, n_layers=2, n_heads=3, hidden_dim=80),
    "mpnet": SIZES,
    "deberta-v2": dict(SIZES, relative_attention=True, position_buckets=16, pos_att_type=["p2c", "c2p"]),
    "modernbert": dict(SIZES, local_attention=8, global_attn_every_n_layers=2, **SPECIAL_TOKENS),
    "t5": dict(vocab_size=100, d_model=WIDTH, d_kv=16, d_ff=80, num_layers=2, num_heads=3),
    "qwen3": dict(SIZES, num_key_value_heads=1, head_dim=16, use_cache=False),
    "bloom": dict(vocab_size=100, hidden_size=WIDTH, n_layer=2, n_head=3, use_cache=False),
}
ANY_BATCH = {"ids": [0, 1], "mask": [0, 1]}


def masked_mean(states, mask):
    weights = mask[..., None].to(states.dtype)
    return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


POOLINGS = {
    "mean": masked_mean,
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "first": lambda states, mask: states[:, 0],
    "end": lambda states, mask: states[:, -1].tanh(),
    "last": lambda states, mask: states[torch.arange(len(states)), mask.bool().sum(1) - 1],
    "product": lambda states, mask: torch.einsum("btd,bt->bd", states, mask.float()),
    "masked rows": lambda states, mask: states * mask[..., None],
}


class Pooled(nn.Module):
    def __init__(self, kind, pool, **settings):
        super().__init__()
        config = hf.AutoConfig.for_model(kind, **CONFIGS[kind], **settings)
        self.encoder = hf.T5EncoderModel(config) if kind == "t5" else hf.AutoModel.from_config(config)
        self.pool = pool
        scrambled(self)

    def forward(self, ids, mask):
        return self.pool(self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def padded(batch, length):
    lengths = torch.randint(1, length, (batch, 1))
    return torch.randint(3, 100, (batch, length)), (torch.arange(length) < lengths).long()


def calls():
    """The longest has more than one panel of queries and one block of keys."""
    for batch, length in (5, 22), (2, 150), (1, 7):
        ids, right = padded(batch, length)
        holes = torch.rand(batch, length) < 0.6
        nothing_in_the_first = right * (torch.arange(batch)[:, None] > 0)
        for mask in right, right.flip(1), holes.long(), nothing_in_the_first, torch.ones_like(ids), right * ids % 3:
            yield ids, mask


@torch.no_grad()
def check(model, run):
    """Gives the counters."""
    with counting() as grown:
        for ids, mask in calls():
            assert_same(run(ids, mask), model(ids, mask), MODEL_BOUND)
    return grown


USUAL = dict(zip(CONFIGS, ["mean", "first", "max", "mean", "first", "first", "product", "last", "end"], strict=True))


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        pytest.param(kind, pooling, marks=[] if USUAL[kind] == pooling else pytest.mark.slow)
        for kind in CONFIGS
        for pooling in POOLINGS
    ],
)
def test_pooled_encoders_skip_their_padding_under_any_mask(kind, pooling):
    model = Pooled(kind, POOLINGS[pooling])
    grown = check(model, traced(model, ANY_BATCH))
    assert grown["rewrites.pack_tokens"] == grown["graphs"]
    assert (grown["rewrites.skip_dead_rows"] > 0) == (pooling in ("first", "end", "last"))
    assert grown["tokens_skipped"] > 0


@pytest.mark.parametrize("pooling", ["first", "masked rows"])
def test_spelled_out_attention_whose_hidden_keys_count_where_all_are_hidden(pooling):
    model = Pooled("qwen3", POOLINGS[pooling], attn_implementation="eager")
    assert check(model, traced(model, ANY_BATCH))["tokens_skipped"] > 0


@torch.no_grad()
def test_a_batch_that_is_packed_in_two_goes():
    """Dead readers keep the first go from packing every layer."""
    model = Pooled(
        "bert", lambda states, mask: (masked_mean(states, mask), states[:, 0] * 2), attn_implementation="eager"
    )
    batch = padded(4, 13)
    with counting() as grown:
        assert_same(traced(model, passes={"remove_dead_code": False})(*batch), model(*batch), MODEL_BOUND)
    assert grown["tokens_skipped"] > 0


@pytest.mark.parametrize("way", ["torch.compile", pytest.param("file", marks=whole_build)])
def test_the_other_ways_in_compute_only_the_real_tokens(way, tmp_path):
    model, (ids, mask) = Pooled("bert", masked_mean), padded(5, 22)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    run = shipped(tmp_path, model, (ids, mask), None, [sizes, sizes]) if way == "file" else compiled(model)
    with torch.no_grad(), counting() as grown:
        assert_same(run(ids, mask), model(ids, mask), MODEL_BOUND)
    assert (grown["tokens"], grown["tokens_skipped"]) == (mask.numel(), mask.numel() - mask.sum())


def convolved(states, mask):
    return masked_mean(F.conv1d(states.mT, torch.ones(WIDTH, 1, 3), padding=1, groups=WIDTH).mT, mask)


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (lambda states, mask: states.mean(1), "aten::mean"),
        (convolved, "aten::convolution"),
        (lambda states, mask: (states, masked_mean(states, mask)), "skip_padding=True"),
        (lambda states, mask: masked_mean(states.cumsum(1), mask), "aten::cumsum"),
    ],
    ids=["unmasked mean", "convolution", "hidden state", "running sum"],
)
@torch.no_grad()
def test_near_misses_compute_everything_and_say_why(pool, cause):
    model, (ids, mask) = Pooled("bert", pool), padded(3, 9)
    with counting() as grown:
        assert_same(traced(model)(ids, mask.flip(1)), model(ids, mask.flip(1)), MODEL_BOUND)
    assert grown["rewrites.pack_tokens"] == 0
    assert cause in fusee.explain(model, ids, mask).graphs[0].padding.obstacle


class Block(nn.Module):
    """Attention as a tutorial has it."""

    def __init__(self, hide):
        super().__init__()
        self.table, self.projection, self.hide = nn.Embedding(100, 16), nn.Linear(16, 48), hide

    def forward(self, ids, mask):
        q, k, v = self.projection(self.table(ids)).chunk(3, -1)
        return masked_mean(self.hide(q @ k.mT / 4, mask[:, None]).softmax(-1) @ v, mask)


@pytest.mark.parametrize(
    ("hide", "skips"),
    [
        (lambda scores, mask: scores.masked_fill(mask == 0, -1e9), True),
        (lambda scores, mask: scores.masked_fill(mask == 0, -torch.inf), True),
        (lambda scores, mask: scores + (1 - mask) * torch.finfo().min, True),
        (lambda scores, mask: scores + (1 - mask) * -1e4, True),
        (lambda scores, mask: scores + mask.log(), True),
        (lambda scores, mask: scores.masked_fill(mask == 0, -3), False),
        (lambda scores, mask: scores + (mask - 1) * 3, False),
    ],
    ids=["fill", "NaN if all are hidden", "additive", "BERT's", "logarithm", "mild fill", "mild bias"],
)
def test_only_keys_without_any_weight_are_skipped(hide, skips):
    model = Block(hide)
    assert (check(model, traced(model, ANY_BATCH))["tokens_skipped"] > 0) == skips


@torch.no_grad()
def test_weights_between_0_and_1_keep_their_tokens():
    model, (ids, mask) = Block(lambda scores, mask: scores + mask.log()), padded(4, 9)
    with counting() as grown:
        assert_same(traced(model)(ids, mask * 0.9 + 0.1), model(ids, mask * 0.9 + 0.1))
    assert grown["tokens_skipped"] == 0


@torch.no_grad()
def test_an_id_out_of_range_raises_in_the_padding_too():
    model, (ids, mask) = Block(lambda scores, mask: scores + mask.log()), padded(4, 9)
    run = traced(model)
    run(ids, mask)
    with pytest.raises(IndexError):
        run(ids.masked_fill(mask == 0, 100), mask)


@torch.no_grad()
def test_two_towers_are_packed_apart():
    def forward(self, queries, passages):
        return self.tower(*queries) @ self.tower(*passages).t()

    model, batches = Net(forward, tower=Pooled("bert", masked_mean)), (padded(2, 7), padded(5, 12))
    with counting() as grown:
        assert_same(traced(model)(*batches), model(*batches), MODEL_BOUND)
    assert grown["tokens_skipped"] == sum((mask == 0).sum() for _, mask in batches)


@torch.no_grad()
def test_pytorchs_own_layers_with_time_first():
    def forward(self, x, is_padding):
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        return x[0] * 2

    layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 24) for _ in range(2))
    model, x, is_padding = Net(forward, layers=layers).eval(), torch.randn(9, 4, 16), padded(4, 9)[1] == 0
    with counting() as grown:
        assert_same(traced(model)(x, is_padding), model(x, is_padding), MODEL_BOUND)
    assert grown["tokens_skipped"] == is_padding.sum()


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@torch.no_grad()
def test_skip_padding_gives_zeros_at_masked_positions(device):
    model = Pooled("bert", lambda states, mask: (states, states[..., :5].argmax(-1), states[:, 0] * 2))
    run = traced(model, ANY_BATCH, skip_padding=True, device=device)
    with counting() as grown:
        for ids, mask in list(calls())[:6]:
            states, tags, first = model(ids, mask)
            assert_same(run(ids, mask), (states * mask.bool()[..., None], tags * mask.bool(), first), MODEL_BOUND)
    assert (grown["tokens_skipped"] > 0) == (device == "cpu")


@pytest.mark.parametrize("masks_targets", [False, True])
@torch.no_grad()
def test_skip_padding_tells_a_decoder_from_an_encoder_of_the_same_length(masks_targets):
    def forward(self, source, mask, target, target_mask):
        results = self.t5(source, mask, target, target_mask if masks_targets else None, use_cache=False)
        return results.last_hidden_state, results.encoder_last_hidden_state

    model = Net(forward, t5=scrambled(hf.T5Model(hf.T5Config(**CONFIGS["t5"]))))
    call = _, mask, _, target_mask = (*padded(4, 9), *padded(4, 9))
    decoded, encoded = model(*call)
    want = decoded * target_mask[..., None] if masks_targets else decoded, encoded * mask[..., None]
    assert_same(traced(model, skip_padding=True)(*call), want, MODEL_BOUND)


@torch.no_grad()
def test_skip_padding_gives_each_of_two_towers_its_own_zeros():
    model = Net(lambda self, a, b: (self.tower(*a), self.tower(*b)), tower=Pooled("bert", lambda states, mask: states))
    batches = padded(4, 9), padded(4, 9)
    want = tuple(states * mask[..., None] for states, (_, mask) in zip(model(*batches), batches, strict=True))
    assert_same(traced(model, skip_padding=True)(*batches), want, MODEL_BOUND)


def branched(states, mask):
    return torch.cond(states[0, 0, 0] > 0, lambda x: x.sin(), lambda x: x.cos(), (masked_mean(states, mask),))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Block(lambda scores, mask: scores.tanh() + mask.log()), "aten::_softmax at .* cannot be fused"),
        (lambda: Pooled("bert", branched), "depends on data in"),
    ],
    ids=["capped scores", "branch"],
)
@torch.no_grad()
def test_padding_that_cannot_be_found_is_explained_and_refused(build, cause):
    model, batch = build(), padded(3, 9)
    assert re.search(cause, fusee.explain(model, *batch).graphs[0].padding.obstacle)
    with pytest.raises(RuntimeError, match=f"skip_padding cannot find the padding.*{cause}"):
        traced(model, skip_padding=True)(*batch)


@whole_build
@torch.no_grad()
def test_the_command_skips_padding(tmp_path):
    model, (ids, mask) = Pooled("distilbert", lambda states, mask: states), padded(3, 9)
    command("build", saved(tmp_path / "model.pt2", model, (ids, mask)), "--skip-padding", "--target=native")
    assert_same(fusee.load(tmp_path / "model.fusee")(ids, mask), model(ids, mask) * mask[..., None], MODEL_BOUND)


def test_explain_tells_the_share_that_was_skipped():
    ids, mask = padded(2, 10)[0], (torch.arange(10) < torch.tensor([[10], [2]])).long()
    explanation = fusee.explain(Pooled("bert", masked_mean), ids, mask)
    for form in repr(explanation), explanation.html():
        assert "Skipped 40% of the tokens as padding: 8 of 20." in form


@pytest.mark.parametrize("kind", ["vit", "deit", "llama"])
def test_the_last_layer_is_computed_only_for_the_tokens_that_are_read(kind):
    sizes = dict(SIZES, num_hidden_layers=1, intermediate_size=400, num_key_value_heads=3, image_size=64, patch_size=8)
    config = hf.AutoConfig.for_model(kind, **sizes, use_cache=False)
    builders = {"vit": hf.ViTForImageClassification, "deit": hf.DeiTForImageClassificationWithTeacher}
    inner = scrambled(builders.get(kind, hf.LlamaForCausalLM)(config))
    model = Net(lambda self, x: self.inner(x).logits[:, -1], inner=inner)
    x = torch.randn(2, 3, 64, 64) if kind in builders else padded(2, 40)[0]

    def flops(**passes):
        return sum(
            kernel.flops for kernel in fusee.explain(model, x, fusee_options={"passes": passes}).graphs[0].kernels
        )

    with torch.no_grad():
        assert_same(traced(model)(x), model(x), MODEL_BOUND)
    assert flops() < 0.3 * flops(skip_dead_rows=False)


@pytest.mark.parametrize(
    ("kind", "pooling", "options"),
    [
        ("bert", "mean", {"freeze": True}),
        ("bert", "first", {"quantize": "int8"}),
        ("deberta-v2", "first", {"freeze": True}),
        *(
            pytest.param(kind, pooling, options, marks=pytest.mark.slow)
            for kind in CONFIGS
            for pooling in ("mean", "last", "all")
            for options in ({"freeze": True}, {"quantize": "int8"}, {"quantize": "int4"})
        ),
    ],
)
@torch.no_grad()
def test_a_sentence_gets_the_same_bits_alone_and_in_any_batch(kind, pooling, options):
    """Each call has a compile of its own, for its own sizes."""
    model = Pooled(kind, POOLINGS.get(pooling, lambda states, mask: states))
    ids, mask = padded(6, 170)
    lengths = (1, 9, 140)
    for row, length in enumerate(lengths):
        mask[row] = torch.arange(170) < length

    def run(rows, length):
        return traced(model, **options)(ids[rows, :length].contiguous(), mask[rows, :length].contiguous())

    together = run(slice(None), 170)
    for row, length in enumerate(lengths):
        alone = run(slice(row, row + 1), length)[0]
        assert torch.equal(alone, together[row, : len(alone)])
