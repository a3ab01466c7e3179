"""The training job: one long shard, which keeps its own checkpoints."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowsift.errors import InputError
from rowsift_services.data import tables
from rowsift_services.modeling.settings import Encoding, Precision
from rowsift_services.runtime import models
from rowsift_services.runtime.tasks import Spec, Stage, Task
from rowsift_services.training.checkpoints import Checkpoints
from rowsift_services.training.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from rowsift_services.modeling.encoding import Encoded, Encoder
    from rowsift_services.training.loop import Trainer
    from rowsift_services.training.ranks import Ranks


class TrainSpec(Spec):
    data: str
    model: str
    settings: Settings = Settings()
    precision: Precision = "auto"
    encoding: Encoding = Encoding()


class Train(Task[TrainSpec]):
    kind = "train"
    spec_type = TrainSpec
    own_process = divisible = collective = True

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage("Training", [1])]

    @property
    def uses_device(self) -> bool:
        return True

    def run(self, stage: int, shard: int) -> bytes:
        from rowsift_services.training.ranks import joined

        with joined(f"{self.scratch}.ranks") as ranks:
            return self._run(ranks)

    def finish(self) -> str:
        self.input(self.spec.data, "dataset")
        self.input(self.spec.model, "model")
        return self.publish("model", **json.loads(next(self.records(0))))

    def _run(self, ranks: "Ranks") -> bytes:
        from rowsift_services.modeling.encoding import Encoder, Vocabulary
        from rowsift_services.modeling.model import native_precision
        from rowsift_services.training import loop, networks

        spec, start = self.spec, self.input(self.spec.model, "model")
        base, adapter = models.folders(start)
        encoder = Encoder(Vocabulary(base, adapter), spec.encoding)
        rows, summary = self._encode(encoder)
        if spec.settings.objective == "pretrain":
            rows = loop.pack(rows, encoder.max_length)
        precision = (
            self.decide("precision", lambda: native_precision(base)) if spec.precision == "auto" else spec.precision
        )
        # A model that is to be sharded may not fit on one device.
        device = "cpu" if ranks.size > 1 and spec.settings.tuning == "full" else None
        network = networks.prepare(base, adapter, spec.settings, precision, device)
        trainer = loop.Trainer(network, rows, spec.settings, bfloat16=precision == "bfloat16", ranks=ranks)
        trainer.model.batch_tokens = self.batch_tokens or trainer.model.batch_tokens
        self._train(trainer, ranks)

        moments, weights = trainer.moments(), trainer.weights() if device else {}
        # NCCL only queues its work, so a process that left now could take its part of those tensors with it.
        ranks.largest(0)
        if not ranks.leads:
            return b""
        if device:
            network = networks.prepare(base, adapter, spec.settings, precision, device)
            for name, value in network.named_parameters():
                value.data = weights[name]
        origin = models.as_base(start)
        networks.save(network, self.scratch, adapter, origin)
        encoder.vocabulary.tokenizer.save_pretrained(self.scratch)
        self._save_optimizer(moments, trainer.history)
        if spec.settings.tuning == "lora":
            summary["base"] = origin
            if adapter:
                self.job.add_notice("The model is an adapter, so it is trained further at its own rank and layers.")
        summary |= {
            "target_tokens": sum(int(row.targets.sum()) for row in rows),
            "steps": trainer.steps,
            "first_loss": trainer.history[0][0],
            "last_loss": trainer.history[-1][0],
            "precision": precision,
        }
        return json.dumps({"summary": summary, "files": self.store_scratch()}).encode()

    def _encode(self, encoder: "Encoder") -> tuple[list["Encoded"], dict[str, Any]]:
        data = tables.Dataset(self.input(self.spec.data, "dataset").path(tables.ROWS))
        results: list[Encoded | str] = []
        for chunk in data.chunks():
            self.report()
            usable = [entry.row for entry in chunk if entry.row]
            encoded = iter(encoder.encode(usable, whole=self.spec.settings.objective == "pretrain"))
            results += [entry.skipped or next(encoded) for entry in chunk]
        rows = [one for one in results if not isinstance(one, str)]
        reasons = [one if isinstance(one, str) else None for one in results]
        if not rows:
            raise InputError(f"No row can be trained on. At {data.column('place')[0]}, {reasons[0]}.")
        for sentence in tables.describe_skipped(data.column("place"), reasons, "rows", "are not trained on"):
            self.job.add_notice(sentence)
        if cut := sum(row.cut for row in rows):
            self.job.add_notice(f"{cut:,} of {len(data):,} rows lost their end to the length limit (--max-length).")
        tokens = sum(len(row.ids) for row in rows)
        return rows, {"rows": len(rows), "skipped": len(data) - len(rows), "cut": cut, "tokens": tokens}

    def _train(self, trainer: "Trainer", ranks: "Ranks") -> None:
        checkpoints = Checkpoints(self, ranks)
        if state := checkpoints.load():
            trainer.restore(state)
        del state
        while len(trainer.history) < trainer.steps:
            trainer.step()
            checkpoints.after_step(len(trainer.history), trainer.steps, trainer.state)

    def _save_optimizer(self, moments: dict[str, "Tensor"], history: list[list[float]]) -> None:
        import safetensors.torch

        from rowsift_services.training.loop import HISTORY

        # In a folder of their own, so that no loader takes them for weights.
        folder = self.scratch / "optimizer"
        folder.mkdir()
        safetensors.torch.save_file(moments, folder / "moments.safetensors")
        steps = [{"step": n, **dict(zip(HISTORY, one, strict=True))} for n, one in enumerate(history, start=1)]
        pq.write_table(pa.Table.from_pylist(steps), folder / "steps.parquet")
