"""The benchmark's processes. One that fails says why, and is left out from then on."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

from bench.files import CACHE
from bench.gpu.settings import Settings
from bench.process import ProcessError, Worker

Json = dict[str, Any]


@dataclass
class Member:
    name: str
    worker: Worker
    result: Json = field(default_factory=dict)
    is_alive: bool = True

    def ask(self, request: str, **arguments: Any) -> Json | None:
        if not self.is_alive:
            return None
        try:
            return self.worker.ask(request, **arguments)
        except ProcessError as error:
            self.is_alive = False
            self.result["failure"] = f"its process ended in '{request}'"
            print(f"{self.name} FAILED in '{request}': {error}")
            return None

    def update(self, request: str, **arguments: Any) -> bool:
        """Adds the answer to the result."""
        self.result.update(self.ask(request, **arguments) or {})
        return self.is_alive


class Crew:
    def __init__(self, settings: Settings, patience: float, cleanup: ExitStack) -> None:
        self._settings = settings
        self._patience = patience
        self._cleanup = cleanup
        self.members: list[Member] = []

    def hire(self, module: str, *arguments: str) -> Member:
        """Starts a process, with every cache of compiled code empty."""
        name = ".".join(arguments)
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        caches = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEE_CACHE_DIR", "POCL_CACHE_DIR"]
        environment = {"TMPDIR": scratch, "CUDA_CACHE_DISABLE": "1"} | {each: f"{scratch}/{each}" for each in caches}
        (CACHE / "gpu").mkdir(parents=True, exist_ok=True)
        command = [json.dumps(asdict(self._settings)), *arguments]
        worker = Worker(f"bench.gpu.{module}", command, environment, CACHE / "gpu" / f"{name}.log", self._patience)
        self._cleanup.callback(worker.close)
        self.members.append(Member(name, worker))
        return self.members[-1]

    def update(self, request: str, members: list[Member], jobs: int) -> None:
        pool = ThreadPoolExecutor(jobs)
        try:
            list(pool.map(lambda member: member.update(request), members))
        finally:
            # After an interrupt, the threads end only when their processes are killed.
            pool.shutdown(wait=False, cancel_futures=True)
