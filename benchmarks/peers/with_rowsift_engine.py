"""Rowsift's grad-dot as a plain call, with no gRPC, store or shards."""

from functools import cache

from benchmarks.peers.jobs import Pairs, PeerWorkload, clock
from rowsift_services.data.rows import Conversation
from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.store import models
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.methods.gradient import GradDot
from rowsift_services.scoring.passes import score_in_memory

BATCHES = {"tokens": [None]}


@cache
def _load(name: str) -> tuple[LanguageModel, Encoder]:
    folder = models.download(name, models.resolve_commit(name, None))
    return LanguageModel.load(folder, None, LoadSpec("float32")), Encoder(Vocabulary(folder), Encoding())


def run(job: PeerWorkload, batch: None) -> list[float]:
    model, encoder = _load(job.model)
    pool = _entries(job.pool)
    references = _entries(job.references)
    with clock.running():
        context = ScoringContext(GradDot(), references, encoder, lambda: model, job.weights or "all")
        return score_in_memory(context, pool)[:, 0].tolist()


def _entries(rows: Pairs) -> list[DatasetRow]:
    entries = []
    for position, row in enumerate(rows):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        entries.append(DatasetRow(position, "", "", Conversation(messages=turns), None))
    return entries
