"""An S3 server on loopback, behind a proxy that counts what passes and breaks it on request."""

import http.client
import json
import logging
import re
import threading
from contextlib import contextmanager, suppress
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import pytest

KEY, SECRET = "DUMMYKEY7QX", "dummy-secret-4f9"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict

    @property
    def is_listing(self):
        return self.method == "GET" and "list-type=2" in self.path

    @property
    def span(self):
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return range(int(found[1]), int(found[2]) + 1) if found else range(0)


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()
    cut: int | None = None  # the connection drops after this much of the body; at -1, before any reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(request)
        reply = self.server.answer(request, self.rfile.read(int(request.headers.get("content-length", 0))))
        self.close_connection = reply.cut is not None
        if reply.cut != -1:
            self.send_response_only(reply.status)
            for name, value in (*reply.headers, ("Content-Length", len(reply.body))):
                self.send_header(name, value)
            self.end_headers()
            self.server.sizes.append(len(reply.body[: reply.cut]))
            self.wfile.write(reply.body[: reply.cut])

    do_PUT = do_POST = do_DELETE = do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.requests, self.sizes = [], []

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(Server):
    """Set `meddle(request, forward)` to answer in the store's place, late or not at all."""

    meddle = None

    def __init__(self, port):
        super().__init__()
        self.port = port

    def answer(self, request, body):
        def forward():
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
            connection.request(request.method, request.path, body, request.headers)
            response = connection.getresponse()
            own = ("content-length", "connection", "transfer-encoding")
            headers = tuple(pair for pair in response.getheaders() if pair[0].lower() not in own)
            reply = Reply(response.status, response.read(), headers)
            connection.close()
            return reply

        return self.meddle(request, forward) if self.meddle else forward()


@contextmanager
def moto():
    """Yields the port, and a client that goes around any proxy."""
    boto3 = pytest.importorskip("boto3")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    session = boto3.Session(KEY, SECRET, region_name="us-east-1")
    try:
        yield port, session.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    finally:
        server.stop()


class Bucket:
    def __init__(self, client, name):
        self.client, self.name, self.url = client, name, f"s3://{name}"
        client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data, ACL="public-read")

    def fill(self, prefix, folder):
        for name, data in contents(folder).items():
            self.put(f"{prefix}/{name}".strip("/"), data)

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]


def contents(path):
    """The bytes of each file in a folder by its name there, or of one file under ''."""
    path = Path(path)
    if path.is_file():
        return {"": path.read_bytes()}
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


class _Files(Server):
    """Where the Hub redirects to. An address serves only the range that it was asked with, if there was one."""

    def answer(self, request, body):
        data, bound = self.signed.get(request.path, (None, None))
        if data is None or (bound and bound != request.span):
            return Reply(403)
        return Reply(206, data[request.span.start : request.span.stop])


class Hub(Server):
    """The three calls of the Hugging Face Hub that ckptbuild makes, for the private model `lab/model`."""

    def __init__(self):
        super().__init__()
        self.commits, self.revisions = {}, {}
        self.files = _Files()
        self.files.signed = {}

    def __exit__(self, *_):
        self.files.__exit__()
        super().__exit__()

    def commit(self, revision, files):
        commit = self.revisions[revision] = sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files

    def answer(self, request, body):
        if request.headers.get("authorization") != f"Bearer {SECRET}":
            return Reply(401, headers=(("X-Error-Code", "RepoNotFound"),))
        match [unquote(part) for part in urlsplit(request.path).path.split("/")[1:]]:
            case ["api", "models", "lab", "model", "revision", revision] if revision in self.revisions:
                return Reply(200, json.dumps({"id": "lab/model", "sha": self.revisions[revision]}).encode())
            case ["api", "models", "lab", "model", "tree", commit]:
                files = self.commits[commit]
                folders = {name.split("/")[0] for name in files if "/" in name}
                tree = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
                for name, data in files.items():
                    tree.append({"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()})
                return Reply(200, json.dumps(tree).encode())
            case ["lab", "model", "resolve", commit, "config.json"]:  # small files stay on the Hub
                return Reply(307, headers=(("Location", f"/api/resolve-cache/{commit}/config.json"),))
            case ["api", "resolve-cache", commit, name]:
                return Reply(200, self.commits[commit][name] if request.method == "GET" else b"")
            case ["lab", "model", "resolve", commit, *name]:
                address = f"/{uuid4()}"
                self.files.signed[address] = self.commits[commit]["/".join(name)], request.span
                return Reply(302, headers=(("Location", self.files.url + address),))
        return Reply(404, headers=(("X-Error-Code", "RevisionNotFound"),))
