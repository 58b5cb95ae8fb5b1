"""Gets what the engines need before they start: the model, its cached exports, a `.fusee` file and the C callers."""

import functools
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.architectures import Inputs, Workload
from bench.files import CHECKOUT, WorkloadFiles
from bench.prepare import Preparer
from bench.process import ProcessError, Worker, in_child
from bench.workloads import build

#: An exporter that takes longer counts as unable to export the model.
EXPORT_SECONDS = 600


class ProductError(Exception):
    """Eager cannot run the workload, or an export that is needed failed."""


@functools.cache
def built(workload: str) -> Workload:
    """Built once for all the forks of this process, and on one thread, since OpenMP's pool does not survive a fork."""
    torch.set_num_threads(1)
    try:
        return build(workload)
    except Exception as error:
        raise ProductError(f"{type(error).__name__}: {error}") from error


def make(files: WorkloadFiles, products: list[str]) -> dict[str, str]:
    """Makes the products that the cache lacks, and returns why some could not be made. The model stays in memory."""
    return make_from(files, products, *built(files.name), Preparer)


def make_from(
    files: WorkloadFiles, products: list[str], model: torch.nn.Module, inputs: Inputs, preparer: Callable[..., Preparer]
) -> dict[str, str]:
    """Like `make`, for a model that is not one of the workloads."""
    _drop_if_stale(files, _fingerprint(model, inputs))
    with ExitStack() as cleanup:
        worker = None
        for product in _missing(files, products):
            print(f"{files.name}: preparing {product} (once)", file=sys.stderr, flush=True)
            if worker is None:
                log = files.log(f"prepare-{product}")
                worker = Worker(lambda: preparer(files, model, inputs), [], {}, log, EXPORT_SECONDS)
                cleanup.callback(worker.close)
            try:
                worker.ask("write", product=product)
            except ProcessError as error:
                files.failure(product).write_text(f"{error}\nDelete {files.failure(product)} to try again.")
                worker = None
                if product == "reference":
                    break
    return _failures(files, products)


def ensure(files: WorkloadFiles, products: list[str]) -> dict[str, str]:
    """Like `make`, but in another process, and at no cost if the cache has all of them."""
    failures = _failures(files, products)
    return in_child(make, files, products) if any(_missing(files, products)) else failures


def require(files: WorkloadFiles, products: list[str]) -> None:
    for failure in ensure(files, products).values():
        raise ProductError(failure)


def _missing(files: WorkloadFiles, products: list[str]) -> Iterator[str]:
    """Lazy, since making an int8 model makes the fp32 one too."""
    wanted = dict.fromkeys(["reference", *products])
    return (each for each in wanted if not (files.folder / each).exists() and not files.failure(each).exists())


def _failures(files: WorkloadFiles, products: list[str]) -> dict[str, str]:
    if files.failure("reference").exists():
        raise ProductError(files.failure("reference").read_text())
    return {each: files.failure(each).read_text() for each in products if files.failure(each).exists()}


def _fingerprint(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> str:
    """Of the layers, and of the shape and first values of each parameter and input."""
    tensors = [(name, x.shape, x.flatten()[:4].tolist()) for name, x in [*model.named_parameters(), *inputs.items()]]
    layers = [type(layer).__name__ for layer in model.modules()]
    return f"{zlib.crc32(repr((layers, tensors)).encode()):08x}"


def _drop_if_stale(files: WorkloadFiles, fingerprint: str) -> None:
    stamp = files.folder / f"fingerprint-{fingerprint}"
    if not stamp.exists():
        shutil.rmtree(files.folder, ignore_errors=True)
        files.folder.mkdir(parents=True)
        stamp.touch()


def ship(files: WorkloadFiles, product: str, *flags: str) -> None:
    command, archive = Path(sys.executable).with_name("fusee"), files.folder / product / "model.pt2"
    log = files.log("build")
    with log.open("w") as output:
        words: list[str | Path] = [command, "build", archive, *flags, "--quiet", "-o", files.shipped]
        if status := subprocess.call(words, stdout=output, stderr=output):
            raise ProcessError(status, log)


def compile_c(source: str, output: Path, *flags: str) -> None:
    """Against the checkout's libfusee_runtime."""
    output.parent.mkdir(parents=True, exist_ok=True)
    libraries = CHECKOUT / "build" / "dev" / "lib"
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lfusee_runtime"]
    subprocess.check_call(["cc", "-O2", "-Iinclude", *flags, source, *linking, "-o", str(output)], cwd=CHECKOUT)
