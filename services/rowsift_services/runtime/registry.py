"""Finds plug-ins by their entry points. Rowsift's own methods and variant types come the same way."""

from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from rowsift.errors import InputError
from rowsift_services.runtime import rpc, sources

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, group: str, noun: str, base: type[T]) -> None:
        self._group, self._noun, self._base = group, noun, base
        self._loaded: dict[str, type[T]] = {}

    def names(self) -> list[str]:
        return sorted(entry_points(group=self._group).names)

    def load(self, name: str) -> type[T]:
        if name not in self._loaded:
            self._loaded[name] = self._import(name)
        return self._loaded[name]

    def _import(self, name: str) -> type[T]:
        points = {point.value: point for point in entry_points(group=self._group, name=name)}
        if not points:
            known = self.names()
            raise InputError(
                f"There is no {self._noun} {name!r}.{rpc.did_you_mean(name, known)} Choose from {', '.join(known)}."
            )
        if len(points) > 1:
            raise InputError(f"The {self._noun} {name!r} is installed twice, as {' and '.join(points)}. Uninstall one.")
        (point,) = points.values()
        try:
            kind = point.load()
        except Exception as error:
            raise InputError(
                f"The plug-in {name!r} ({point.value}) does not load: {error!r}. Mend or remove it."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, self._base)):
            raise InputError(
                f"The plug-in {name!r} ({point.value}) is not a subclass of {self._base.__name__}. Mend or remove it."
            )
        # The source is read as it is imported, so that a later edit cannot lend its digest to the old code.
        version(kind)
        return kind


def version(kind: Any) -> str:
    """A plug-in's covers its whole package, since it may keep its logic in any file of it."""
    package = kind.__module__.partition(".")[0]
    return kind.version if package == "rowsift_services" else f"{kind.version}+{sources.digest(package)}"
