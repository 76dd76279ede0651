"""S3 endpoints on loopback: a real SeaweedFS, and a small one that misbehaves on request."""

import collections
import contextlib
import json
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import wait_until
from tests.support.tools import tool

KEY_ID, SECRET = "dummy-key-id", "dummy-secret"
_PACKET_BYTES = 64 << 10


def environment(port, secret=SECRET):
    """With these given, no client goes looking for a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def seaweedfs(folder, bucket):
    """Yield the port of its S3 endpoint."""
    weed = tool("weed")
    credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    actions = ["Admin", "Read", "Write", "List"]
    identity = {"name": "test", "credentials": credentials, "actions": actions}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: it.getsockname()[1] for name, it in zip(names, listeners, strict=True)}
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with open(folder / "weed.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def succeeds(method, path, *options):
        assert process.poll() is None, (folder / "weed.log").read_text()
        request = [
            *("curl", "-sf", "--noproxy", "*", "-X", method, "--user", f"{KEY_ID}:{SECRET}"),
            *("--aws-sigv4", "aws:amz:us-east-1:s3"),
            *("-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", *options),
            f"http://127.0.0.1:{ports['s3.port']}/{path}",
        ]
        return subprocess.run(request, capture_output=True, timeout=30).returncode == 0

    try:
        wait_until(lambda: succeeds("PUT", bucket), 90)
        # It makes buckets before it has a volume, and may fail a write until then.
        wait_until(lambda: succeeds("PUT", f"{bucket}/probe", "-d", "x" * _PACKET_BYTES), 90)
        assert succeeds("DELETE", f"{bucket}/probe")
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait(20)


class FaultyEndpoint(ThreadingHTTPServer):
    """Keeps objects in memory. `status` and `code` answer every request; `stalled` methods wait.

    It has no bulk delete, and refuses the plain one unless `may_delete`. With
    `bytes_per_s`, all downloads share a link of that speed.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.objects, self.requests = {}, collections.Counter()
        self.status, self.code, self.stalled, self.may_delete = None, "", set(), True
        self.bytes_per_s, self._link, self._link_free_at = None, threading.Lock(), 0.0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def wait_for_link(self, size_bytes):
        if self.bytes_per_s:
            with self._link:
                now = time.monotonic()
                sent_at = max(now, self._link_free_at) + size_bytes / self.bytes_per_s
                self._link_free_at = sent_at
            time.sleep(sent_at - now)

    def close(self):
        self.stalled = set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        endpoint = self.server
        endpoint.requests[self.command] += 1
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        wait_until(lambda: self.command not in endpoint.stalled, 600)
        if endpoint.status:  # real endpoints quote the request's credentials too
            text = f"<Error><Code>{endpoint.code}</Code>{self.headers['Authorization']}</Error>"
            status, body = endpoint.status, text.encode()
        elif self.command == "DELETE":
            status, body = 204 if endpoint.may_delete else 403, b""
            if endpoint.may_delete:
                endpoint.objects.pop(self.path, None)
        elif self.command == "PUT":
            status, body, endpoint.objects[self.path] = 200, b"", content
        else:
            status, body = (
                (200, endpoint.objects[self.path]) if self.path in endpoint.objects else (404, b"")
            )
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        if self.command != "HEAD":
            for start in range(0, len(body), _PACKET_BYTES):
                endpoint.wait_for_link(len(packet := body[start : start + _PACKET_BYTES]))
                self.wfile.write(packet)

    do_DELETE = do_HEAD = do_PUT = do_GET
