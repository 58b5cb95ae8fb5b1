"""Keeps plans on disk, so that a warm start neither traces nor compiles."""

import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusee import _native
from fusee._core.devices import open_device
from fusee._core.internals import OpOverload, operator_name, overload_name, schema_of
from fusee._core.internals.distributed import ranks_of_groups
from fusee._core.options import Options
from fusee._direct.arguments import Arguments, DynamicDims
from fusee._direct.bytecode import digest_of_code
from fusee._direct.plan import Plan
from fusee._direct.witness import Witness
from fusee._execute.compiled_program import HOST_VERSION

# One model and kind of call may have several plans, each for other sizes.
_MOST_PLANS = 16


class PlanCache:
    """`arguments` leave open each size that may turn out to vary."""

    def __init__(self, witness: Witness, arguments: Arguments, dynamic_dims: DynamicDims, options: Options) -> None:
        snapshot, reading = witness.snapshot, witness.reading
        tensors = [
            *snapshot.tensors.values(),
            *(x.value for x in arguments.leaves if isinstance(x.value, torch.Tensor)),
        ]
        place = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        device = open_device(options.device, place)
        description = snapshot.description
        subject = [description["model"], description.get("model.__self__"), list(arguments.description)]
        self._target = device.target if device else None
        self._fixed_key = [
            ("trace", repr(subject)),
            ("the model's configuration", ascii(description)),
            ("the code that ran", repr(sorted(set(map(digest_of_code, reading.codes))))),
            ("the source files", repr(sorted(filter(None, map(_digest_of, reading.files))))),
            ("the arguments", ascii((arguments.description, dynamic_dims.given))),
            ("the options", ascii(options)),
            ("PyTorch's version", HOST_VERSION + sys.version),
            ("PyTorch's settings", _settings()),
            ("the rank and its groups", _place_among_ranks()),
            ("Fusee's Python files", _own_files()),
        ]
        self._stored: list[bytes] = []

    def _key(self) -> list[tuple[str, str]]:
        """The device's part covers its tuned schedules, which a compile may add to."""
        return [*self._fixed_key, ("the device", _native.CompileOptions({}, self._target).describe_target())]

    def plans(self) -> Iterator[Plan]:
        """The latest first."""
        entry = _native.load_from_cache(self._key())
        self._stored = pickle.loads(entry) if entry else []
        for stored in self._stored:
            try:
                yield pickle.loads(stored)
            except (AttributeError, ImportError) as error:
                _native.log(f"cache miss for the trace: it names something that is gone: {error}")

    def store(self, plan: Plan) -> None:
        try:
            self._stored.insert(0, _pickled(plan))
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            return _native.log(f"the trace is not cached: {error}")
        _native.store_in_cache(self._key(), pickle.dumps(self._stored[:_MOST_PLANS]))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _operator, (value.namespace, operator_name(value), overload_name(value), str(schema_of(value)))
        return NotImplemented


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _operator(namespace: str, name: str, overload: str, schema: str) -> OpOverload:
    found = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    if str(schema_of(found)) != schema:
        raise AttributeError(f"the schema {schema}")
    return found


def _settings() -> str:
    """Those that decide which operators PyTorch's own code calls."""
    cuda = torch.backends.cuda
    attention = (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )
    backends = torch.backends
    return repr((attention, backends.cudnn.enabled, backends.mkldnn.enabled, backends.cpu.get_cpu_capability()))


def _place_among_ranks() -> str:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return ""
    groups = ranks_of_groups()
    own = {group.group_name: ranks for group, ranks in groups.items() if not isinstance(group, int)}
    return repr((torch.distributed.get_rank(), own))


@functools.cache
def _own_files() -> str:
    return repr([_digest_of(str(file)) for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def _digest_of(file: str) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:  # Code that was typed, or generated.
        return None
