"""What `/metrics` shows."""

from typing import Any

import prometheus_client as prometheus
from starlette.responses import Response


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.in_hand = prometheus.Gauge("fusee_requests_in_hand", "Those that wait or run", registry=registry)
        self.requests = prometheus.Counter(
            "fusee_requests", "By their status, which is 499 if the client left", ["path", "status"], registry=registry
        )
        self.seconds = prometheus.Histogram("fusee_request_seconds", "Until the last byte", ["path"], registry=registry)
        self.batch_rows = prometheus.Summary("fusee_batch_rows", "The texts that share a batch", registry=registry)
        self._tokens = prometheus.Counter("fusee_tokens", "Read and written", ["model", "kind"], registry=registry)

    def count_tokens(self, model: str, usage: dict[str, int]) -> None:
        for kind in ("prompt", "completion"):
            if tokens := usage.get(f"{kind}_tokens"):
                self._tokens.labels(model, kind).inc(tokens)

    async def show(self, _: Any) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
