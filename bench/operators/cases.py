"""The operators and fusions, each with the operands that it is timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, special

from bench.operators.operands import Operands

Function = Callable[..., Any]
Maker = Callable[[Operands], Tensor]


class Case(NamedTuple):
    function: Function
    makers: tuple[Maker, ...]


CASES: dict[str, Case] = {}


def on(*makers: Maker, **functions: Function) -> None:
    """Adds functions that take these operands."""
    if repeated := functions.keys() & CASES.keys():
        raise ValueError(f"there are two cases named {repeated}")
    CASES.update({name: Case(function, makers) for name, function in functions.items()})


def named(module: Any, names: str) -> dict[str, Function]:
    return {name: getattr(module, name) for name in names.split()}


def typed(maker: Maker, dtype: torch.dtype) -> Maker:
    return lambda d: maker(d).to(dtype)


matrix, fractions, integers, mask, row = (
    Operands.matrix,
    Operands.fractions,
    Operands.integers,
    Operands.mask,
    Operands.row,
)
vector, logits, signals, images = Operands.vector, Operands.logits, Operands.signals, Operands.images
per_channel, heads = Operands.per_channel, Operands.heads

# Elementwise.
on(matrix, **named(torch, "abs round sign exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid"))
on(matrix, **named(torch, "sinc i0 nan_to_num isfinite signbit"))
on(matrix, **named(F, "relu gelu silu mish elu softplus logsigmoid hardswish leaky_relu glu"))
on(matrix, clamp=lambda x: x.clamp(-1, 1), cube=lambda x: x**3, gelu_tanh=lambda x: F.gelu(x, approximate="tanh"))
on(lambda d: d.matrix() * 1e4, sin_of_thousands=torch.sin)
on(fractions, **named(torch, "sqrt rsqrt reciprocal log log2 log10 log1p asin acos atanh logit erfinv lgamma digamma"))
on(fractions, **named(special, "ndtri entr"), pow_scalar=lambda x: x**2.2, acosh=lambda x: torch.acosh(x + 1))
on(matrix, matrix, **named(torch, "add mul maximum atan2 hypot copysign logaddexp lt"))
on(matrix, fractions, **named(torch, "div fmod remainder floor_divide xlogy"))
on(fractions, matrix, pow=torch.pow)
on(matrix, row, add_row=torch.add)
on(matrix, matrix, fractions, **named(torch, "lerp addcmul"))
on(matrix, mask, where=lambda x, m: torch.where(m, x, -x), masked_fill=lambda x, m: x.masked_fill(m, 0))

# Other dtypes.
on(matrix, to_bf16=Tensor.bfloat16, to_f16=Tensor.half, to_i64=Tensor.long)
on(typed(integers, torch.uint8), u8_to_f32=lambda x: x / 255, add_u8=lambda x: x + x, amax_u8=lambda x: x.amax(1))
on(integers, add_i64=lambda x: x + 3, divide_i64=lambda x: x // 7, sum_i64=torch.sum, sort_i64=lambda x: x.sort()[0])
on(typed(integers, torch.int32), remainder_i32=lambda x: x % 7, shift_i32=lambda x: (x >> 2) & 15)
on(mask, mask, logical_and=torch.logical_and)
on(mask, any=lambda x: x.any(1), count_true=torch.sum)
for suffix, dtype in (("bf16", torch.bfloat16), ("f16", torch.float16), ("f64", torch.float64)):
    some = {"add": lambda x: x + x, "gelu": F.gelu, "softmax": lambda x: x.softmax(1), "sum": lambda x: x.sum(1)}
    on(typed(matrix, dtype), **{f"{name}_{suffix}": function for name, function in some.items()})
on(typed(fractions, torch.float64), exp_f64=torch.exp, log_f64=torch.log, sin_f64=torch.sin, tanh_f64=torch.tanh)
on(typed(fractions, torch.float64), pow_f64=lambda x: x**2.2)

# Reductions and scans.
on(matrix, **named(torch, "sum max argmax std count_nonzero"), norm=torch.linalg.vector_norm)
on(
    matrix,
    sum_rows=lambda x: x.sum(1),
    sum_columns=lambda x: x.sum(0),
    amax_rows=lambda x: x.amax(1),
    max_columns=lambda x: x.max(0),
    argmax_rows=lambda x: x.argmax(1),
    aminmax=torch.aminmax,
    var_rows=lambda x: x.var(1),
    norm_3=lambda x: torch.linalg.vector_norm(x, 3, 1),
    logsumexp=lambda x: x.logsumexp(1),
    cumsum_rows=lambda x: x.cumsum(1),
    cumsum_columns=lambda x: x.cumsum(0),
    cummax=lambda x: x.cummax(1),
    logcumsumexp=lambda x: x.logcumsumexp(1),
)
on(fractions, prod_rows=lambda x: (x + 0.53).prod(1), cumprod=lambda x: (x + 0.53).cumprod(1))
on(vector, cumsum_vector=lambda x: x.cumsum(0))
on(images, mean_of_pixels=lambda x: x.mean((2, 3)), mean_of_channels=lambda x: x.mean(1))
on(lambda d: torch.randn(d.length, 3), sum_short_rows=lambda x: x.sum(1), softmax_short_rows=lambda x: x.softmax(1))
on(logits, argmax_long_rows=lambda x: x.argmax(1), softmax_long_rows=lambda x: x.softmax(1))

# Sorting and searching. Positions are compared only where ties have a defined order.
on(
    matrix,
    sort_rows=lambda x: x.sort(stable=True),
    argsort_columns=lambda x: x.argsort(dim=0, stable=True),
    topk_8=lambda x: x.topk(8)[0],
    kthvalue=lambda x: x.kthvalue(10)[0],
    median_rows=lambda x: x.median(1)[0],
    quantile_rows=lambda x: x.quantile(0.9, 1),
)
on(vector, sort_vector=lambda x: x.sort(stable=True), median=torch.median, quantile=lambda x: x.quantile(0.25))
on(logits, topk_long_rows=lambda x: x.topk(50)[0], topk_1000=lambda x: x.topk(1000)[0])
on(lambda d: torch.randn(d.rows * 4, 64), topk_short_rows=lambda x: x.topk(4)[0])
on(lambda d: d.integers(20), mode=lambda x: x.mode(1)[0])
on(matrix, lambda d: d.row().sort()[0], bucketize=torch.bucketize)
on(lambda d: d.matrix().sort()[0], matrix, searchsorted=torch.searchsorted)
on(integers, lambda d: d.ids(1000, 100), isin=torch.isin)
on(
    lambda d: d.ids(1000),
    unique=torch.unique,
    unique_with_counts=lambda x: x.unique(return_inverse=True, return_counts=True),
    unique_consecutive=torch.unique_consecutive,
    bincount=torch.bincount,
)
on(vector, unique_floats=torch.unique)
on(mask, nonzero=torch.nonzero)
on(matrix, mask, masked_select=torch.masked_select)


# Indexing and scatters.
def row_ids(d: Operands) -> Tensor:
    return d.ids(d.rows, d.rows)


def spread(ids: Tensor, x: Tensor) -> Tensor:
    return ids[:, None].expand_as(x)


def scatter_reduce(kind: str) -> Function:
    return lambda x, ids: torch.zeros_like(x).scatter_reduce(0, spread(ids, x), x, kind, include_self=False)


def bags(mode: str) -> Function:
    return lambda table, ids, offsets: F.embedding_bag(ids, table, offsets, mode=mode)


on(
    matrix,
    row_ids,
    embedding=lambda x, ids: F.embedding(ids, x),
    index_rows=lambda x, ids: x[ids],
    index_add=lambda x, ids: x.index_add(0, ids, x),
    index_fill=lambda x, ids: x.index_fill(0, ids, 0),
    index_put_accumulate=lambda x, ids: x.index_put((ids,), x, accumulate=True),
)
on(matrix, lambda d: torch.randperm(d.rows), index_copy=lambda x, ids: x.index_copy(0, ids, x))
on(matrix, lambda d: d.ids(d.columns, d.columns), index_select_columns=lambda x, ids: x.index_select(1, ids))
on(
    matrix,
    lambda d: d.matrix().argsort(),
    gather=lambda x, ids: x.gather(1, ids),
    scatter=lambda x, ids: x.scatter(1, ids, x),
    scatter_add=lambda x, ids: x.scatter_add(1, ids, x),
    take=torch.take,
)
on(
    lambda d: torch.randn(d.rows * 16, 64),
    lambda d: d.ids(d.rows * 2, d.rows * 16),
    gather_expanded=lambda x, ids: x.gather(0, spread(ids, x)),
    scatter_add_expanded=lambda x, ids: torch.zeros_like(x).scatter_add(0, spread(ids, x), x),
    **{f"scatter_reduce_{kind}": scatter_reduce(kind) for kind in ("amax", "mean", "prod")},
)
on(
    vector,
    lambda d: d.ids(1000),
    scatter_add_vector=lambda x, ids: x.new_zeros(1000).scatter_add(0, ids, x),
    scatter_amin_vector=lambda x, ids: x.new_zeros(1000).scatter_reduce(0, ids, x, "amin"),
)
on(
    lambda d: torch.randn(d.rows * 20, 64),
    lambda d: d.ids(d.rows * 20, d.rows * 40),
    lambda d: torch.arange(0, d.rows * 40, 20),
    **{f"embedding_bag_{mode}": bags(mode) for mode in ("sum", "mean", "max")},
)
on(matrix, mask, masked_scatter=lambda x, m: x.masked_scatter(m, x))
on(row_ids, one_hot=lambda ids: F.one_hot(ids, 1024))

# Copies.
on(matrix, matrix, cat_rows=lambda a, b: torch.cat([a, b]), cat_columns=lambda a, b: torch.cat([a, b], 1))
on(matrix, matrix, stack_last=lambda a, b: torch.stack([a, b], -1))
on(
    matrix,
    clone=torch.clone,
    transpose=lambda x: x.t().clone(memory_format=torch.contiguous_format),
    every_second=lambda x: x[:, ::2].clone(),
    flip=lambda x: x.flip(1),
    roll=lambda x: x.roll(5, 1),
    repeat=lambda x: x.repeat(1, 2),
    repeat_interleave=lambda x: x.repeat_interleave(3, 1),
    tril=torch.tril,
    zeros_like=torch.zeros_like,
)
on(typed(matrix, torch.bfloat16), transpose_bf16=lambda x: x.t().clone(memory_format=torch.contiguous_format))
on(
    images,
    pad_zeros=lambda x: F.pad(x, (1, 1, 1, 1)),
    pad_reflect=lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
    pad_replicate=lambda x: F.pad(x, (2, 2, 2, 2), "replicate"),
    pad_circular=lambda x: F.pad(x, (2, 2, 2, 2), "circular"),
    pixel_shuffle=lambda x: F.pixel_shuffle(x, 2),
    pixel_unshuffle=lambda x: F.pixel_unshuffle(x, 2),
    channel_shuffle=lambda x: F.channel_shuffle(x, 4),
    unfold=lambda x: F.unfold(x, 3, stride=2),
)
on(lambda d: torch.randn(1, d.channels * 9, 27 * 27), fold=lambda x: F.fold(x, 55, 3, stride=2))

# Pooling and resizing.
on(
    images,
    max_pool2d=lambda x: F.max_pool2d(x, 3, 2, 1),
    max_pool2d_indices=lambda x: F.max_pool2d(x, 2, return_indices=True),
    avg_pool2d=lambda x: F.avg_pool2d(x, 2),
    avg_pool2d_padded=lambda x: F.avg_pool2d(x, 3, 1, 1),
    adaptive_avg_pool2d=lambda x: F.adaptive_avg_pool2d(x, 6),
    adaptive_max_pool2d=lambda x: F.adaptive_max_pool2d(x, 6),
    upsample_nearest=lambda x: F.interpolate(x, scale_factor=2),
    upsample_bilinear=lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
)
on(signals, max_pool1d=lambda x: F.max_pool1d(x, 4), resize_1d=lambda x: F.interpolate(x, None, 1.5, "linear"))
on(
    Operands.volumes,
    max_pool3d=lambda x: F.max_pool3d(x, 2),
    upsample_trilinear=lambda x: F.interpolate(x, None, 2, "trilinear"),
)
on(
    Operands.photo,
    resize_nearest=lambda x: F.interpolate(x, None, 0.7),
    resize_bilinear=lambda x: F.interpolate(x, None, 0.35, "bilinear"),
    resize_bicubic=lambda x: F.interpolate(x, None, 0.35, "bicubic"),
    resize_bilinear_antialiased=lambda x: F.interpolate(x, None, 0.35, "bilinear", antialias=True),
    resize_bicubic_antialiased=lambda x: F.interpolate(x, None, 0.35, "bicubic", antialias=True),
)
on(
    images,
    lambda d: torch.rand(d.images()[:, :2].movedim(1, -1).shape) * 2 - 1,
    grid_sample=lambda x, grid: F.grid_sample(x, grid, align_corners=False),
)

# Norms and losses.
on(
    matrix,
    softmax=lambda x: x.softmax(1),
    softmax_columns=lambda x: x.softmax(0),
    log_softmax=lambda x: x.log_softmax(1),
    normalize=F.normalize,
)
on(matrix, row, row, layer_norm=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias))
on(matrix, row, rms_norm=lambda x, weight: F.rms_norm(x, weight.shape, weight))
on(
    images,
    per_channel,
    per_channel,
    batch_norm=lambda x, a, b: F.batch_norm(x, a, b, a, b),
    group_norm=lambda x, a, b: F.group_norm(x, 4, a, b),
    instance_norm=lambda x, a, b: F.instance_norm(x, weight=a, bias=b),
)
on(images, local_response_norm=lambda x: F.local_response_norm(x, 5))
on(matrix, lambda d: d.ids(d.columns, d.rows), cross_entropy=F.cross_entropy)
on(matrix, matrix, **named(F, "mse_loss smooth_l1_loss cosine_similarity pairwise_distance"))
on(matrix, fractions, binary_cross_entropy_with_logits=F.binary_cross_entropy_with_logits)
on(matrix, fractions, kl_div=lambda x, target: F.kl_div(x, target, reduction="batchmean"))
on(fractions, fractions, binary_cross_entropy=F.binary_cross_entropy)
on(
    lambda d: torch.randn(d.rows // 2, 64),
    cdist=lambda x: torch.cdist(x, x + 1),
    cdist_1=lambda x: torch.cdist(x, x, 1),
)


# Products, convolutions and attention.
def square(d: Operands) -> Tensor:
    return torch.randn(d.columns, d.columns) / 16


def wide(d: Operands) -> Tensor:
    return torch.randn(d.columns, 4 * d.columns) / 16


on(matrix, square, matmul=torch.matmul)
on(matrix, square, row, linear=F.linear, linear_gelu=lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)))
on(typed(matrix, torch.bfloat16), typed(square, torch.bfloat16), linear_bf16=F.linear)
on(typed(matrix, torch.float64), typed(square, torch.float64), matmul_f64=torch.matmul)
on(wide, row, vector_times_matrix=lambda weight, x: x @ weight)
on(wide, lambda d: d.matrix()[:4], four_rows_times_matrix=lambda weight, x: x @ weight)
on(lambda d: wide(d).t().contiguous(), row, matrix_times_vector=torch.mv)
on(matrix, gram=lambda x: x.t() @ x)
on(vector, vector, dot=torch.dot)
on(row, row, outer=torch.outer)
on(lambda d: torch.randn(d.length, 3), lambda d: torch.randn(3, 3), matmul_narrow=torch.matmul)
on(lambda d: torch.randn(d.rows * 4, 4, 4), bmm_tiny=lambda x: x @ x)
on(heads, heads, bmm=lambda q, k: q @ k.mT)
on(
    heads,
    heads,
    heads,
    attention=F.scaled_dot_product_attention,
    attention_causal=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    attention_spelled_out=lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
    attention_one_query=lambda k, v, q: F.scaled_dot_product_attention(q[:, :, :1], k, v),
)
on(signals, lambda d: d.filters(5), conv1d=F.conv1d, conv_transpose1d=lambda x, w: F.conv_transpose1d(x, w, stride=2))
on(
    signals,
    lambda d: d.filters(12, groups=d.channels),
    conv1d_depthwise=lambda x, w: F.conv1d(x, w, groups=len(w)),
    conv_transpose1d_depthwise=lambda x, w: F.conv_transpose1d(x, w, stride=2, groups=len(w)),
)
on(images, lambda d: d.filters(1, 1), conv2d_1x1=F.conv2d)
on(
    images,
    lambda d: d.filters(3, 3),
    conv2d_3x3=lambda x, w: F.conv2d(x, w, padding=1),
    conv2d_strided=lambda x, w: F.conv2d(x, w, stride=2, padding=1),
    conv_transpose2d=lambda x, w: F.conv_transpose2d(x, w, stride=2),
)
on(images, lambda d: d.filters(3, 3, groups=4), conv2d_grouped=lambda x, w: F.conv2d(x, w, padding=1, groups=4))
on(
    images,
    lambda d: d.filters(3, 3, groups=d.channels),
    conv2d_depthwise=lambda x, w: F.conv2d(x, w, padding=1, groups=len(w)),
)
on(Operands.photo, lambda d: torch.randn(32, 3, 7, 7) / 8, conv2d_stem=lambda x, w: F.conv2d(x, w, stride=2, padding=3))
on(Operands.volumes, lambda d: torch.randn(16, d.channels // 2, 3, 3, 3) / 8, conv3d=F.conv3d)


# Fusions.
def rotary(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def fourier_features(points: Tensor) -> Tensor:
    angles = (points[..., None] * 2.0 ** torch.arange(10)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def box_overlaps(boxes: Tensor) -> Tensor:
    low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    shared = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
    areas = boxes[:, 2:].prod(-1)
    return shared / (areas[:, None] + areas - shared)


on(matrix, mish_spelled_out=lambda x: x * F.softplus(x).tanh(), quantize_rows=quantize_rows)
on(matrix, matrix, swiglu=lambda gate, up: F.silu(gate) * up)
on(matrix, matrix, row, residual_layer_norm=lambda x, y, weight: F.layer_norm(x + y, weight.shape, weight))
on(matrix, row, bias_gelu=lambda x, bias: F.gelu(x + bias), snake=lambda x, a: x + torch.sin(a * x) ** 2 / (a * a + 1))
on(matrix, mask, masked_softmax=lambda x, m: (x / 8).masked_fill(m, -1e9).softmax(1))
on(matrix, mask, masked_mean=lambda x, m: (x * m).sum(0) / m.sum(0).clamp(min=1))
on(heads, lambda d: d.heads()[0, 0], rotary=rotary)
on(images, squeeze_excite=lambda x: x * x.mean((2, 3), keepdim=True).sigmoid())
on(images, per_channel, per_channel, batch_norm_relu=lambda x, a, b: F.relu(F.batch_norm(x, a, b, a, b)))
on(logits, entropy=lambda x: -(x.softmax(1) * x.log_softmax(1)).sum(1))
on(logits, nucleus=lambda x: x.softmax(1).sort(descending=True)[0].cumsum(1))
on(lambda d: torch.rand(d.rows * 8, 3), fourier_features=fourier_features)
on(lambda d: torch.rand(d.rows // 2, 4) + 0.1, box_overlaps=box_overlaps)


# Complex numbers and Fourier transforms.
def rotary_complex(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2))) * turns).flatten(-2)


def spectrogram(size: int) -> Function:
    return lambda x, window: torch.stft(x, size, 160, window=window, return_complex=True)


def spectral_layer(x: Tensor, weights: Tensor) -> Tensor:
    """As in a Fourier neural operator."""
    modes = weights.shape[-1]
    low = torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x)[..., :modes, :modes], weights)
    return torch.fft.irfft2(low, x.shape[-2:])


def complex_noise(maker: Maker) -> Maker:
    return lambda d: torch.complex(maker(d), maker(d))


def rows_of(length: int) -> Maker:
    return lambda d: torch.randn(max(d.pick(1 << 12, 1 << 20) // length, 1), length)


def hann_window(size: int) -> Maker:
    return lambda d: torch.hann_window(size)


complex_matrix = complex_noise(matrix)
on(complex_matrix, complex_abs=torch.abs, complex_angle=torch.angle, complex_exp=torch.exp)
on(complex_matrix, complex_matrix, complex_mul=torch.mul, complex_div=torch.div, complex_mm=lambda a, b: a @ b.mH)
on(fractions, matrix, polar=torch.polar)
on(heads, complex_noise(lambda d: d.heads()[0, 0, :, :32]), rotary_complex=rotary_complex)
for length in (1000, 1009, 1024, 4096, 16384, 65536):
    on(rows_of(length), **{f"rfft_{length}": torch.fft.rfft})
for size in (400, 512, 1024):
    on(lambda d: torch.randn(d.length), hann_window(size), **{f"stft_{size}": spectrogram(size)})
on(complex_noise(rows_of(1024)), fft_1024=torch.fft.fft)
on(complex_noise(rows_of(513)), irfft_1024=torch.fft.irfft)
on(
    complex_noise(lambda d: torch.randn(257, d.rows)),
    hann_window(512),
    istft=lambda z, w: torch.istft(z, 512, window=w),
)
on(images, rfft2=torch.fft.rfft2)
on(images, complex_noise(lambda d: d.filters(6, 6)), spectral_layer=spectral_layer)
on(matrix, fnet_mixing=lambda x: torch.fft.fft2(x).real)
