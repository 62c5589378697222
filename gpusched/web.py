"""The small HTTP server behind the dashboard and the metrics."""

import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from gpusched.config import host_and_port
from gpusched.errors import Unavailable

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Page(NamedTuple):
    status: HTTPStatus
    body: bytes
    kind: str = "text/plain"


class _Handler(BaseHTTPRequestHandler):
    server: "WebServer"
    timeout = 10

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        page = self.server.answer(self.path.partition("?")[0])
        with contextlib.suppress(ConnectionError):
            self.send_response(page.status)
            for header in (_HEADERS | {"Content-Type": f"{page.kind}; charset=utf-8"}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(page.body * (self.command == "GET"))

    def log_message(self, *_: Any) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    def __init__(self, address: str, answer: Callable[[str], Page]) -> None:
        self.answer = answer
        self.address_family = socket.AF_INET6 if "[" in address else socket.AF_INET
        try:
            super().__init__(host_and_port(address), _Handler)
        except OSError as error:
            raise Unavailable(f"gpusched cannot listen at {address}: {error.strerror}.") from None

    def serve(self) -> None:
        self.serve_forever(poll_interval=3600)
