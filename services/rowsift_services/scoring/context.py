"""What a method's passes can use besides a shard's own rows: the references, the model and earlier results."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from rowsift.errors import InputError
from rowsift_services.data.tables import DatasetRow
from rowsift_services.plugins import Arrays, Method, Pass
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

    from rowsift_services.modeling.classifier import SequenceClassifier
    from rowsift_services.modeling.encoding.encoder import Encoder
    from rowsift_services.modeling.model import LanguageModel

T = TypeVar("T")


@dataclass
class ScoringContext:
    """What all the shards share that are scored with one model, against one block of columns.

    It knows nothing of jobs or the store. Whatever is slow to load is given as a function, and is called only if the
    method uses it.
    """

    method: Method
    references: Sequence[DatasetRow]
    # Without an encoder, rows have no tokens.
    encoder: "Encoder | None" = None
    # It is called for each shard, because another job may have taken the model's memory in between.
    get_model: "Callable[[], LanguageModel | SequenceClassifier] | None" = None
    # The value of --parameters.
    parameters: str = "all"
    add_notice: Callable[[str], None] = lambda _: None
    # The positions of each column's references. By default there is one column, with all of them.
    columns: Sequence[Sequence[int]] | None = None
    # Whether references are averaged before they are scaled to length 1.
    pooled: bool = False
    get_tokenizer: "Callable[[], PreTrainedTokenizerBase] | None" = None
    # Returns the optimiser state that training left beside the model, which may be empty.
    get_moments: "Callable[[], Mapping[str, Tensor]]" = dict
    # The reduced result of each earlier pass, by its name.
    results: Mapping[str, Arrays] = field(default_factory=dict)
    # Whether a long row loses its end. Otherwise it is read in windows.
    cuts_rows: bool = False
    # What has been put on the device. Its owner may empty it between two shards.
    device_cache: dict[Hashable, object] = field(default_factory=dict)

    @cached_property
    def passes(self) -> list[Pass]:
        return checked_passes(self.method)

    @cached_property
    def usable_references(self) -> UsableRows:
        return self.read(self.references)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """[columns, windows of usable references]. A long reference's windows together weigh as one reference."""
        positions = self.usable_references.positions
        columns = self.columns or [positions]
        is_in_column = np.array([np.isin(positions, column) for column in columns])
        weights = is_in_column * self.usable_references.weights
        return weights / np.maximum(1, weights.sum(1, keepdims=True))

    def cached_on_device(self, key: Hashable, load: Callable[[], T]) -> T:
        """Return something that is on the device, loading it unless an earlier shard has left it there."""
        if key not in self.device_cache:
            self.device_cache[key] = load()
        return cast(T, self.device_cache[key])

    def read(self, entries: Sequence[DatasetRow]) -> UsableRows:
        """Prepare some rows of the pool or of the references for the method."""
        return UsableRows(entries, self.encoder, cut=self.cuts_rows)


def checked_passes(method: Method) -> list[Pass]:
    """Return a method's passes, or tell its author which rule they break."""
    passes = list(method.passes())
    names = {method_pass.name for method_pass in passes}
    if not passes or passes[-1].over != "pool" or len(names) < len(passes):
        raise InputError("The method's passes need names that differ, and the last must be over the pool. Mend it.")
    for method_pass in passes:
        if method_pass.sample is None:
            continue
        if method_pass.sample < 1 or method_pass.over != "pool" or method_pass is passes[-1]:
            raise InputError("A pass's sample is a row or more of the pool, and the last pass has none. Mend it.")
    return passes
