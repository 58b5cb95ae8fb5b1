"""Times `fusee serve` from its spawn to its first answer, and takes its peak of memory under load."""

import statistics
import time
from pathlib import Path
from typing import Any

from bench.language import models
from bench.quality import corpus
from bench.serving import embedding
from bench.serving.servers import FUSEE, built, started


def _measure(path: Path, route: str, bodies: list[dict[str, Any]]) -> tuple[float, float]:
    spawned = time.perf_counter()
    with started("fusee", FUSEE, "serve", path) as server:
        server.post_all(route, bodies[:1])
        seconds = time.perf_counter() - spawned
        server.post_all(route, bodies)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def run(_: int, rounds: int) -> None:
    texts = corpus.passages()[:512]
    chats = [{"messages": [{"role": "user", "content": text}], "max_tokens": 32} for text in texts[:32]]
    print(f"\n{'From the spawn':<28}{'first answer, s':>18}{'peak, MB':>10}")
    for label, path, route, bodies in (
        ("MiniLM int8", built(embedding.CHECKPOINT, "int8"), "/v1/embeddings", [{"input": text} for text in texts]),
        ("SmolLM2-135M int4", built(models.CHECKPOINT, "int4"), "/v1/chat/completions", chats),
    ):
        seconds, megabytes = zip(*(_measure(path, route, bodies) for _ in range(rounds)), strict=True)
        print(f"  {label:<26}{statistics.median(seconds):>18.2f}{max(megabytes):>10.0f}")
