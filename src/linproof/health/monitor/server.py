"""Serving /metrics."""

import re
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding

DEFAULT_ADDRESS = "127.0.0.1:9400"


def parse_address(text: str) -> tuple[str, int]:
    """A port alone is on loopback."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]:|([\w.-]{0,253}):)?([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise bad_usage("--listen", f"{text[:60]!r} is not an address.", "Write 9400, 0.0.0.0:9400 or [::]:9400.")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def serve(host: str, port: int, text: Callable[[], bytes]) -> int:
    """In the background. Gives the port, which the system picks for 0."""

    class Handler(BaseHTTPRequestHandler):
        # A client that says nothing must not hold its thread for ever.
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
            """A client that hangs up is no news."""

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:
        evidence = f"It cannot be listened on: {getattr(error, 'strerror', error)}."
        fix = "If dcgm-exporter has the port, stop it. Or give another address with --listen."
        raise LinproofError(Finding("listen-failed", "fail", f"{host}:{port}", evidence, fix)) from None
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    return int(server.server_address[1])
