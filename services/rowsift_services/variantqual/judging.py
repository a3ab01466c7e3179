"""Keeps one verifier in memory, and puts the structural checks before it."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime import device, gpu_health
from rowsift_services.runtime.store import manifests, models
from rowsift_services.runtime.store.store import Store
from rowsift_services.variants import checks
from rowsift_services.variants.prompts import ModelCard
from rowsift_services.variants.verdicts import Candidate, Verdict, VerifierSpec

if TYPE_CHECKING:
    from rowsift_services.variantqual.verifier import Verifier

# Not the process's device lock: a generation or GRPO job holds that while it waits for verdicts.
_lock = threading.Lock()
# At most one verifier, by its model, its precision and its quantisation.
_loaded: dict[tuple[str, str, str | None], "Verifier"] = {}


def judge(store: Store, spec: VerifierSpec, candidates: Sequence[Candidate]) -> list[Verdict]:
    """Return a verdict for each candidate. Only those that pass the structural checks go to the model."""
    faults = [checks.find_fault(candidate.type, candidate.original, candidate.variant) for candidate in candidates]
    sound = [candidate for candidate, fault in zip(candidates, faults, strict=True) if not fault]
    model_verdicts = iter(judge_by_model(store, spec, sound))
    return [Verdict(0.0, fault=fault) if fault else next(model_verdicts) for fault in faults]


def judge_by_model(
    store: Store, spec: VerifierSpec, candidates: Sequence[Candidate], batch_tokens: int | None = None
) -> list[Verdict]:
    """Return the model's own verdicts, with no structural check. The model is loaded unless it is in memory."""
    with _lock:
        key = (spec.model, spec.precision, spec.quantization)
        if key not in _loaded:
            gpu_health.require_usable()
            _loaded.clear()
            device.note_verifier(0)
            device.lift_gpu_limit()
            _loaded[key] = _load_verifier(store, spec)
        return _loaded[key].judge(candidates, explicit=spec.aggregation == "explicit", batch_tokens=batch_tokens)


def describe_training_gaps(store: Store, spec: VerifierSpec, candidates: Sequence[Candidate]) -> list[str]:
    """Return a notice for each type, language and style among the candidates that the verifier was not trained on."""
    card = ModelCard.read(manifests.load(store, spec.model, "model"), "verifier")
    types = {candidate.judged_as for candidate in candidates}
    originals = [candidate.original or candidate.variant for candidate in candidates]
    return card.describe_gaps("verifier", types, originals)


def precision_of(store: Store, spec: VerifierSpec) -> str:
    """Return the precision that a verifier runs in."""
    from rowsift_services.modeling.precision import native_precision

    if spec.precision != "auto":
        return spec.precision
    base, _ = models.local_folders(manifests.load(store, spec.model, "model"))
    return native_precision(base)


def _load_verifier(store: Store, spec: VerifierSpec) -> "Verifier":
    from rowsift_services.modeling.encoding.encoder import Vocabulary
    from rowsift_services.modeling.loading.quantization import stored_bytes
    from rowsift_services.modeling.model import LanguageModel
    from rowsift_services.variantqual.verifier import Verifier

    artifact = manifests.load(store, spec.model, "model")
    card = ModelCard.read(artifact, "verifier")
    base, adapter = models.local_folders(artifact)
    precision = precision_of(store, spec)
    model = LanguageModel.load_merged(base, adapter, LoadSpec(precision, quantization=spec.quantization))
    verifier = Verifier(model, Vocabulary(base, adapter), card)
    device.note_verifier(sum(map(stored_bytes, model.network.parameters())))
    return verifier
