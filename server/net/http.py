"""HTTP, for watching the server: health, status, metrics, and clearing with the secret."""

import contextlib
import hmac
import json
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from kvshm.server.net.control_socket import is_in_reserve
from kvshm.server.net.loop import Loop
from kvshm.server.service import Service
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error, bare
from kvshm.shm_layout.key import SECRET_BYTES, KeySegment
from kvshm.transport.client.channel import expect
from kvshm.transport.lane import start_thread
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Answer, Clear, Done

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CONNECTIONS = 32
_MAX_IN_RESERVE = 4
_TIMEOUT_S = 5.0
_CLEAR_TIMEOUT_S = 600.0
_ACCEPT_PAUSE_S = 0.02
_ROUTES = "GET /healthcheck, GET /status, GET /metrics, POST /cache/clear"


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves each connection on a thread of its own, which asks the loop for the answer.

    The number of connections is bounded. At the bound it hangs up on one that has sent no request,
    so that idle connections cannot keep a health check out.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    key: KeySegment
    service: Service

    def __init__(self, address: Address, loop: Loop) -> None:
        """Take the port. Connections wait until `serving`."""
        self._loop = loop
        self._has_asked: dict[socket.socket, bool] = {}  # the open connections, oldest first
        self._lock = threading.Lock()
        numeric = address.resolve()[0]
        self.address_family = socket.AF_INET6 if numeric.is_ipv6 else socket.AF_INET
        try:
            super().__init__(tuple(numeric), _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise Error(
                f"cannot serve HTTP on port {address.port} of {address.host} ({error.strerror}); "
                "choose another --http-port, or turn HTTP off with --http-port 0"
            ) from None

    @contextlib.contextmanager
    def serving(self, key: KeySegment, service: Service) -> Iterator[None]:
        self.key, self.service = key, service
        start_thread("http", self.serve_forever)
        try:
            yield
        finally:
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which otherwise polls
            self.shutdown()

    def on_loop(self, work: Callable[[], T]) -> T:
        """Run `work` on the loop's thread, and wait for its result. That also shows that the loop
        runs.
        """
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Error as error:
                future.set_exception(bare(error))

        self._loop.post(run)
        if refusal := future.exception(_TIMEOUT_S):
            raise bare(refusal)
        return future.result()

    def health(self) -> dict[str, str]:
        self._loop.control.check()
        self.service.sessions.check_open()
        return {"status": "healthy"}

    def clear(self) -> int:
        """Empty L1, as a `Clear` request would, and return the number of chunks."""
        answer: Future[Answer] = Future()
        self._loop.post(lambda: self.service.handle(0, Clear(), answer.set_result))
        return expect(answer.result(_CLEAR_TIMEOUT_S), Done).chunks

    def note_request(self, connection: socket.socket) -> None:
        """Mark a connection as having sent its request, which keeps it from being dropped."""
        with self._lock:
            if connection in self._has_asked:
                self._has_asked[connection] = True

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:  # out of descriptors, and the caller would try again at once
            self._drop_a_silent_one()
            time.sleep(_ACCEPT_PAUSE_S)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        most = _MAX_IN_RESERVE if is_in_reserve(request.fileno()) else MAX_CONNECTIONS
        while len(self._has_asked) >= most:
            if not self._drop_a_silent_one():
                return False
        with self._lock:
            self._has_asked[request] = False
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._has_asked.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("an HTTP request failed unexpectedly")

    def _drop_a_silent_one(self) -> bool:
        """Hang up on the oldest connection that has sent no whole request, if there is one."""
        with self._lock:
            silent = next((each for each, asked in self._has_asked.items() if not asked), None)
            if silent:
                del self._has_asked[silent]
                with contextlib.suppress(OSError):
                    silent.shutdown(socket.SHUT_RDWR)
        return bool(silent)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = _TIMEOUT_S

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the lines that people watch for."""

    def do_GET(self) -> None:
        web = self.server
        web.note_request(self.connection)
        try:
            match self.command, self.path.partition("?")[0].rstrip("/"):
                case "GET", "/healthcheck":
                    self._send_json(200, web.on_loop(web.health))
                case "GET", "/status":
                    self._send_json(200, web.on_loop(web.service.status))
                case "GET", "/metrics":
                    from kvshm.server.status import (
                        metrics,  # late, to keep the server's start short
                    )

                    text = metrics.render(web.on_loop(web.service.status))
                    self._send(200, "text/plain; version=0.0.4; charset=utf-8", text)
                case "POST", "/cache/clear":
                    self._clear()
                case _:
                    self._send_json(404, {"error": f"the routes are {_ROUTES}"})
        except TimeoutError:
            self._send_json(503, {"error": "the server is busy or shutting down"})
        except Error as error:
            self._send_json(503, {"error": str(error)})

    do_POST = do_GET

    def _clear(self) -> None:
        web = self.server
        scheme, _, given = self.headers.get("Authorization", "").strip().partition(" ")
        expected = web.key.secret.hex().encode()
        if scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().lower().encode(), expected
        ):
            return self._send_json(200, {"cleared_chunks": web.clear()})
        path = segment.DIRECTORY / segment.name_of(web.key.epoch, "key")
        read = f"od -An -v -tx1 -w{SECRET_BYTES} -j{segment.FIELDS_OFFSET} -N{SECRET_BYTES} {path}"
        error = "run `kvshm clear`, or send `Authorization: Bearer SECRET`"
        self._send_json(403, {"error": error, "secret_command": f"{read} | tr -d ' '"})

    def _send_json(self, code: int, body: object) -> None:
        self._send(code, "application/json", json.dumps(body).encode() + b"\n")

    def _send(self, code: int, content_type: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
