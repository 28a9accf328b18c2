"""An HTTP proxy on loopback that stands before an object store, and misbehaves on request."""

import http.client
import http.server
import socket
import struct
import threading
import time

ERRORS = {409: "ConditionalRequestConflict", 400: "RequestTimeout", 503: "SlowDown"}


class S3Proxy(http.server.ThreadingHTTPServer):
    """`faults` is a list of (a pattern for "METHOD path", what to do), each of which acts once."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.endpoint = target, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = [], []
        self.rewrite = lambda request, reply: reply
        # Bytes a second, each way, for all connections together.
        self.rate = None
        self.lock, self.link = threading.Lock(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def fault_for(self, request):
        with self.lock:
            self.requests.append(request)
            for at, (pattern, fault) in enumerate(self.faults):
                if pattern.search(request):
                    del self.faults[at]
                    return fault

    def pieces(self, size):
        for start in range(0, size, 1 << 16):
            end = min(start + (1 << 16), size)
            if self.rate:
                with self.link:
                    time.sleep((end - start) / self.rate)
            yield start, end


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        request = f"{self.command} {self.path}"
        fault = self.server.fault_for(request)
        pieces = self.server.pieces(int(self.headers.get("Content-Length", 0)))
        body = b"".join(self.rfile.read(end - start) for start, end in pieces)
        if fault == "reset":
            return self.reset()
        if fault == "silence":
            self.close_connection = True
            return self.rfile.read(1)
        if fault in ERRORS:
            body = f"<Error><Code>{ERRORS[fault]}</Code></Error>".encode()
            return self.reply(fault, [("Content-Length", len(body))], body)
        store = http.client.HTTPConnection(self.server.target)
        store.request(self.command, self.path, body, dict(self.headers))
        reply = store.getresponse()
        body = self.server.rewrite(request, reply.read())
        store.close()
        if fault == "lost reply":
            return self.reset()
        headers = [it for it in reply.getheaders() if it[0] != "Transfer-Encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(body)))
        self.reply(reply.status, headers, body[: len(body) // 2] if fault == "cut reply" else body)
        if fault == "cut reply":
            self.reset()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        for start, end in self.server.pieces(len(body)):
            self.wfile.write(body[start:end])

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        self.close_connection = True
