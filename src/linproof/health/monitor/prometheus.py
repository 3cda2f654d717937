"""Metrics in Prometheus's text format, and the HTTP server for /metrics."""

import math
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from types import SimpleNamespace

from prometheus_client import Metric as Family
from prometheus_client import generate_latest

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.text import escaped
from linproof.health.monitor import rdma
from linproof.health.monitor.metrics import is_fault
from linproof.health.monitor.points import Metric, Point, host_labels

DEFAULT_ADDRESS = "127.0.0.1:9400"
_TIME = Metric("linproof_sample_timestamp_seconds", "gauge", "When the latest sample was taken.")
_INTERVAL = Metric("linproof_sample_interval_seconds", "gauge", "How often a sample is due.")
_STALE = Metric("linproof_sample_stale", "gauge", "1 if a sample is overdue; the GPUs' readings are then left out.")
# How late a sample may be. Without persistence mode, the driver takes seconds to start.
_GRACE_SECONDS = 10


def exposition(points: Iterable[Point]) -> bytes:
    families: dict[Metric, Family] = {}
    for metric, labels, value in points:
        family = families.setdefault(metric, Family(metric.name.removesuffix("_total"), metric.help, metric.kind))
        family.add_sample(metric.name, {name: escaped(label) for name, label in labels.items()}, value)
    text: bytes = generate_latest(SimpleNamespace(collect=families.values))
    # The library ends a counter's name in _total, and dcgm-exporter does not.
    return re.sub(rb"(?m)^(# (?:HELP|TYPE) DCGM_\w+)_total ", rb"\1 ", text)


class LatestSample:
    """The text of the latest sample. A scrape only reads it, and so never waits for the driver."""

    def __init__(self, interval: float, driver_timeout: float) -> None:
        self._interval, self._driver_timeout = interval, driver_timeout
        # Each text with the monotonic time until which it is served.
        self._texts = [(self._sample_metrics(time.time(), stale=True), math.inf)]

    def _sample_metrics(self, taken: float, *, stale: bool) -> bytes:
        host = host_labels(socket.gethostname())
        values = ((_TIME, taken), (_INTERVAL, self._interval), (_STALE, stale))
        return exposition(Point(metric, host, value) for metric, value in values)

    def update(self, points: list[Point], age: float) -> None:
        """Store a sample that began `age` seconds ago. One stuck GPU delays the readings of the others."""
        taken = time.time() - age
        # A stale sample keeps its faults, or their alerts would switch on and off.
        stale = self._sample_metrics(taken, stale=True) + exposition(filter(is_fault, points))
        ports = exposition(point for point in points if point.metric.name.startswith(rdma.PREFIX))
        until = time.monotonic() + self._interval + min(_GRACE_SECONDS, 2 * self._interval)
        self._texts = [
            (self._sample_metrics(taken, stale=False) + exposition(points), until),
            # A GPU driver that hangs delays the next sample by its timeout, which must not hide the ports.
            (stale + ports, until + self._driver_timeout + rdma.READING_SECONDS),
            (stale, math.inf),
        ]

    def text(self) -> bytes:
        return next(text for text, until in self._texts if time.monotonic() < until)


def parse_address(flag: str, text: str) -> tuple[str, int]:
    """Return the host and port of `[HOST:]PORT`. The default host is the loopback address."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]:|([\w.-]{0,253}):)?([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise bad_usage(flag, f"{text[:60]!r} is not an address.", "Write 9400, 0.0.0.0:9400 or [::]:9400.")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def serve(host: str, port: int, text: Callable[[], bytes]) -> int:
    """Serve `text()` from a background thread. Return the port, which the system picks if `port` is 0."""

    class Handler(BaseHTTPRequestHandler):
        # A silent client must not hold its thread forever.
        timeout = 10

        def do_GET(self) -> None:
            if self.path.partition("?")[0] not in ("/", "/metrics"):
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            body = text()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 64

        def handle_error(self, request: object, client_address: object) -> None:
            """Ignore a client that disconnects."""

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:
        evidence = f"It cannot be listened on: {getattr(error, 'strerror', error)}."
        fix = "If dcgm-exporter has the port, stop it. Or give another address with --listen."
        raise LinproofError(Finding("listen-failed", "fail", f"{host}:{port}", evidence, fix)) from None
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    return int(server.server_address[1])
