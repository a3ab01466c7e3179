"""What S3 does only now and then, from a server that does it on demand: slow answers, silence and conflicts."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from obstore.store import S3Store

from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.store import buckets
from rowsift_services.runtime.store.buckets import Bucket


class OneObject(BaseHTTPRequestHandler):
    """An S3 server that holds at most one object, and answers as its settings say."""

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.conflicts:
            self.server.conflicts -= 1
            self._answer(409, b"<Error><Code>ConditionalRequestConflict</Code></Error>")
        elif self.server.data is not None:
            self._answer(412, b"<Error><Code>PreconditionFailed</Code></Error>")
        else:
            self.server.data = data
            self._answer(200, b"")

    def do_GET(self):
        data = self.server.data
        if data is None:
            self._answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.server.ranges.append(first)
            self._answer(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
        else:
            self._answer(200, data)

    do_HEAD = do_GET

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": '"1"', **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) if self.command != "HEAD" else 0, 100):
            time.sleep(self.server.pause_seconds)
            self.wfile.write(body[start : start + 100])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """The server, for buckets whose time limits of a minute last a second, and which do not repeat a failure."""

    def open_in_haste(url, *, client_options, retry_config):
        options = {name: "1s" if value == "60s" else value for name, value in client_options.items()}
        return S3Store.from_url(url, client_options=options, retry_config={"max_retries": 0})

    monkeypatch.setattr(buckets, "S3Store", SimpleNamespace(from_url=open_in_haste))
    monkeypatch.setattr(buckets, "_FIRST_OUTAGE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), OneObject) as running:
        running.data, running.conflicts, running.pause_seconds, running.ranges = None, 0, 0, []
        running.handle_error = lambda *_: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        yield running
        running.shutdown()


def test_a_steady_read_may_last_longer_than_the_time_limit(server):
    server.data, server.pause_seconds = os.urandom(3000), 0.05
    assert Bucket("s3://rowsift").get("record") == server.data


def test_a_silent_server_is_an_outage(server):
    server.data, server.pause_seconds = b"record", 5
    with pytest.raises(Interrupted, match="does not answer"):
        Bucket("s3://rowsift").get("record")


def test_a_large_record_is_read_in_ranges(server, monkeypatch):
    monkeypatch.setattr(buckets, "_PART_BYTES", 100)
    monkeypatch.setattr(buckets, "_WHOLE_BYTES", 200)
    server.data = os.urandom(450)
    assert Bucket("s3://rowsift").get("record") == server.data
    assert sorted(server.ranges) == [0, 100, 200, 300, 400]


def test_a_conflict_is_tried_again_and_never_taken_for_an_existing_record(server, monkeypatch):
    server.conflicts = 1000
    with pytest.raises(Interrupted, match="conflict for record"):
        Bucket("s3://rowsift").create("record", b"first")

    monkeypatch.setattr(buckets, "_FIRST_OUTAGE_SECONDS", 30)
    bucket = Bucket("s3://rowsift")
    server.conflicts = 3
    assert bucket.create("record", b"first")
    for server.conflicts in (0, 1):
        assert not bucket.create("record", b"second")
    assert bucket.get("record") == b"first"
