"""A gRPC server with health, reflection and the guard, for any set of services."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rowsift._wire import SERVER_OPTIONS, is_local
from rowsift.errors import InputError
from rowsift_services.runtime.interceptors import Guard
from rowsift_services.runtime.runner import Runner

# Adds servicers to a server, and returns their full names.
Mount = Callable[[grpc.Server, Runner], list[str]]

# Each waiting client holds a thread in WatchJob.
_RPC_THREADS = 256


class Server:
    def __init__(self, mounts: Iterable[Mount], runner: Runner, listen: str, token: str | None) -> None:
        if not re.fullmatch(r"unix:.+|.+:\d+", listen):
            raise InputError(f"Cannot listen on {listen!r}. Give HOST:PORT, such as 127.0.0.1:7340.")
        if not token and not is_local(listen):
            raise InputError(
                f"{listen} can be reached from other machines, and there is no token. Set ROWSIFT_TOKEN, or listen on "
                "127.0.0.1."
            )
        guard = Guard(runner.store, token)
        self._server = grpc.server(ThreadPoolExecutor(_RPC_THREADS), interceptors=[guard], options=SERVER_OPTIONS)
        names = [name for mount in mounts for name in mount(self._server, runner)]
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        for name in ("", *names):
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        try:
            port = self._server.add_insecure_port(listen)
        except RuntimeError:
            raise InputError(
                f"Cannot listen on {listen}: it is in use or not this machine's. Choose another."
            ) from None
        self.address = listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"
        self._server.start()

    def stop(self, grace: float) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait()
