"""Stands in for a Service's address: each connection goes to one of its backends. Connections can be cut."""

import itertools
import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, backends):
        self._backends, self._turn, self._open = backends, itertools.count(), set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Returns how many were open."""
        pairs = list(self._open)
        for end in itertools.chain(*pairs):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        return len(pairs)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, near):
        with near, suppress(OSError):
            if backends := self._backends():
                with socket.create_connection(backends[next(self._turn) % len(backends)]) as far:
                    self._open.add((near, far))
                    back = threading.Thread(target=_pump, args=(far, near), daemon=True)
                    back.start()
                    _pump(near, far)
                    back.join()
                    self._open.remove((near, far))


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            sink.sendall(data)
    for end in (source, sink):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
