"""What an exported graph leaves implicit: the casts of autocast, and the batch of `vmap`."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Net, counting, cpu_only, not_in_2_11, whole_build
from shipping import agree, shipped
from torch import nn, randn, vmap
from torch.export import Dim

import fusee

pytestmark = [cpu_only, whole_build]
HALF_BOUND = 1e-2

MAPPED = {
    "shared weights": lambda row, table, ids: F.layer_norm(F.linear(row, table), (7,)).softmax(0) @ table,
    "weights of its own": lambda row, table, ids: (table @ row.t(), row @ row.t()),
    "views": lambda row, table, ids: torch.cat([row.t()[1::2].flip(0), F.pad(row, (1, -3)).unfold(1, 4, 1)[0]]),
    "lookups": lambda row, table, ids: (table[ids], row[ids], row.gather(0, ids[:, None])),
    "scatters": lambda row, table, ids: (row.index_add(0, ids, table[:3]), row.scatter(0, ids[:1, None], 2.0)),
    "orders": lambda row, table, ids: (row.cumsum(1), row.sort(0).values, row.topk(2).indices, row.argmax()),
    "convolutions": lambda row, table, ids: (
        F.conv1d(row, table[:4, :4, None]),
        F.conv1d(table[:4], row.view(4, 2, 3), groups=2),
    ),
    "attention": lambda row, table, ids: F.scaled_dot_product_attention(row[None], table[None], table[None]),
    "unmapped": lambda row, table, ids: table + 1,
}


@pytest.mark.parametrize("name", MAPPED)
@not_in_2_11("an archive cannot hold vmap")
def test_vmap_becomes_operations_on_the_batch(tmp_path, name):
    def fn(rows, table, ids):
        return vmap(MAPPED[name], in_dims=(1, None, 0))(rows, table, ids)

    def arguments(count):
        return randn(4, count, 6), randn(7, 6), torch.randint(4, (count, 3))

    loaded = shipped(tmp_path, fn, arguments(100), None, ({1: Dim.AUTO}, None, {0: Dim.AUTO}))
    with counting() as grown:
        agree(fn, loaded, *arguments(100))
    assert grown["kernel_launches"] < 100


@not_in_2_11("an archive cannot hold vmap")
def test_vmap_of_any_number_of_rows(tmp_path):
    model = Net(lambda self, x: vmap(vmap(lambda row: self.layer(row).softmax(0)))(x), layer=nn.Linear(8, 4))
    loaded = shipped(tmp_path, lambda x: model(x), (randn(5, 3, 8),), None, ({0: Dim.DYNAMIC},))
    for count in (2, 33):
        agree(model, loaded, randn(count, 3, 8))


@not_in_2_11("an archive cannot hold vmap")
def test_nested_vmaps_and_writes(tmp_path):
    def fn(a, b):
        a = a * 2
        vmap(lambda row: row.clamp_min_(0))(a)
        return vmap(lambda x: vmap(lambda y: (x - y).norm())(b))(a), vmap(torch.sum, chunk_size=2)(a)

    agree(fn, shipped(tmp_path, fn, (randn(5, 3), randn(4, 3))), randn(5, 3), randn(4, 3))


@not_in_2_11("an archive cannot hold vmap")
def test_vmap_of_an_operator_with_loops_and_checks(tmp_path):
    def fn(x):
        return vmap(vmap(lambda matrix: torch.linalg.inv(matrix).sum(0)))(x)

    x = randn(2, 3, 6, 6) + 9 * torch.eye(6)
    loaded = shipped(tmp_path, fn, (x,))
    agree(fn, loaded, x)
    x[1, 2] = 0
    with pytest.raises(RuntimeError, match="singular"):
        loaded(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nested_regions_of_autocast(tmp_path, dtype):
    def forward(self, x, positions):
        with torch.autocast("cpu", dtype):
            image = self.conv(x)
            hidden = self.norm(self.linear(image.flatten(2)))
            with torch.autocast("cpu", enabled=False):
                angles = positions[:, None] @ positions[None]
                with torch.autocast("cpu", dtype):
                    scores = torch.einsum("bik,bjk->bij", x.flatten(2), x.flatten(2))
            mixed = F.scaled_dot_product_attention(hidden, hidden.float(), hidden)
            return image, mixed, scores, angles.cos(), hidden.prod(-1), F.mse_loss(hidden, mixed), x + image

    model = Net(forward, conv=nn.Conv2d(3, 3, 3, padding=1), linear=nn.Linear(16, 8), norm=nn.LayerNorm(8))
    arguments = randn(2, 3, 4, 4), torch.arange(301.0, 306)
    agree(model, shipped(tmp_path, model, arguments), *arguments, within=3 * HALF_BOUND)


def test_autocast_widens_the_operand_of_a_fourier_transform(tmp_path):
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.fft.rfft(x).abs()

    x = randn(3, 8).bfloat16()
    agree(fn, shipped(tmp_path, fn, (x,)), x)


def test_an_export_under_autocast(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3)), randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        agree(model, shipped(tmp_path, model, (x,)), x, within=HALF_BOUND)


def test_constants_inside_a_loop(tmp_path):
    def step(i, y):
        y = y + 1
        y[0] = 0.0
        return i + torch.tensor(1), y

    def fn(x):
        return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x))

    x = randn(4)
    agree(fn, shipped(tmp_path, fn, (x,)), x)


@not_in_2_11("pad_sequence cannot be exported")
def test_sequences_of_any_lengths_are_padded(tmp_path):
    def fn(x, y):
        pad = nn.utils.rnn.pad_sequence
        return (
            pad([x, y], padding_value=-1),
            pad([x, y], True, padding_side="left"),
            x * round(abs(len(y[0]) - x.size(0)) / 2),
        )

    loaded = shipped(tmp_path, fn, (randn(5, 2), randn(3, 2)), None, ({0: Dim.DYNAMIC}, None))
    for count in (4, 5, 9):
        agree(fn, loaded, randn(count, 2), randn(3, 2))


def test_batch_norm_of_rows_that_the_data_choose(tmp_path):
    model = Net(lambda self, x: self.norm(x[x[:, 0] > 0]), norm=nn.BatchNorm1d(3)).eval()
    fusee.export(model, (randn(6, 3),), {}, tmp_path / "model.fusee", target="native")
    for x in (randn(6, 3), -torch.ones(6, 3)):
        agree(model, fusee.load(tmp_path / "model.fusee"), x)
