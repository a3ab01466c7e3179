"""The verifier's verdicts, and the client with which other services ask VariantQual for them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Annotated

from rowsift._transport.connection import Connection
from rowsift.errors import PreconditionError, RowsiftError, UnavailableError
from rowsift.options import Aggregation, Precision, Quantization
from rowsift.v1 import variantqual_pb2 as pb
from rowsift_services.later_settings import OmitWhen
from rowsift_services.plugins import Item
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.handler import Spec
from rowsift_services.runtime.server.diagnosis import CheckWarning
from rowsift_services.runtime.store.ids import ModelId
from rowsift_services.variants import catalog

# The most that one call of Verify takes.
MAX_CANDIDATES = 256
# Raise it with any change to how a probability is found.
VERSIONS = {"verifier": "2"}

# Few enough for a large verifier on a CPU to answer within a call's deadline.
_CANDIDATES_PER_CALL = 32
# What completes "the verifier doubts", for each criterion.
_DOUBTS = {"type_compliant": "its type", "label_correct": "its label", "answer_unique": "that it has one answer"}


class VerifierSpec(Spec):
    """Which verifier to ask, and how."""

    model: ModelId
    # "implicit" takes the model's own answer to "is it valid?", and "explicit" its least likely criterion.
    aggregation: Aggregation = "implicit"
    precision: Precision = "auto"
    quantization: Annotated[Quantization | None, OmitWhen(None)] = None


@dataclass(frozen=True)
class Candidate:
    """A variant that is to be judged."""

    type: str
    original: Item | None
    variant: Item

    @property
    def judged_as(self) -> str:
        """The type that it is checked against. Without its original, a variant is checked as a question of its own."""
        return self.type if self.original else catalog.ORIGINAL


@dataclass(frozen=True)
class Verdict:
    """What the structural checks and the verifier say about one candidate."""

    # That the candidate is valid. None where there is no verdict.
    probability: float | None = None
    # The structural check that it fails, if any.
    fault: str = ""
    # Why there is no verdict, if there is none.
    no_verdict: str = ""
    # The probability of each criterion that the verifier answered.
    criteria: Mapping[str, float] = field(default_factory=dict)
    # How many the verifier read.
    tokens: int = 0

    def accepts(self, threshold: float) -> bool | None:
        """Say whether the candidate is accepted, or return None if there is no verdict."""
        if self.probability is None:
            return None
        return not self.fault and self.probability >= threshold

    def reason(self, threshold: float) -> str | None:
        """Return why the candidate is not accepted. The model's reason is its least likely criterion."""
        if self.accepts(threshold) is not False:
            return self.no_verdict or None
        weakest = min(self.criteria, key=lambda name: self.criteria[name], default="")
        return self.fault or f"the verifier doubts {_DOUBTS.get(weakest, 'it')}"


# Returns one verdict for each candidate.
Verify = Callable[[Sequence[Candidate]], list[Verdict]]


class RemoteVerifier:
    """A `Verify` that calls the VariantQual service. It calls `waiting` now and then, so a job can be cancelled."""

    def __init__(self, spec: VerifierSpec, notice: Callable[[str], None], waiting: Callable[[], None]) -> None:
        self._verifier = pb.Verifier(**spec.model_dump())
        self._notice = notice
        self._waiting = waiting

    def __call__(self, candidates: Sequence[Candidate]) -> list[Verdict]:
        verdicts = []
        for start in range(0, len(candidates), _CANDIDATES_PER_CALL):
            verdicts += self._call_service(candidates[start : start + _CANDIDATES_PER_CALL])
        return verdicts

    def check(self) -> None:
        """Raise if the verifier cannot be used, before any work is spent on candidates."""
        self._call_service([])

    def _call_service(self, candidates: Sequence[Candidate]) -> list[Verdict]:
        messages = [pb.Candidate(**asdict(candidate)) for candidate in candidates]
        request = pb.VerifyRequest(verifier=self._verifier, candidates=messages)
        self._waiting()
        # A connection for each call spreads the calls over VariantQual's replicas, new ones included.
        with closing(_connect(self._waiting)) as connection:
            try:
                response = connection.call(connection.variantqual.Verify, request)
            except Interrupted:
                raise
            except UnavailableError:
                raise UnavailableError(
                    "The VariantQual service does not answer. Start it again, and run the same command to resume."
                ) from None
        for text in response.notices:
            self._notice(text)
        return [_verdict_from_message(message) for message in response.verdicts]


def diagnose_verifier() -> str:
    """Check for `rowsift doctor` that VariantQual can be reached from this server."""
    try:
        with closing(_connect()) as connection:
            connection.diagnose("variantqual")
    except RowsiftError as error:
        raise CheckWarning(f"Variants cannot be verified. {error}") from None
    return "VariantQual answers"


def _connect(waiting: Callable[[], None] | None = None) -> Connection:
    address = os.environ.get("ROWSIFT_VARIANTQUAL")
    if not address:
        raise PreconditionError(
            "This server has no VariantQual service. Start it with `variantqual` among its services, or with that "
            "service's address in ROWSIFT_VARIANTQUAL."
        )
    return Connection(address, None, os.environ.get("ROWSIFT_TOKEN"), waiting)


def _verdict_from_message(message: pb.Verdict) -> Verdict:
    return Verdict(
        probability=message.probability if message.HasField("probability") else None,
        fault=message.fault,
        no_verdict=message.no_verdict,
        criteria=dict(message.criteria),
        tokens=message.tokens,
    )
