"""HTTP, for watching the server: health, status, metrics, and clearing with the secret."""

import contextlib
import hmac
import json
import socket
import socketserver
import threading
from collections.abc import Callable
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from kvshm.server.loop import Loop
from kvshm.server.service import Service
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import SECRET_BYTES, Key
from kvshm.transport.address import Address

T = TypeVar("T")

MAX_CONNECTIONS = 32
_TIMEOUT_S = 5.0
_ROUTES = "GET /healthcheck, GET /status, GET /metrics, POST /cache/clear"


class Web(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: Address, key: Key, loop: Loop, service: Service) -> None:
        self.key, self.service, self._loop = key, service, loop
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        numeric = address.resolve()[0]
        self.address_family = socket.AF_INET6 if numeric.is_ipv6 else socket.AF_INET
        try:
            super().__init__(tuple(numeric), _Handler)  # type: ignore[arg-type]
        except OSError as error:
            raise Error(
                f"cannot serve HTTP on port {address.port} of {address.host} ({error.strerror}); "
                "choose another --http-port, or turn HTTP off with --http-port 0"
            ) from None
        threading.Thread(target=self.serve_forever, name="kvshm-http", daemon=True).start()

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which otherwise polls
        self.shutdown()
        self.server_close()

    def on_loop(self, work: Callable[[], T]) -> T:
        """The index belongs to the loop's thread. So an answer also shows that the loop runs."""
        future: Future[T] = Future()
        self._loop.post(lambda: future.set_result(work()))
        return future.result(_TIMEOUT_S)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: Web
    timeout = _TIMEOUT_S

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the lines that people watch for."""

    def do_GET(self) -> None:
        web = self.server
        try:
            match self.command, self.path.partition("?")[0].rstrip("/"):
                case "GET", "/healthcheck":
                    self._send_json(200, web.on_loop(lambda: {"status": "healthy"}))
                case "GET", "/status":
                    self._send_json(200, web.on_loop(web.service.status))
                case "GET", "/metrics":
                    from kvshm.server import metrics  # late, to keep the server's start short

                    text = metrics.render(web.on_loop(web.service.status))
                    self._send(200, "text/plain; version=0.0.4; charset=utf-8", text)
                case "POST", "/cache/clear":
                    self._clear()
                case _:
                    self._send_json(404, {"error": f"the routes are {_ROUTES}"})
        except TimeoutError:
            self._send_json(503, {"error": "the server is busy or shutting down"})

    do_POST = do_GET

    def _clear(self) -> None:
        web = self.server
        scheme, _, given = self.headers.get("Authorization", "").strip().partition(" ")
        expected = web.key.secret.hex().encode()
        if scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().lower().encode(), expected
        ):
            return self._send_json(200, {"cleared_chunks": web.on_loop(web.service.clear)})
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
