"""Fourier transforms, and models that use them."""

import numpy as np
import pytest
import shipping
import torch
import torch.nn.functional as F
import transformers as hf
from agreement import (
    MODEL_BOUND,
    OPERATOR_BOUND,
    agree,
    agree_on_threads,
    compiled,
    counting,
    cpu_only,
    launches,
    needs_fusee,
    not_in_2_11,
    together,
    traced,
    whole_build,
)
from shipping import command, shipped
from torch import fft, nn
from torch.export import Dim


def noise(*sizes, dtype=torch.complex64):
    return torch.randn(*sizes, dtype=dtype)


def three_kinds(z, dim=-1):
    return fft.rfft(z.real, dim=dim), fft.ifft(z, dim=dim), fft.irfft(z, z.shape[dim], dim)


def error(got, exact):
    return ((got - exact).norm() / exact.norm()).item()


# Rows and a length for each plan and each pass of the kernel.
PLANS = {
    "one point": (3, 1),
    "even radices": (33, 400),
    "odd radices": (17, 3 * 7 * 11),
    "spread over the lanes": (3, 1536),
    "four steps": (2, 2 * 3 * 5 * 7 * 11),
    "Bluestein": (5, 131),
    "Bluestein on half": (5, 2 * 131),
}


def check_accuracy(zs):
    """The error is at most twice eager's, or twice the rounding of one sum."""

    def fn(*zs):
        return [result for z in zs for result in three_kinds(z)]

    for got, eagers, exact in zip(compiled(fn)(*zs), fn(*zs), fn(*(z.cdouble() for z in zs)), strict=True):
        assert error(got, exact) <= 2 * max(error(eagers, exact), 2**-23), exact.shape


def test_each_plan_is_as_accurate_as_eager(instruction_set):
    check_accuracy([noise(*sizes) for sizes in PLANS.values()])


@pytest.mark.slow
def test_many_lengths():
    for lengths in [range(2, 40), range(40, 130, 7), (1009, 4096, 10007, 65536, 100000, 1 << 19)]:
        check_accuracy([noise(rows, length) for length in lengths for rows in (1, 18)])


def test_double_precision():
    zs = [noise(*sizes, dtype=torch.complex128) for sizes in PLANS.values()]
    agree(lambda *zs: [three_kinds(z) for z in zs], *zs, within=1e-14)


@not_in_2_11("fake transforms have other strides and checks than eager's")
def test_any_dimension_and_layout(instruction_set):
    def fn(z, long):
        return three_kinds(z, 1), three_kinds(z.mT), three_kinds(long, 0), fft.fft(z, dim=0).abs()

    agree(fn, noise(3, 20, 37), noise(4608, 5), within=OPERATOR_BOUND)


def test_the_ends_of_a_real_signals_spectrum_are_real():
    def fn(*signals):
        return [fft.rfft(x)[:, :: x.shape[1] // 2].angle() for x in signals]

    agree(fn, torch.randn(20, 30), torch.randn(4, 512), torch.randn(4, 262), torch.randn(1, 2310))


def test_a_row_of_nan_stays_alone():
    x = torch.randn(20, 64)
    x[3] = torch.nan
    assert compiled(lambda x: fft.rfft(x).isnan().any(1))(x).tolist() == [row == 3 for row in range(20)]


@cpu_only
def test_the_threads_change_no_bit():
    agree_on_threads(
        lambda z, w: (three_kinds(z), three_kinds(w)), (noise(200, 60), noise(20, 1024)), (1, 3), within=1e-5
    )


@needs_fusee
@cpu_only
def test_a_window_and_a_scale_share_the_transforms_kernel():
    def fn(x, window):
        return torch.stft(x, 400, 160, window=window, center=False, normalized=True, return_complex=True)

    assert launches(fn, torch.randn(2, 4000), torch.hann_window(400), within=OPERATOR_BOUND) == 1


FUNCTIONS = {
    "one dimension": lambda z: (
        *(fft.fft(z, 9, 1, "ortho"), fft.ifft(z.real, 4), fft.rfft(z.imag, 11, 0, "forward")),
        *(fft.irfft(z), fft.hfft(z, 7, 1), fft.ihfft(z.real, norm="forward"), fft.fft(z.real > 0)),
    ),
    "two": lambda z: (
        *(fft.fft2(z.real), fft.ifft2(z, (4, 9)), fft.rfft2(z.real, dim=(2, 0))),
        *(fft.irfft2(z, norm="ortho"), fft.hfft2(z, (5, 5)), fft.ihfft2(z.imag)),
    ),
    "any": lambda z: (
        *(fft.fftn(z), fft.ifftn(z.real, (3, -1)), fft.rfftn(z.real, norm="ortho")),
        *(fft.irfftn(z, dim=(1, 0)), fft.hfftn(z, norm="forward"), fft.ihfftn(z.real, (4,), (1,))),
    ),
    "mapped": lambda z: torch.vmap(lambda row: fft.fft(row, dim=0) * 1j)(z[:, :3]),
    "frequencies": lambda z: (fft.fftshift(z), fft.ifftshift(z, 1), fft.fftfreq(7, 0.5), fft.rfftfreq(8)),
}


def hann(length):
    return torch.hann_window(length)


SHORT_TIME = {
    "usual": lambda z: torch.stft(z.real, 16, window=hann(16), return_complex=True),
    "narrow window": lambda z: torch.stft(z.real[0], 15, 4, 10, hann(10), pad_mode="constant", return_complex=True),
    "two-sided": lambda z: torch.stft(z.real, 16, 5, 12, None, False, "reflect", True, False, True),
    "complex signal": lambda z: torch.stft(z, 12, 3, window=hann(12) * 1j, pad_mode="circular"),
    "aligned": lambda z: torch.stft(z.real, 16, 4, 8, hann(8), False, return_complex=True, align_to_window=True),
    "inverse": lambda z: torch.istft(z.view(2, 9, 10), 16, window=hann(16)),
    "cut": lambda z: torch.istft(z.view(2, 9, 10)[0], 17, 5, 12, hann(12), normalized=True, length=31),
    "padded": lambda z: torch.istft(z.view(2, 9, 10), 9, 3, center=False, length=40),
    "complex result": lambda z: torch.istft(z.view(2, 9, 10), 9, 2, window=hann(9), return_complex=True),
}


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
@pytest.mark.parametrize("in_file", [False, pytest.param(True, marks=whole_build)], ids=["compiled", "file"])
@pytest.mark.parametrize(("table", "sizes"), [(FUNCTIONS, (3, 5, 6)), (SHORT_TIME, (2, 90))], ids=["fft", "stft"])
@not_in_2_11("fake transforms have other strides and checks than eager's")
def test_functions(tmp_path, table, sizes, in_file):
    def fn(z):
        return together(table)(z)

    z = noise(*sizes)
    if in_file:
        shipping.agree(fn, shipped(tmp_path, fn, (z,)), z)
    else:
        agree(fn, z, within=OPERATOR_BOUND)


@needs_fusee
@pytest.mark.parametrize("lengths", [(100, 7, 97, 1001, 2048), (5000, 4099, 300, 20011)], ids=["short", "long"])
def test_one_compile_serves_a_length_that_varies(lengths):
    run = compiled(lambda z: three_kinds(z, 1), dynamic=True)
    with counting() as grown:
        for length in lengths:
            agree(three_kinds, noise(2 + length % 19, length), run=run, within=OPERATOR_BOUND)
    assert grown["graphs"] == 1


def denoise(samples):
    spectra = torch.stft(samples, 64, 16, window=hann(64), return_complex=True)
    return torch.istft(spectra * spectra.abs().sigmoid(), 64, 16, window=hann(64))


@needs_fusee
@pytest.mark.parametrize("way", ["torch.compile", "fusee.compile", pytest.param("export", marks=whole_build)])
@torch.no_grad()
def test_one_compile_serves_any_number_of_frames(tmp_path, way):
    calls = [torch.randn(sizes) for sizes in [(2, 400), (2, 400), (3, 1111), (5, 97)]]
    with counting() as grown:
        if way == "export":
            run = shipped(tmp_path, denoise, (calls[0],), None, [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])
        else:
            run = compiled(denoise, dynamic=True) if way == "torch.compile" else traced(denoise, {"samples": [0, 1]})
        for samples in calls:
            shipping.assert_same(run(samples), denoise(samples))
    assert grown["graphs"] <= 1


class Listener(nn.Module):
    """Whisper's log-mel front end and encoder, for any number of samples up to its whole window."""

    def __init__(self, extractor, encoder):
        super().__init__()
        self.extractor, self.encoder = extractor, encoder
        self.window = nn.Buffer(hann(extractor.n_fft))
        self.filters = nn.Buffer(torch.from_numpy(extractor.mel_filters).float().t().contiguous())

    def forward(self, samples):
        padded = F.pad(samples, (0, self.extractor.n_samples - samples.shape[1]))
        spectra = torch.stft(
            padded, len(self.window), self.extractor.hop_length, window=self.window, return_complex=True
        )
        levels = (self.filters @ spectra[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        levels = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        return self.encoder((levels + 4) / 4).last_hidden_state


@whole_build
@cpu_only
@pytest.mark.parametrize("name", ["small", pytest.param("openai/whisper-tiny", marks=pytest.mark.slow)])
@torch.no_grad()
def test_whisper_listens_to_raw_samples_from_one_file(tmp_path, name):
    if name == "small":
        extractor = hf.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
        sizes = dict(d_model=24, encoder_layers=1, encoder_ffn_dim=32, num_mel_bins=10, max_source_positions=50)
        encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**sizes))
    else:
        extractor = hf.WhisperFeatureExtractor.from_pretrained(name)
        encoder = hf.WhisperModel.from_pretrained(name).encoder
    most = extractor.n_samples
    shipped(tmp_path, Listener(extractor, encoder).eval(), (torch.randn(1, 8000),), None, [{1: Dim("n", max=most)}])
    for count in (1234, most):
        time = np.arange(count, dtype="f") / 16000
        samples = (np.sin(2000 * time * (1 + time)) / 4 + torch.randn(count).numpy() / 20)[None]
        np.save(tmp_path / "samples.npy", samples)
        command("run", tmp_path / "model.fusee", "-i", tmp_path / "samples.npy", "-o", tmp_path / "states.npy")
        features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
        shipping.assert_same(np.load(tmp_path / "states.npy"), encoder(features).last_hidden_state, MODEL_BOUND)
