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
from benchmarks.peers.jobs import Pairs, PeerWorkload, clock

# It refuses more tokens than the model's context.
BATCHES = {"tokens": [128, 256, 512, 1024, 2048]}


def run(job: PeerWorkload, batch: int) -> list[float]:
    left_out = _other_layers(job.model, job.layers or "")
    with tempfile.TemporaryDirectory() as folder, clock.running(), _loading_untimed():

        def write_rows(name: str, rows: Pairs) -> str:
            path = Path(folder, f"{name}.jsonl")
            path.write_text("".join(f"{json.dumps(row)}\n" for row in tensors.encode(job, rows)))
            return str(path)

        def index_config(name: str, rows: Pairs, **more: Any) -> config.IndexConfig:
            more |= {"data": config.DataConfig(write_rows(name, rows)), "filter_modules": left_out}
            return config.IndexConfig(
                f"{folder}/{name}", model=job.model, token_batch_size=batch, loss_reduction="mean", **more
            )

        if job.kind == "index":
            Build(index_config("pool", job.pool, projection_dim=16), config.PreprocessConfig()).execute()
            return []
        scoring = config.PreprocessConfig(unit_normalize=job.kind == "cosine")
        if job.kind == "ekfac":
            fisher = config.HessianConfig("kfac", ev_correction=True, use_dataset_labels=True)
            query = config.QuerySetConfig(write_rows("references", job.references), aggregation="mean")
            pipeline = config.HessianPipelineConfig(query)
            Ekfac(index_config("pool", job.pool), fisher, config.ScoreConfig(), scoring, pipeline).execute()
            return load_scores(Path(folder, "pool/scores"))[:][:, 0].tolist()
        Build(index_config("references", job.references), config.PreprocessConfig(aggregation="mean")).execute()
        Score(config.ScoreConfig(f"{folder}/references"), index_config("pool", job.pool), scoring).execute()
        return load_scores(Path(folder, "pool"))[:][:, 0].tolist()


@cache
def _other_layers(model: str, pattern: str) -> str | None:
    """Return the linear layers that the pattern does not match, as bergson's filter takes them."""
    modules = tensors.load(model).base_model.named_modules()
    linear = (name for name, module in modules if isinstance(module, nn.Linear))
    return ",".join(name for name in linear if not re.search(pattern, name)) or None


@contextmanager
def _loading_untimed() -> Iterator[None]:
    """Stop the clock while a model loads, which each of bergson's commands does again."""

    def untimed(loader: Any) -> Any:
        return patch.object(loader, "from_pretrained", clock.paused()(loader.from_pretrained))

    with untimed(AutoModelForCausalLM), untimed(AutoTokenizer):
        yield
