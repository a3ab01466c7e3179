"""The job that fits a model to predict rows' scores from their text."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from rowsift.errors import InputError
from rowsift.results import RegressorSummary
from rowsift_services.data import tables
from rowsift_services.data.scores import scores_for
from rowsift_services.modeling.memory.plans import MemorySettings
from rowsift_services.runtime.jobs.handler import Spec
from rowsift_services.runtime.store.ids import DatasetId, ModelId, ScoresId
from rowsift_services.training.base_job import TrainingJobHandler
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

# This share of the rows chooses the best epoch, and a correlation needs a few.
_HELD_OUT_SHARE = 0.1
_MIN_ROWS = 30
_WEIGHT_DECAY = 0.01


class RegressorSpec(Spec):
    """What a fitted regressor depends on."""

    data: DatasetId
    scores: ScoresId
    model: ModelId
    epochs: int = Field(default=5, ge=1)
    batch_size: int = Field(default=32, ge=1)
    learning_rate: float = Field(default=5e-5, gt=0)
    # The most chunks of a long text that are read. None reads them all.
    chunks: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0)

    def training_settings(self) -> Settings:
        """Return the settings of the training loop, which tunes every weight."""
        shared = self.model_dump(include={"epochs", "batch_size", "learning_rate", "seed"})
        return Settings(tuning="full", weight_decay=_WEIGHT_DECAY, **shared)


class TrainRegressor(TrainingJobHandler[RegressorSpec]):
    """Fits a regressor to some rows' standardised scores, so that it can score a much larger pool."""

    kind = "train-regressor"
    spec_type = RegressorSpec

    def run_shard(self, stage: int, shard: int) -> bytes:
        from rowsift_services.modeling import chunks
        from rowsift_services.modeling.encoding.encoder import Vocabulary
        from rowsift_services.training import regressor
        from rowsift_services.training.process_group import ProcessGroup

        spec = self.spec
        texts, scores = self._texts_and_scores()
        base, adapter = self.model_folders(spec.model)
        if adapter:
            raise InputError("A regressor cannot start from an adapter. Give a whole model.")
        tokenizer = Vocabulary(base).tokenizer
        network = regressor.load_with_new_head(base, spec.seed)

        chunks_by_text = chunks.split_texts(tokenizer, network.config, texts, spec.chunks)
        targets = (scores - scores.mean()) / scores.std()
        examples = [
            regressor.RegressionExample(chunks_by_text[index], float(targets[index]))
            for index in np.random.default_rng(spec.seed).permutation(len(texts))
            if chunks_by_text[index]
        ]
        held_out_count = round(_HELD_OUT_SHARE * len(examples))
        held_out = examples[:held_out_count]
        training_rows = examples[held_out_count:]

        trainer = regressor.RegressorTrainer(network, training_rows, held_out, spec.training_settings())
        batch_tokens = self.batch_tokens or trainer.model.batch_tokens
        longest = max(sum(map(len, example.chunks)) for example in examples)
        settings = MemorySettings(batch_tokens=batch_tokens, longest_row=longest, has_gradients=True)
        self.memory.plan_once(lambda: settings)
        self.memory.apply_to(trainer.model)
        trainer.run_that_fits = self.memory.run
        with Checkpointer(self, ProcessGroup()) as checkpointer:
            if state := checkpointer.load():
                trainer.restore(state)
            checkpointer.train(trainer, trainer.steps)

        network.load_state_dict(trainer.best_weights, strict=False)
        network.save_pretrained(self.scratch)
        tokenizer.save_pretrained(self.scratch)
        summary = RegressorSummary(
            rows=len(training_rows), held_out=len(held_out), steps=trainer.steps, spearman=max(trainer.correlations)
        )
        return self.store_model(summary)

    def _texts_and_scores(self) -> tuple[list[str], "NDArray[np.float64]"]:
        """Return the rows that have both a text and a score."""
        data = self.dataset(self.spec.data)
        all_scores = scores_for(data, self.input_artifact(self.spec.scores, "scores").path(tables.SCORES))
        texts = []
        scores = []
        for entry, score in zip(data.entries(), all_scores, strict=True):
            if entry.row and entry.row.text and not np.isnan(score):
                texts.append(entry.row.text)
                scores.append(score)
        if len(texts) < _MIN_ROWS:
            raise InputError(f"Only {len(texts)} rows have both text and a score. Give at least {_MIN_ROWS}.")
        if min(scores) == max(scores):
            raise InputError("Every row has the same score, so there is nothing to learn. Give scores that differ.")
        return texts, np.array(scores)
