"""The kernel templates at random sizes around their tiles' and blocks' edges.

Every operand ends or begins at a page that cannot be read, so a load past it crashes instead of going unnoticed.
On CUDA it lies between NaNs.
"""

import ctypes
import mmap
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, OPERATOR_BOUND, assert_matches, compiled

COLUMNS = [1, 2, 5, 6, 7, 8, 15, 16, 17, 22, 23, 32, 33, 38, 48, 49, 64, 65, 80, 96, 100, 197, 256, 262, 272, 290, 530]
ROWS = [1, 2, 4, 5, 6, 7, 12, 13, 16, 47, 48, 50, 96, 97, 200]
DEPTHS = [1, 2, 4, 7, 8, 12, 16, 17, 64, 255, 256, 260, 515, 2304, 2500, 9000]


def fenced(rng, *sizes):
    count = torch.Size(sizes).numel()
    if DEVICE == "cuda":
        return torch.full((count + 2048,), torch.nan)[1024:-1024].view(sizes).detach().normal_()
    length = -(-4 * count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, length + 2 * mmap.PAGESIZE)
    offset = mmap.PAGESIZE + rng.choice([0, length - 4 * count])
    tensor = torch.frombuffer(memory, dtype=torch.float32, count=count, offset=offset)
    for fence in (0, mmap.PAGESIZE + length):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(tensor.data_ptr() - offset + fence), mmap.PAGESIZE, 0) == 0
    return tensor.view(sizes).detach().normal_()


def matmul(rng):
    batch, flips = rng.choice([(), (), (3,)]), [rng.random() < 0.5 for _ in range(3)]

    def fn(a, b, bias):
        product = ((a.mT if flips[0] else a) @ (b.mT if flips[1] else b) + bias).relu()
        return product.mT.contiguous() if flips[2] else product

    def arguments():
        m, n = rng.sample([rng.choice(COLUMNS), rng.choice(ROWS)], 2)
        k = rng.choice(DEPTHS)
        a, b = fenced(rng, *batch, *((k, m) if flips[0] else (m, k))), fenced(rng, *((n, k) if flips[1] else (k, n)))
        return a, b, fenced(rng, n)

    return fn, arguments


def convolution(rng):
    groups, channels = rng.choice([(1, 1), (1, 3), (1, 32), (1, 260), (2, 4), (6, 1)])
    taps, stride, dilation = (
        rng.choice(sizes) for sizes in ([(1, 1), (3, 3), (2, 5), (7, 7)], [1, 2, 2, 3], [1, 1, 2])
    )
    padding = rng.choice([0, 1, taps[0] // 2])
    weight = fenced(rng, groups * rng.choice([1, 5, 16]), channels, *taps)
    torch._dynamo.mark_static(weight)

    def fn(x, weight):
        y = F.conv2d(x, weight, None, stride, padding, dilation, groups)
        return y, F.max_pool2d(x, 3, stride, 1), F.avg_pool2d(x, 2, stride)

    def arguments():
        sides = (max(rng.choice([7, 14, 16, 28, 33, 56]), dilation * tap) for tap in taps)
        return fenced(rng, rng.choice([1, 2]), groups * channels, *sides), weight

    return fn, arguments


def attention(rng):
    kind, features = rng.choice(["plain", "causal", "padded", "additive"]), rng.choice([1, 8, 20, 64])

    def fn(q, k, v, noise):
        reach = torch.arange(k.shape[2]) < (noise[:, :, :1, :1].abs() * k.shape[2]).clamp(min=1)
        mask = {"padded": reach, "additive": noise}.get(kind)
        q, k, v = q.transpose(1, 2), k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")

    def arguments():
        queries, keys = rng.choice(COLUMNS[:-3]), rng.choice([1, 3, 16, 131, 132, 133, 300])
        k, v = (fenced(rng, 2, 2, keys, features) for _ in range(2))
        return fenced(rng, 2, queries, 4, features), k, v, fenced(rng, 2, 1, queries, keys)

    return fn, arguments


def rows(rng):
    dim = rng.randrange(3)

    def fn(x, y):
        mixed = x.permute(2, 0, 1).contiguous(), x + y.mT
        return x.softmax(dim), x.amax(dim), x.argmax(dim), F.layer_norm(x * y.mT, x.shape[-1:], eps=0.1), *mixed

    def arguments():
        a, b, c = rng.choice([1, 3]), rng.choice(COLUMNS), rng.choice(COLUMNS)
        return fenced(rng, a, b, c), fenced(rng, a, c, b)

    return fn, arguments


def check(family, seed):
    """Odd seeds compile once for symbolic sizes, and call at several."""
    fn, arguments = family(random.Random(seed))
    run = compiled(fn, dynamic=seed % 2 == 1)
    for _ in range(4 if seed % 2 else 1):
        args = arguments()
        got, want = (result if isinstance(result, tuple) else (result,) for result in (run(*args), fn(*args)))
        for actual, expected in zip(got, want, strict=True):
            assert_matches(actual, expected, f"at {[tuple(arg.shape) for arg in args]}", within=OPERATOR_BOUND)


FAMILIES = pytest.mark.parametrize("family", [matmul, convolution, attention, rows])


@FAMILIES
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_templates(family, seed, instruction_set):
    check(family, seed)


@pytest.mark.slow
@FAMILIES
@pytest.mark.parametrize("seed", range(3, 60))
def test_sweep(family, seed, instruction_set):
    check(family, seed)
