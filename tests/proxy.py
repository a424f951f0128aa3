"""A loopback proxy in front of an S3 server that counts requests, and delays or breaks them."""

import http.client
import re
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import servers

CODES = {
    403: "AccessDenied",
    409: "ConditionalRequestConflict",
    412: "PreconditionFailed",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
}
REFUSED_DELETE = (
    b"<DeleteResult><Error><Key>key</Key><Code>AccessDenied</Code><Message>Access Denied</Message>"
    b"</Error></DeleteResult>"
)


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` returns None, an HTTP status, "reset", "lose reply", "refuse",
    "drip" (a reply that takes a second or more) or "stall" (one that stops halfway).

    `condition(header, value)` says what a store does with the condition of a PUT: None to honour
    it, an HTTP status, or "ignore".
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target, latency, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.target, self.latency = target.removeprefix("http://"), latency
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda method, path: None
        self.condition = lambda header, value: None
        self.logins = set()

    def handle_error(self, request, client_address):
        """Clients hang up when they are killed, and that is expected."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        """Stay silent."""

    def _reply(self, status, headers, body, fault=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault == "drip":
            for tenth in range(10):
                time.sleep(0.15)
                self.wfile.write(body[tenth * len(body) // 10 : (tenth + 1) * len(body) // 10])
        else:
            self.wfile.write(body[: len(body) // 2] if fault == "stall" else body)

    def _put_regardless(self, body):
        """A new request, since the condition is part of the old one's signature."""
        bucket, _, key = self.path[1:].partition("/")
        client = servers.s3_client(f"http://{self.server.target}")
        self._reply(
            200, [("ETag", client.put_object(Bucket=bucket, Key=key, Body=body)["ETag"])], b""
        )

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.server.logins.update(re.findall(r"Credential=([^/]+)", str(self.headers)))
        for header in ("If-Match", "If-None-Match"):
            if self.command == "PUT" and header in self.headers:
                fault = fault or self.server.condition(header, self.headers[header])
        time.sleep(self.server.latency)
        if isinstance(fault, int):
            return self._reply(fault, [], f"<Error><Code>{CODES[fault]}</Code></Error>".encode())
        if fault == "ignore":
            return self._put_regardless(body)
        if fault == "refuse":
            return self._reply(200, [], REFUSED_DELETE)
        if fault == "reset":
            return self._reset()
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            reply = response.status, response.getheaders(), response.read()
        return self._reset() if fault == "lose reply" else self._reply(*reply, fault)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _forward


@contextmanager
def proxy(target, latency=0.0, tls=None):
    with Proxy(target, latency, tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
