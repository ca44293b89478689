"""A web server for one folder, on this machine only, that counts its bytes and can fail."""

import contextlib
import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        server = self.server
        if server.token and self.headers["Authorization"] != server.token:
            return self.send_error(401)
        if server.fault == "refuse":
            return self.send_error(503)
        return super().send_head()

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not span or server.fault in ("refuse", "no ranges"):
            return super().do_GET()
        with path.open("rb") as file:
            file.seek(int(span[1]))
            data = file.read(int(span[2]) + 1 - int(span[1]))
        with server.lock:
            server.sent += len(data)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data[: len(data) // 2] if server.fault == "hang up" else data)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    fault = token = None
    sent = 0
    lock = threading.Lock()

    def handle_error(self, *_):
        """A client may hang up once it has seen the headers."""


@contextlib.contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
