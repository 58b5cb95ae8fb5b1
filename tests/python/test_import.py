"""What an exported program may hold, through `fusee.export` and `fusee.load`, against eager."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import cpu_only, not_in_2_11
from shipping import QUICK, agree, assert_same, exported, inspected, shipped
from torch import nn
from torch.export import Dim

import fusee

pytestmark = cpu_only
both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["whole", "decomposed"])
ROWS = ({0: Dim("rows")},)


def test_composites_have_pytorchs_schemas():
    schemas = [torch._C.parse_schema(text) for text in fusee._native.composite_schemas() if text.startswith("aten::")]
    known = {str(theirs) for ours in schemas for theirs in torch._C._jit_get_schemas_for_operator(ours.name)}
    assert [str(schema) for schema in schemas if str(schema) not in known] == []
    assert len(schemas) > 100


@not_in_2_11("an archive cannot hold uint32")
def test_every_dtype_keeps_its_number(tmp_path):
    from fusee._core.dtypes import TORCH_DTYPES

    model = nn.Module()
    for number, dtype in enumerate(TORCH_DTYPES):
        model.register_buffer(f"stored{number}", torch.arange(4).to(dtype))
    model.forward = lambda x: [(buffer.float() + x, x.to(buffer.dtype).float()) for buffer in model.buffers()]
    agree(model, shipped(tmp_path, model, (torch.ones(4),)), torch.arange(4.0))


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
        self.head.weight = self.table.weight
        self.unused = nn.Parameter(torch.randn(500, 64))
        both = torch.randn(70, 3)
        self.register_buffer("column", both[6:, 1])
        self.register_buffer("turned", torch.randn(64, 64).T, persistent=False)
        self.attribute = torch.randn(1).expand(64)
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, ids):
        x = (self.table(ids) + self.column + self.attribute) @ self.turned
        return self.head(x) * torch.tensor([2.0]) + self.empty.sum()


@both_forms
def test_weights_may_be_tied_strided_or_constant(tmp_path, decomposed):
    model, ids = Stored(), torch.tensor([3, 499, 0])
    agree(model, shipped(tmp_path, model, (ids,), decomposed=decomposed), ids)
    assert inspected(tmp_path / "model.fusee")["targets"][0]["weight_bytes"] < 1.2 * model.unused.nbytes


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("count", torch.tensor(1))
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, seen):
        self.cache.index_copy_(0, self.count[None] % 4, self.norm(x)[:1])
        self.count += 1
        seen[1:] += x.sum(0)
        return self.cache.sum(0) + self.norm.running_mean, self.count


@both_forms
def test_buffers_and_inputs_are_written(tmp_path, decomposed):
    first = Running()
    loaded = shipped(tmp_path, first, (torch.randn(5, 3), torch.zeros(2, 3)), decomposed=decomposed)
    for _ in range(2):
        model = copy.deepcopy(first)
        for _ in range(5):
            agree(model, loaded, torch.randn(5, 3), torch.randn(3, 2).T)
        loaded.reset()


def writes(x):
    y = x * 1
    y.reshape(-1).add_(1)
    y.T.reshape(-1).add_(10)
    y.T.flatten().mul_(3)
    y[:, 0].ravel().sub_(4)
    y.to(torch.float32).add_(100)
    y.to(torch.float32, copy=True).add_(1000)
    y.double().add_(1000)
    y.T.contiguous().zero_()
    y.type_as(x)[0].pow_(2)
    y.as_strided((2, 2), (1, 5), 1).neg_()
    F.dropout(y, 0.5, False)[1].clamp_(max=101.5)
    mask = y > 0
    mask &= x > 0
    z = y + 0
    z.unsqueeze_(0).transpose_(0, 1)
    return y, z, mask


def test_a_write_reaches_what_shares_storage_in_eager(tmp_path):
    x = torch.randn(3, 4)
    agree(writes, shipped(tmp_path, writes, (x,)), x)


Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_import.Pair")


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_and_results_nest(tmp_path, strict):
    class Nested(nn.Module):
        def forward(self, batch, pair, scale, *, mask, mode="sum", missing=None):
            total = batch["images"][0] + batch["images"][1] * mask + pair.high * scale
            return {"total": total, "parts": [Pair(total.min(), pair.low), None, 3], "rows": (mask.shape[0] * 2,)}

    def call(rows):
        x = lambda: torch.randn(rows, 2)
        return ({"images": [x(), x()]}, Pair(x(), x()), 1.5), {"mask": x(), "mode": "sum", "missing": None}

    rows = {0: Dim("rows")}
    sizes = {"batch": {"images": [rows, rows]}, "pair": Pair(rows, rows), "mask": rows}
    program = exported(Nested(), *call(3), sizes | dict.fromkeys(["scale", "mode", "missing"]), strict=strict)
    fusee.export(program, path=tmp_path / "model.fusee", **QUICK)
    loaded, (args, kwargs) = fusee.load(tmp_path / "model.fusee"), call(5)
    agree(Nested(), loaded, *args, **kwargs)
    assert loaded(*args, **kwargs).parts[0].high.shape == (5, 2)
    names = [port["name"] for port in inspected(tmp_path / "model.fusee")["inputs"]]
    assert names == ["batch.images.0", "batch.images.1", "pair.low", "pair.high", "mask"]
    with pytest.raises(ValueError, match="'scale' was 1.5 when the model was exported"):
        loaded(*args[:2], 2.0, **kwargs)
    with pytest.raises(ValueError, match="input 'mask' is missing"):
        loaded(*args)
    with pytest.raises(TypeError, match="no input 'masks'"):
        loaded(*args, masks=kwargs["mask"])


def test_sizes_are_held_to_their_ranges_and_relations(tmp_path):
    fn = lambda x, y: (x[::2] + y[1:]).sum(0) / x.shape[0] ** 0.5
    half = Dim("half", min=3, max=20)
    loaded = shipped(tmp_path, fn, (torch.randn(8, 2), torch.randn(5, 2)), None, ({0: 2 * half}, {0: half + 1}))
    for size in (3, 11, 20):
        agree(fn, loaded, torch.randn(2 * size, 2), torch.randn(size + 1, 2))
    for x, y, message in [
        ((42, 2), (22, 2), "'x' has size 42 in dimension 0, but the model was built for at most 40"),
        ((4, 2), (3, 2), "at least 6"),
        ((9, 2), (5, 2), "in steps of 2"),
        ((8, 2), (6, 2), "'y' has size 6 in dimension 0, but that must equal"),
        ((8, 3), (5, 3), "built for exactly 2"),
        ((8,), (5, 2), r"'x' is f32\[8\], but the model takes"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(torch.randn(x), torch.randn(y))


@pytest.mark.parametrize("strict", [False, True])
def test_what_exporting_assumed_is_checked(tmp_path, strict):
    class Branching(nn.Module):
        def forward(self, batch, *rest):
            return batch["x"] + 1 if batch["x"].shape[0] % 3 == rest[0].shape[0] % 2 else batch["x"] - 1

    call = lambda a, b: ({"x": torch.randn(a)}, torch.randn(b))
    program = exported(Branching(), call(6, 4), None, ({"x": {0: Dim.AUTO}}, ({0: Dim.AUTO},)), strict=strict)
    fusee.export(program, path=tmp_path / "model.fusee", **QUICK)
    loaded = fusee.load(tmp_path / "model.fusee")
    agree(Branching(), loaded, *call(7, 5))
    with pytest.raises(ValueError, match="break what exporting assumed"):
        loaded(*call(7, 4))


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda n, m: n & 3 == 2, [(2, 3), (10, 3), (1002, 9)], [(8, 3), (7, 3)]),
        (lambda n, m: n & -4 == m - 1, [(7, 5), (11, 9)], [(8, 5)]),
        (lambda n, m: n & m == 4, [(12, 7), (1028, 2053)], [(7, 5), (1028, 1029)]),
        (lambda n, m: n | 1 == m + 2, [(7, 5), (10, 9)], [(8, 5)]),
        (lambda n, m: (n >> 1) + 7 == m << 1, [(7, 5), (22, 9)], [(8, 5)]),
        (lambda n, m: n ^ m == 3, [(9, 10), (1027, 1024)], [(7, 5)]),
        (lambda n, m: round(n / 7, 1) < 2, [(2, 5), (13, 9)], [(14, 5)]),
        (lambda n, m: torch.sym_sqrt(n) < 3, [(2, 5), (8, 9)], [(9, 5), (100, 5)]),
    ],
    ids=["mask", "negative_mask", "two_sizes", "or", "shifts", "xor", "round", "root"],
)
def test_a_guard_may_use_bits_and_roots(tmp_path, condition, good, bad):
    fn = lambda x, y: x + y.sum() if condition(x.shape[0], y.shape[0]) else x - 1
    call = lambda n, m: (torch.randn(n), torch.randn(m))
    loaded = shipped(tmp_path, fn, call(6, 5), None, ({0: Dim.AUTO}, {0: Dim.AUTO}))
    for sizes in good:
        agree(fn, loaded, *call(*sizes))
    for sizes in bad:
        with pytest.raises(ValueError):
            loaded(*call(*sizes))


def test_a_size_may_be_computed_with_bits_or_a_choice(tmp_path):
    def fn(x):
        n = x.shape[0]
        return F.pad(x, (0, -n & 7)), x * (n | 5), torch.ones(torch.sym_ite(n > 20, n, n + 30)) * 2

    loaded = shipped(tmp_path, fn, (torch.randn(13),), None, ({0: Dim.AUTO},))
    for size in (3, 13, 22, 1001):
        agree(fn, loaded, torch.randn(size))


@both_forms
@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_is_that_of_the_export(tmp_path, decomposed, default):
    fn = lambda ids, x: (ids / 3, ids.sqrt() + torch.ones(4), ids * 0.1, torch.linspace(0, 3, 4), x.exp())
    args = torch.arange(4), torch.randn(4)
    torch.set_default_dtype(default)
    try:
        loaded, want = shipped(tmp_path, fn, args, decomposed=decomposed), fn(*args)
    finally:
        torch.set_default_dtype(torch.float32)
    got = loaded(*args)
    assert_same(got[:-1], want[:-1], within=torch.finfo(default).eps)
    assert_same(got[-1], want[-1])


def test_an_integer_may_vary(tmp_path):
    fn = lambda x, count: (x * count, torch.arange(count), count + 1)
    loaded = shipped(tmp_path, fn, (torch.randn(3), 4), None, (None, Dim.DYNAMIC))
    for count in (2, 9, 300):
        agree(fn, loaded, torch.randn(3), count)
    with pytest.raises(ValueError, match="count"):  # So does PyTorch, whose `arange` assumed more.
        loaded(torch.randn(3), 0)


def test_sizes_that_one_recording_cannot_serve_get_others(tmp_path):
    fn = lambda x: torch.logcumsumexp(x, 0)  # Its steps double their reach, and a recording has those for 4,096.
    loaded = shipped(tmp_path, fn, (torch.randn(7, 2),), None, ({0: Dim("length", max=8000)},))
    assert inspected(tmp_path / "model.fusee")["targets"][0]["programs"] == 3  # The third is for a length of 0.
    for length in (1, 7, 4096, 4097, 8000):
        agree(fn, loaded, torch.randn(length, 2))


def test_a_size_that_must_be_fixed_is_named(tmp_path):
    fn = lambda x: F.softplus(x, 1 / x.shape[0])
    with pytest.warns(UserWarning, match=r"calls must have x.shape\[0\] == 6, which aten::"):
        loaded = shipped(tmp_path, fn, (torch.randn(6, 2),), None, ({0: Dim.AUTO},))
    agree(fn, loaded, torch.randn(6, 2))
    with pytest.raises(ValueError, match="needs fixed"):
        loaded(torch.randn(7, 2))


@both_forms
def test_bodies_and_numbers_from_data(tmp_path, decomposed):
    def fn(x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            y = x.sin() * x.amax().item()
        return torch.cond(x.sum() > 0, lambda y: y.exp(), lambda y: y - 1, (y,))

    loaded = shipped(tmp_path, fn, (torch.randn(3, 2),), None, ROWS, decomposed)
    for x in (torch.rand(4, 2), -torch.rand(2, 2)):
        agree(fn, loaded, x)


def test_bad_indices_and_assertions_raise(tmp_path):
    def fn(x, ids):
        torch._assert_async((x >= 0).all(), "x is negative")
        return x[ids]

    x, ids = torch.rand(4), torch.tensor([1, -1])
    loaded = shipped(tmp_path, fn, (x, ids))
    with pytest.raises(IndexError, match="aten::index"):
        loaded(x, ids + 3)
    with pytest.raises((IndexError, RuntimeError), match="x is negative"):
        loaded(-x, ids)
    agree(fn, loaded, x, ids)


def test_an_instance_norm_updates_its_statistics(tmp_path):
    def fn(x, mean, variance):
        return F.instance_norm(x, mean, variance, momentum=0.3)

    arguments = torch.randn(2, 3, 5) + 4, torch.randn(3), torch.rand(3)
    agree(fn, shipped(tmp_path, fn, arguments), *arguments)


def test_all_missing_operators_are_listed_at_once(tmp_path):
    def fn(x):
        found = x[x > 0].view(-1, 1).bernoulli().sum() + torch.linalg.eigvalsh(x)
        return F.dropout(found, 0.5, True) + torch.rand_like(x)

    with pytest.raises(RuntimeError, match="would need PyTorch") as raised:
        shipped(tmp_path, fn, (torch.randn(3, 3),))
    listed = [line.split()[0].rstrip(":") for line in str(raised.value).splitlines() if line.startswith("  ")]
    assert listed == [f"aten::{name}" for name in ("bernoulli", "dropout", "linalg_eigvalsh", "rand_like")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"freeze": True}, *({"quantize": form} for form in ("bf16", "int8", "int4", "fp8"))]
)
def test_packed_weights_give_what_fusee_compile_does(tmp_path, options):
    model, x = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(5, 128)
    loaded = shipped(tmp_path, model, (x,), None, ROWS, **options)
    with torch.no_grad():
        assert_same(loaded(x), fusee.compile(model, fallback=False, **options)(x))
    bits = {None: 32, "bf16": 16, "int8": 8, "int4": 4.5, "fp8": 8}[options.get("quantize")]
    weights = inspected(tmp_path / "model.fusee")["targets"][0]["weight_bytes"]
    assert 0 <= weights - (128 + 64) * 256 * bits / 8 <= 2 * (256 + 64) * 4


def test_a_reshape_is_a_view_at_the_sizes_at_which_it_is_in_eager(tmp_path):
    def written(x):
        y = x * 1
        y.t().reshape(-1).add_(1)
        y[:, 1:].contiguous().mul_(2)
        return y

    loaded = shipped(tmp_path, written, (torch.randn(5, 3),), None, [{0: torch.export.Dim.DYNAMIC}])
    for rows in (4, 1, 2):
        agree(written, loaded, torch.randn(rows, 3))
