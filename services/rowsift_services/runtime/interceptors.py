"""What every call passes through: the token check, and the mapping from errors to status codes."""

import hmac
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf import duration_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from rowsift import errors
from rowsift._wire import ERROR_DOMAIN
from rowsift_services.runtime import failures
from rowsift_services.runtime.store import Store

_OPEN = "/grpc.health.v1.Health/"
_CODES = {
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AccessError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PreconditionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.NoRoomError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.CancelledError: grpc.StatusCode.CANCELLED,
}


class Guard(grpc.ServerInterceptor):
    """Closed by default: a method is open only if it belongs to the health service."""

    def __init__(self, store: Store, token: str | None) -> None:
        self._store = store
        self._expected = f"Bearer {token}".encode() if token else None

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith(_OPEN):
            return handler
        shape = "_".join(
            "stream" if many else "unary" for many in (handler.request_streaming, handler.response_streaming)
        )
        method = getattr(handler, shape)
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")

        def answer(request: Any, context: grpc.ServicerContext) -> Any:
            try:
                self._check(given)
                return method(request, context)
            except Exception as error:
                self._abort(context, error)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            responses = answer(request, context)
            try:
                yield from responses
            except Exception as error:
                self._abort(context, error)

        return handler._replace(**{shape: stream if handler.response_streaming else answer})

    def _check(self, given: str) -> None:
        if self._expected and not hmac.compare_digest(given.encode(), self._expected):
            raise errors.AccessError("The token is missing or wrong. Give the server's in --token or ROWSIFT_TOKEN.")

    def _abort(self, context: grpc.ServicerContext, cause: Exception) -> NoReturn:
        error = failures.explain(cause, self._store)
        status = status_pb2.Status(code=_CODES.get(type(error), grpc.StatusCode.INTERNAL).value[0], message=str(error))
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
        if isinstance(error, errors.BusyError):
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=duration_pb2.Duration(seconds=1)))
        context.abort_with_status(rpc_status.to_status(status))
