"""A web server for one folder, on this machine only, that counts its bytes and can fail."""

import contextlib
import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.data.helpers import PATIENCE


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def end_headers(self):
        for name, value in self.extra_headers.items():
            self.send_header(name, value)
        super().end_headers()

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        self.extra_headers = {}
        with server.lock:
            fault = server.fault(self)
        if fault == "stall":
            server.released.wait(PATIENCE)
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "disconnect":
            return None
        if self.command == "HEAD":
            return super().do_HEAD()
        if not path.is_file() or fault == "no ranges":
            return super().do_GET()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        data = path.read_bytes()[slice(int(span[1]), int(span[2]) + 1) if span else slice(None)]
        with server.lock:
            server.sent += len(data)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data[: len(data) // 2] if fault == "hang up" else data)

    do_HEAD = do_GET


class _Server(ThreadingHTTPServer):
    """Its `fault(request)` returns None, a status, or the name of a way to misbehave."""

    request_queue_size = 64
    sent = 0
    lock = threading.Lock()

    def fault(self, request):
        return None

    def handle_error(self, *_):
        """A client may hang up once it has seen the headers."""


@contextlib.contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.url, server.released = f"http://127.0.0.1:{server.server_port}", threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
            thread.join()
