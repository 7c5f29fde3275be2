"""One server on loopback that is both the model and every observer's collector."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.observers import traffic


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 2**20  # a reply goes in one write, so that the caller's reads do not depend on timing

    def handle(self):
        with contextlib.suppress(ConnectionResetError):  # the SDK hangs up at `[DONE]`
            super().handle()

    def do_GET(self):
        """Logfire asks whose its token is."""
        self._answer(json.dumps({"project_name": "benchmark", "project_url": "http://127.0.0.1"}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/chat/completions"):
            return self._stream(traffic.reply(body))
        is_compressed = self.headers["Content-Encoding"] == "gzip"
        self.server.collected.update(traffic.marks_in(gzip.decompress(body) if is_compressed else body))
        return self._answer(b"")

    def _answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, frames):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("X-Request-Id", "req_5f1c0b7e9d3a4c68b2e07a1d94c3f856")
        self.send_header("Openai-Processing-Ms", "212")
        for kind in ("requests", "tokens"):
            for name, value in (("Limit", "10000"), ("Remaining", "9999"), ("Reset", "6ms")):
                self.send_header(f"X-Ratelimit-{name}-{kind}", value)
        self.end_headers()
        self.wfile.writelines(b"%x\r\n%b\r\n" % (len(frame), frame) for frame in (*frames, b""))

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.collected = set()
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
