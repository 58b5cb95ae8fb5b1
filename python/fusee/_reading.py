"""Follows a model's code while it is traced, to learn which files and which globals it depends on."""

import contextlib
import hashlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusee._snapshot import Snapshot, is_trusted


@dataclass
class Reading:
    # The name of a module and some of its globals, in the order in which they were met.
    reads: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    # A digest of each.
    files: dict[str, str | None] = field(default_factory=dict)
    # Namespaces that `sys.modules` does not lead to, and so no other process can find.
    unnamed: dict[str, dict[str, Any]] = field(default_factory=dict)

    def extend(self, snapshot: Snapshot) -> None:
        for module, names in self.reads:
            snapshot.add_globals(self.unnamed.get(module) or getattr(sys.modules.get(module), "__dict__", {}), names)

    def edited_file(self) -> str | None:
        return next((name for name, digest in self.files.items() if digest_of(name) != digest), None)

    @contextlib.contextmanager
    def following(self, snapshot: Snapshot) -> Iterator[None]:
        """Adds each function's globals to the snapshot before the function first runs."""
        seen: dict[int, types.CodeType] = {}
        importing: list[types.FrameType] = []

        def until_imported(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "return":
                importing.pop()
            return until_imported

        def on_call(frame: types.FrameType, *_: Any) -> Any:
            code = frame.f_code
            if id(code) in seen or importing:
                return None
            if code.co_name == "_find_and_load":
                importing.append(frame)
                return until_imported
            seen[id(code)] = code
            if not is_trusted(frame.f_globals.get("__name__")):
                self._note(snapshot, frame.f_globals, code.co_names)
                if code.co_filename not in self.files:
                    self.files[code.co_filename] = digest_of(code.co_filename)
            return None

        outer = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _note(self, snapshot: Snapshot, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """Also looks the names up in the modules that they lead to, as in `settings.SCALE`."""
        namespaces = [namespace]
        for each in namespaces:
            module = str(each.get("__name__"))
            if getattr(sys.modules.get(module), "__dict__", None) is not each:
                module = f"{module} {id(each)}"
                self.unnamed[module] = each
            present = tuple(name for name in names if name in each)
            self.reads.append((module, present))
            snapshot.add_globals(each, present)
            for value in map(each.get, present):
                is_module = isinstance(value, types.ModuleType) and not is_trusted(value.__name__)
                if is_module and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))


def digest_of(file: str) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:  # Code that was typed, or generated. Its functions' own digests stand for it.
        return None
