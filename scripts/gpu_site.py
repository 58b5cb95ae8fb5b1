"""Makes a folder from which Python imports Fusee, without pip. `gpu_site.py PYTHON` packs one for that interpreter."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
BUNDLE = CHECKOUT / "build" / "gpu-bundle.tar.gz"
SITE = CHECKOUT / "build" / "gpu-site"
STAMP = "sources.sha256"


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"{sys.executable} lacks the package {name}.")
    return Path(spec.submodule_search_locations[0])


def sources_digest() -> str:
    """Of all that goes into the native module."""
    files = [path for folder in ("src", "python/bindings") for path in (CHECKOUT / folder).rglob("*") if path.is_file()]
    digest = hashlib.sha256()
    for path in sorted([*files, CHECKOUT / "CMakeLists.txt"]):
        digest.update(bytes(path.relative_to(CHECKOUT)) + path.read_bytes())
    return digest.hexdigest()


def build(python: str, folder: Path, definitions: dict[str, object], targets: dict[str, str]) -> None:
    """Leaves the targets in an otherwise empty SITE. Each is given with the component that installs it."""
    definitions = definitions | {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": python,
        "nanobind_DIR": package_folder("nanobind") / "cmake",
    }
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    options = [f"-D{name}={value}" for name, value in definitions.items()]
    jobs = os.environ.get("JOBS", str(os.cpu_count()))
    shutil.rmtree(SITE, ignore_errors=True)
    for arguments in (
        ["-S", CHECKOUT, "-B", folder, "--log-level=WARNING", *generator, *options],
        ["--build", folder, "--target", *targets, "--parallel", jobs],
        *(["--install", folder, "--strip", "--component", part, "--prefix", SITE] for part in targets.values()),
    ):
        if subprocess.call(["cmake", *map(str, arguments)]) != 0:
            sys.exit("Fusee could not be built.")


def build_for_gpus_only() -> None:
    """Needs only a C++ compiler, CMake, nanobind and PyTorch, which has fmt's headers."""
    definitions = {"FUSEE_LLVM": "OFF", "FUSEE_CACHE": "OFF", "FUSEE_FMT_HEADERS": package_folder("torch") / "include"}
    build(sys.executable, CHECKOUT / "build" / "gpu-source", definitions, {"_native": "python"})


def add_python_files() -> None:
    """They are the checkout's, so that a bundle stays good while only Python changes."""
    shutil.copytree(CHECKOUT / "python" / "fusee", SITE / "fusee", dirs_exist_ok=True)
    metadata = SITE / "fusee-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: fusee\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch_dynamo_backends]\nfusee = fusee._dynamo.backend:backend\n")


def unpack() -> str | None:
    """Fills SITE from the bundle, or says why it cannot."""
    if not BUNDLE.exists():
        return f"there is no {BUNDLE.relative_to(CHECKOUT)}"
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir()
    if subprocess.call(["tar", "-xzf", BUNDLE, "-C", SITE]) != 0 or not (SITE / STAMP).exists():
        return "the bundle is damaged"
    if (SITE / STAMP).read_text() != sources_digest():
        return "the bundle was made from other sources"
    loading = subprocess.run(
        [sys.executable, "-c", "import _native"], cwd=SITE / "fusee", capture_output=True, text=True
    )
    if loading.returncode != 0:
        return f"the bundle does not load in this Python ({loading.stderr.strip().rpartition(chr(10))[2]})"
    return None


def pack(digest: str) -> None:
    (module,) = (SITE / "fusee").glob("_native*.so")
    # The other libraries that it needs are part of every Linux system.
    for line in subprocess.check_output(["ldd", module], text=True).splitlines():
        if line.strip().startswith(("libfmt", "libzip")):
            name, _, path, *_ = line.split()
            shutil.copy(path, module.with_name(name))
    (SITE / STAMP).write_text(digest)
    with tarfile.open(BUNDLE, "w:gz", compresslevel=6) as archive:
        archive.add(SITE, ".")
        archive.add(package_folder("cutlass_library") / "source" / "include", "cutlass_library/source/include")
    print(f"{BUNDLE.relative_to(CHECKOUT)}: {BUNDLE.stat().st_size / 2**20:.0f} MiB")


def main(python: str) -> None:
    path = shutil.which(python) or sys.exit(f"There is no {python}. Set GPU_PYTHON to a Python like the GPU machine's.")
    digest = sources_digest()
    # With the same compiler as `make build`, ccache has nearly everything.
    os.environ.setdefault("CXX", sysconfig.get_config_var("CXX"))
    targets = {"_native": "python", "fusee_command": "command"}
    build(path, CHECKOUT / "build" / "gpu-bundle", {"CMAKE_INSTALL_RPATH": "$ORIGIN/../fusee"}, targets)
    pack(digest)


if __name__ == "__main__":
    main(*sys.argv[1:])
