"""libfusee_runtime as its users get it: installed, and linked into their programs outside the checkout."""

import itertools
import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torchvision
import transformers as hf
from agreement import MODEL_BOUND, cpu_only
from shipping import CHECKOUT, QUICK, agree, any_text, assert_same, command, exported, saved, small_bert
from test_import import ROWS
from test_models import MINILM, VOCABULARY
from torch import nn

import fusee
from bench.workloads import text

BUILD = CHECKOUT / "build" / "dev"
TOKENS = [7, 45, 3, 98, 20]
# For each target, one that QEMU emulates and that runs no later target.
ARM_PROCESSORS = {"neon": "cortex-a53", "neondot": "neoverse-n1", "neoni8mm": "max"}
pytestmark = [cpu_only, pytest.mark.skipif(not (BUILD / "lib").exists(), reason="needs `make build`")]


def output_of(*words, **settings):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=900, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def users_project(folder, build, *definitions):
    """Installs the runtime from `build`, moves it, and builds the programs of tests/deploy against it."""
    output_of("cmake", "--install", build, "--component", "runtime", "--strip", "--prefix", folder / "first")
    (folder / "first").rename(folder / "installed")
    shutil.copytree(CHECKOUT / "tests" / "deploy", folder, dirs_exist_ok=True)
    for name in ("embed.c", "generate.c"):
        shutil.copy(CHECKOUT / "examples" / name, folder)
    output_of("cmake", "-S", folder, "-B", folder, "-GNinja", f"-DCMAKE_PREFIX_PATH={folder}/installed", *definitions)
    output_of("cmake", "--build", folder)
    return folder


def runtime_built_as(name, *definitions):
    build = CHECKOUT / "build" / name
    output_of(
        "cmake",
        "-S",
        CHECKOUT,
        "-B",
        build,
        "-GNinja",
        "-DFUSEE_RUNTIME_ONLY=ON",
        "-DCMAKE_BUILD_TYPE=Release",
        *definitions,
    )
    output_of("cmake", "--build", build)
    return build


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return users_project(tmp_path_factory.mktemp("user"), BUILD)


@pytest.fixture(scope="module", params=["small", pytest.param(MINILM, marks=pytest.mark.slow)])
def encoder(request, tmp_path_factory):
    """An archive, and the embedding that eager gives for TOKENS."""
    model = small_bert() if request.param == "small" else hf.AutoModel.from_pretrained(request.param).eval()
    archive = saved(tmp_path_factory.mktemp("encoder") / "model.pt2", model, (), text(2, 12, VOCABULARY), any_text())
    command("build", archive)
    return archive, model(torch.tensor([TOKENS])).last_hidden_state[0].mean(0).detach()


def embedding(*words, tokens=TOKENS, **settings):
    return torch.tensor([*map(float, output_of(*words, *tokens, **settings).split())])


def test_a_c_program_embeds_through_pkg_config_and_find_package(project, encoder):
    archive, want = encoder
    (library,) = project.glob("installed/**/libfusee_runtime.so")
    paths = {"env": os.environ | {"PKG_CONFIG_PATH": f"{library.parent}/pkgconfig", "LD_LIBRARY_PATH": library.parent}}
    flags = output_of("pkg-config", "--cflags", "--libs", "fusee", **paths).split()
    output_of("cc", "-std=c99", "-Wall", "-Werror", "embed.c", *flags, "-o", "by_hand", cwd=project)
    for program in ("by_hand", "embed", "embed_static"):
        assert_same(embedding(project / program, archive.with_suffix(".fusee"), **paths), want, MODEL_BOUND)


def test_a_c_program_gets_results_of_any_size(project, tmp_path):
    def detect(table):
        passing = table[table[:, 4] > 0.5]
        return torchvision.ops.nms(passing[:, :4], passing[:, 4], 0.3)

    corners = torch.rand(60, 2) * 50
    table = torch.column_stack([corners, corners + 20, torch.rand(60)])
    command("build", saved(tmp_path / "model.pt2", detect, (table,), None, ({0: torch.export.Dim.DYNAMIC},)))
    for rows in (table, table[:9], table * torch.tensor([1, 1, 1, 1, 0.1]), table[:0]):
        printed = output_of(project / "detect", tmp_path / "model.fusee", *rows.flatten().tolist())
        assert printed.split() == ["-1:", *map(str, detect(rows).tolist())]


def test_a_loop_that_never_ends_can_be_cancelled(project, tmp_path):
    def spin(table):
        (table,) = torch.while_loop(lambda y: y.sum() > 0, lambda y: (y.flip(1),), (table,))
        return table[0].long()

    command("build", saved(tmp_path / "model.pt2", spin, (torch.zeros(1, 5),)))
    printed = output_of(project / "detect", tmp_path / "model.fusee", 1, 2, 3, 4, 5)
    assert printed.splitlines() == ["fusee: the run was cancelled.", "5: 0 0 0 0 0"]


def test_a_c_program_passes_and_gets_complex_numbers(project, tmp_path):
    def invert(z):
        return torch.fft.ifft(z.cdouble())

    z = torch.randn(12, dtype=torch.complex64)
    command("build", saved(tmp_path / "model.pt2", invert, (z,), None, ({0: torch.export.Dim.DYNAMIC},)))
    for given in (z, z[:7]):
        printed = output_of(project / "invert", tmp_path / "model.fusee", *given.view(torch.float32).tolist())
        assert_same(np.array(printed.split(), float).view(complex), invert(given), 1e-14)


def test_the_library_is_small_and_shows_only_its_interface(project):
    (library,) = project.glob("installed/**/libfusee_runtime.so")
    assert library.stat().st_size <= 2_000_000
    needed = {
        line.split("[")[1].split(".")[0]
        for line in output_of("readelf", "-d", library).splitlines()
        if "NEEDED" in line
    }
    assert {name for name in needed if not name.startswith("ld-")} <= {"libstdc++", "libgcc_s", "libm", "libc"}
    for words in (["-D", library], ["-g", library.with_suffix(".a")]):
        symbols = [line.split()[2] for line in output_of("nm", "--defined-only", *words).splitlines() if " " in line]
        assert "fusee_model_load" in symbols and all(symbol.startswith("fusee_") for symbol in symbols)


@torch.library.custom_op("shipped::scale", mutates_args=())
def scale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x * factor


@torch.library.custom_op("shipped::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 0.5, *, times: int = 1) -> torch.Tensor:
    return x + by * times


scale.register_fake(lambda x, factor: torch.empty_like(x))
shift.register_fake(lambda x, by=0.5, *, times=1: torch.empty_like(x))


def test_the_c_interface_says_what_is_wrong(project, tmp_path):
    model = nn.Module()
    model.register_buffer("count", torch.tensor(0.0))
    model.forward = lambda x: scale(x, model.count.add_(1))
    fusee.export(model, (torch.ones(3, 2),), None, tmp_path / "model.fusee", ROWS, **QUICK)
    one_core = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    lines = output_of(project / "misuse", tmp_path / "model.fusee", preexec_fn=one_core).splitlines()
    for line, start in zip(
        lines,
        [
            "no path: 2 fusee: fusee_model_load was given a null pointer",
            "no file: 3 fusee: cannot open missing.fusee",
            "no kernel: 4 fusee: the model needs kernels for these custom operators: shipped::scale",
            "no options: 2",
            "load: 0",
            "input: x -1 2 of 1",
            "no such index: 2",
            "threads: 1",
            "no threads: 5",
            "early output: 2",
            "no input: 5 fusee: input 'x' is missing",
            "no such input: 5 fusee: the model has no input 'z'",
            "strided: 1 3 2 4",
            "fed back: 2 6 4 8",
            "reset: 1 3 2 4",
            "failing kernel: 1 fusee: shipped::scale: it is negative",
            "on a GPU: 5",
        ],
        strict=True,
    ):
        assert line.startswith(start)


def test_a_plug_in_serves_custom_operators(tmp_path):
    plugin, x = tmp_path / "plugin.so", torch.randn(3, 4)
    output_of("cc", "-shared", "-fPIC", "-I", CHECKOUT / "include", CHECKOUT / "tests/deploy/plugin.c", "-o", plugin)
    fn = lambda x: shift(shift(x.T * 2, 3), times=x.shape[0]).relu()
    fusee.export(exported(fn, (x,), None, ROWS), path=tmp_path / "model.fusee", **QUICK)
    agree(fn, fusee.load(tmp_path / "model.fusee", plugins=[plugin]), torch.randn(5, 4))
    assert "--schema" in command("build", saved(tmp_path / "keywords.pt2", fn, (x,)), status=4)

    command("build", saved(tmp_path / "plain.pt2", lambda x: shift(x), (x,)))
    np.save(tmp_path / "x.npy", x.numpy())
    command("run", "plain.fusee", "-i", "x.npy", "-o", "y.npy", "--plugin", "plugin.so", cwd=tmp_path)
    assert_same(np.load(tmp_path / "y.npy"), shift(x))


@pytest.fixture
def layers(tmp_path):
    model = nn.Sequential(nn.Linear(8, 256), nn.LayerNorm(256), nn.Linear(256, 4))
    fusee.export(
        exported(lambda x: model.requires_grad_(False)(x), (torch.randn(3, 8),), None, ROWS),
        path=tmp_path / "model.fusee",
        **QUICK,
    )
    return tmp_path / "model.fusee"


def test_eight_threads_load_and_run_at_once(project, layers):
    assert len(output_of(project / "load", layers, 8, 200).split()) == 2


@pytest.mark.slow
def test_memory_stays_flat(project, layers):
    early, late = map(int, output_of(project / "load", layers, 1, 100_000).split())
    assert late <= early + 256


@pytest.mark.slow
def test_threads_are_clean_under_tsan(tmp_path, layers):
    flags = [f"-DCMAKE_{language}_FLAGS=-fsanitize=thread" for language in ("C", "CXX")]
    project = users_project(tmp_path, runtime_built_as("tsan", "-DFUSEE_SANITIZE=thread"), *flags)
    # TSan cannot place its shadow among addresses that are as random as newer kernels make them.
    assert len(output_of("setarch", "-R", project / "load", layers, 8, 1000).split()) == 2


@pytest.mark.slow
def test_the_engine_is_clean_under_tsan(tmp_path):
    core = [f"src/core/{name}.cpp" for name in ("counters", "interrupts", "fork_safety")]
    sources = ["tests/cpp/generation_test.cpp", *core, *(CHECKOUT / "src" / "generate").glob("*.cpp")]
    flags = ["-std=c++20", "-O1", "-fsanitize=thread", "-Isrc", "-lfmt", "-lgtest", "-lgtest_main"]
    subprocess.check_call(["c++", *sources, *flags, "-o", tmp_path / "tests"], cwd=CHECKOUT)
    assert "OK ] Generation.ServesThreads" in output_of("setarch", "-R", tmp_path / "tests")


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """The start of a command that embeds tokens on such a processor."""
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ]
    project = users_project(tmp_path_factory.mktemp("arm"), runtime_built_as("arm64", *cross), *cross)
    return lambda cpu: ("qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", project / "embed")


class Projections(nn.Module):
    """Has an encoder's arguments and result. Under int4, the wide layer gets more bits."""

    def __init__(self):
        super().__init__()
        self.table, self.narrow, self.wide = nn.Embedding(VOCABULARY, 320), nn.Linear(320, 44), nn.Linear(320, 1300)

    def forward(self, input_ids, attention_mask):
        rows = self.table(input_ids)
        # Each row has a factor of its own, so that the mean shows rows that have changed places.
        factors = attention_mask.cumsum(1)[..., None]
        return {"last_hidden_state": torch.cat([self.narrow(rows), self.wide(rows)], -1) * factors}


class Residual(nn.Module):
    """Has an encoder's arguments and result too. Its convolution and its residual read bytes without a sign."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(VOCABULARY, 64), nn.Conv1d(64, 64, 3, padding=1)

    def forward(self, input_ids, attention_mask):
        image = self.table(input_ids).transpose(1, 2).relu()
        return {"last_hidden_state": (self.layer(image) + image).transpose(1, 2) * attention_mask.cumsum(1)[..., None]}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86")
class TestOtherProcessors:
    def test_a_default_build_runs_on_haswell(self, project, encoder):
        archive, want = encoder
        words = project / "embed", archive.with_suffix(".fusee")
        assert_same(embedding("qemu-x86_64", "-cpu", "Haswell", *words), want, MODEL_BOUND)
        older = subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", *words, "1"], capture_output=True, text=True)
        assert (older.returncode, "neither AVX2 nor NEON" in older.stderr) == (4, True)

    def test_neon_runs_on_arm(self, on_arm, tmp_path, encoder):
        archive, want = encoder
        file = tmp_path / "arm.fusee"
        command("build", archive, "-o", file, "--target", "neon")
        assert_same(embedding(*on_arm(ARM_PROCESSORS["neon"]), file), want, MODEL_BOUND)
        command("build", archive, "-o", file, "--target", "arm64", "--quantize", "int8")
        for cpu in ARM_PROCESSORS.values():
            assert torch.cosine_similarity(embedding(*on_arm(cpu), file), want, 0) > 0.995

    @pytest.mark.parametrize("target", ["neondot", "neoni8mm"])
    def test_bytes_without_a_sign_give_the_answers_of_avx2(self, on_arm, tmp_path, target):
        """Both keep 7 bits of them."""
        file, ids = tmp_path / "model.fusee", torch.randint(VOCABULARY, (1, 23))
        program = exported(Residual(), (), text(2, 12, VOCABULARY), any_text())
        fusee.export(program, path=file, quantize="int8", target=["avx2", target])
        want = fusee.load(file)(input_ids=ids, attention_mask=torch.ones_like(ids))["last_hidden_state"][0].mean(0)
        assert_same(embedding(*on_arm(ARM_PROCESSORS[target]), file, tokens=ids[0].tolist()), want, MODEL_BOUND)

    @pytest.mark.parametrize(
        ("target", "form"),
        [*itertools.product(ARM_PROCESSORS, ["int8", "int4"]), *(("neon", form) for form in (None, "bf16", "fp8"))],
    )
    def test_packed_weights_give_the_answers_of_x86(self, on_arm, tmp_path, target, form):
        file, program = tmp_path / "model.fusee", exported(Projections(), (), text(2, 12, VOCABULARY), any_text())
        # AVX2 would keep only 7 bits of the activations beside int8.
        x86 = next((name for name in ("avx512vnni", "avxvnni") if name in fusee._native.instruction_sets()), "avx2")
        if (x86, form) == ("avx2", "int8"):
            pytest.skip("needs VNNI")
        fusee.export(program, path=file, freeze=True, quantize=form, target=[x86, target])
        for length in (1, 2, 3, 5, 23):
            ids = torch.randint(VOCABULARY, (1, length))
            want = fusee.load(file)(input_ids=ids, attention_mask=torch.ones_like(ids))["last_hidden_state"][0].mean(0)
            got = embedding(*on_arm(ARM_PROCESSORS[target]), file, tokens=ids[0].tolist())
            assert_same(got, want, MODEL_BOUND)
        if target != "neon":
            older = list(ARM_PROCESSORS.values())[list(ARM_PROCESSORS).index(target) - 1]
            assert subprocess.run([*on_arm(older), file, "1"], capture_output=True).returncode == 4
