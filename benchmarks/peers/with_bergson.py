"""bergson, through its commands. They take no loss function, so its output head runs on every token."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bergson.cli.commands import Build, Ekfac, Score
from bergson.config import config
from bergson.data import load_scores
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import tensors
from benchmarks.peers.jobs import Job, Rows, clock

# It refuses more tokens than the model's context.
BATCHES = {"tokens": [128, 256, 512, 1024, 2048]}


def run(job: Job, batch: int) -> list[float]:
    left_out = _other_layers(job.model, job.layers or "")
    with tempfile.TemporaryDirectory() as folder, clock.running(), _loading_untimed():

        def file(name: str, rows: Rows) -> str:
            path = Path(folder, f"{name}.jsonl")
            path.write_text("".join(f"{json.dumps(one)}\n" for one in tensors.encode(job, rows)))
            return str(path)

        def over(name: str, rows: Rows, **more: Any) -> config.IndexConfig:
            more |= {"data": config.DataConfig(file(name, rows)), "filter_modules": left_out}
            return config.IndexConfig(
                f"{folder}/{name}", model=job.model, token_batch_size=batch, loss_reduction="mean", **more
            )

        if job.kind == "index":
            Build(over("pool", job.pool, projection_dim=16), config.PreprocessConfig()).execute()
            return []
        scoring = config.PreprocessConfig(unit_normalize=job.kind == "cosine")
        if job.kind == "ekfac":
            fisher = config.HessianConfig("kfac", ev_correction=True, use_dataset_labels=True)
            query = config.QuerySetConfig(file("references", job.references), aggregation="mean")
            pipeline = config.HessianPipelineConfig(query)
            Ekfac(over("pool", job.pool), fisher, config.ScoreConfig(), scoring, pipeline).execute()
            return load_scores(Path(folder, "pool/scores"))[:][:, 0].tolist()
        Build(over("references", job.references), config.PreprocessConfig(aggregation="mean")).execute()
        Score(config.ScoreConfig(f"{folder}/references"), over("pool", job.pool), scoring).execute()
        return load_scores(Path(folder, "pool"))[:][:, 0].tolist()


@cache
def _other_layers(model: str, pattern: str) -> str | None:
    linear = (name for name, one in tensors.load(model).base_model.named_modules() if isinstance(one, nn.Linear))
    return ",".join(name for name in linear if not re.search(pattern, name)) or None


@contextmanager
def _loading_untimed() -> Iterator[None]:
    """Each of its commands loads the model again."""

    def untimed(kind: Any) -> Any:
        return patch.object(kind, "from_pretrained", clock.paused()(kind.from_pretrained))

    with untimed(AutoModelForCausalLM), untimed(AutoTokenizer):
        yield
