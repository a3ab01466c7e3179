"""Runs one round of attempts: the generator writes, code assembles and checks, and the verifier judges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from rowsift_services.variantgen.generation import Completion, GenerationRequest
from rowsift_services.variantgen.quota_scheduler import Attempt, Outcome, PlannedAttempt
from rowsift_services.variants import catalog, checks, prompts
from rowsift_services.variants.verdicts import Candidate, Verdict, Verify

_OUTCOMES: dict[bool | None, Outcome] = {True: "accepted", False: "rejected", None: "no_verdict"}


class _Draft:
    """An attempt in progress. It has its own random stream, so its result does not depend on the rest of its round."""

    def __init__(self, planned: PlannedAttempt, seed: int) -> None:
        self.row = planned.original.position
        self.type = planned.type
        self.original = planned.original.item
        self.random = Random(f"{seed} {self.row} {self.type} {planned.number}")
        self.plan = catalog.load(self.type).plan(self.original, self.random)
        # It stays None if the plan asks the generator for nothing.
        self.completion: Completion | None = None

    def assemble(self) -> Attempt:
        """Build and check the variant. If it passes, the attempt is accepted until a verifier says otherwise."""
        completion = self.completion
        attempt = Attempt(self.row, self.type, "accepted")
        if completion:
            attempt = replace(
                attempt,
                prompt_tokens=completion.prompt_tokens,
                written_tokens=completion.written_tokens,
                retries=completion.retries,
            )
            if completion.failure:
                return replace(attempt, outcome="no_reply", reason=completion.failure)
            attempt = replace(attempt, reply=completion.text)
        built = checks.build_variant(self.type, self.original, self.plan, attempt.reply or "", self.random)
        if isinstance(built, str):
            reason = "the reply was still going at its limit" if completion and completion.cut_off else built
            return replace(attempt, outcome="malformed", reason=reason)
        return replace(attempt, item=built)


@dataclass(frozen=True)
class RoundRunner:
    """Makes planned attempts, with one call of the generator and one of the verifier for a whole round."""

    generate: Callable[[Sequence[GenerationRequest]], list[Completion]]
    verify: Verify
    generator_card: prompts.ModelCard
    temperature: float
    threshold: float
    seed: int

    def run(self, planned_attempts: Sequence[PlannedAttempt]) -> list[Attempt]:
        """Return the outcome of each planned attempt, in order."""
        drafts = [_Draft(planned, self.seed) for planned in planned_attempts]
        to_write = [draft for draft in drafts if draft.plan.fields]
        if to_write:
            completions = self.generate([self._make_request(draft) for draft in to_write])
            for draft, completion in zip(to_write, completions, strict=True):
                draft.completion = completion

        attempts = [draft.assemble() for draft in drafts]
        candidates = {
            index: Candidate(attempt.type, drafts[index].original, attempt.item)
            for index, attempt in enumerate(attempts)
            if attempt.item and catalog.load(attempt.type).needs_model
        }
        if candidates:
            for index, verdict in zip(candidates, self.verify(list(candidates.values())), strict=True):
                attempts[index] = self._apply_verdict(attempts[index], verdict)
        return attempts

    def _make_request(self, draft: _Draft) -> GenerationRequest:
        return GenerationRequest(
            prompt=prompts.generator_prompt(draft.type, draft.original, draft.plan, self.generator_card),
            schema=prompts.reply_schema(draft.plan),
            max_tokens=prompts.token_limit(draft.original, draft.plan),
            temperature=self.temperature,
            seed=draft.random.getrandbits(31),
        )

    def _apply_verdict(self, attempt: Attempt, verdict: Verdict) -> Attempt:
        return replace(
            attempt,
            outcome=_OUTCOMES[verdict.accepts(self.threshold)],
            reason=verdict.reason(self.threshold),
            probability=verdict.probability,
            verified_tokens=verdict.tokens,
        )
