"""What the jobs share that may need to know a row's tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from rowsift_services.data.tables import Entry
from rowsift_services.modeling.settings import Encoding
from rowsift_services.runtime import models
from rowsift_services.runtime.tasks import Spec, Task

if TYPE_CHECKING:
    from rowsift_services.modeling.encoding import Encoded, Encoder


class WithTokenizer(Spec):
    model: str | None = None
    encoding: Encoding = Encoding()
    whole_rows: bool = False


S = TypeVar("S", bound=WithTokenizer)


class TokenizingTask(Task[S]):
    @cached_property
    def _encoder(self) -> "Encoder":
        from rowsift_services.modeling.encoding import Encoder, Vocabulary

        assert self.spec.model
        return Encoder(Vocabulary(*models.folders(self.input(self.spec.model, "model"))), self.spec.encoding)

    def _encoded(self, entries: Sequence[Entry]) -> "list[Encoded | str]":
        """Each row as training reads it, or the reason why it cannot."""
        self.report()
        encoded = iter(self._encoder.encode([entry.row for entry in entries if entry.row], whole=self.spec.whole_rows))
        return [entry.skipped or next(encoded) for entry in entries]
