"""Pre-training selection: choose packed blocks of web text, and train on them while the learning rate decays."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from rowsift._run.artifact import Artifact
from rowsift._run.run import Settings
from rowsift._shared.records import Record
from rowsift._shared.wire import MOMENTS_FILE
from rowsift.errors import InputError
from rowsift.options import BenchPretrainOptions
from rowsift.results import ModelSummary
from rowsift.v1.common_pb2 import Encoding
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import ArmSetup
from rowsift.workflows.bench._public_data import shuffled
from rowsift.workflows.bench._selection_task import SelectionTask
from rowsift.workflows.bench._task import REFERENCES, TaskData

# Each benchmark's file at the small scale. At the paper's, it is the lm-eval task of the same name.
_BENCHMARK_FILES = {
    "sciq": "sciq/validation.jsonl",
    "arc_easy": "arc_easy/validation.jsonl",
    "arc_challenge": "arc_challenge/validation.jsonl",
    "boolq": "boolq/validation.jsonl",
    "hellaswag": "hellaswag/hellaswag_val_subset.jsonl",
    "piqa": "piqa/validation.jsonl",
    "openbookqa": "openbookqa/validation.jsonl",
}
_BLOCK_COUNTS = {"small": 640, "paper": 1_024_000}
_REFERENCE_COUNTS = {"small": 64, "paper": 1024}
_SMALL_ITEM_COUNT = 100
_SMALL_REFERENCE_CHARACTERS = 400
_SMALL_DOCUMENT_WORDS = 200
_DEFAULT_TEMPERATURE = 0.5
# DATE-LM's own seeds, so that with seed 0 the references and the sampling are its own.
_REFERENCE_SEED = 1234
_SAMPLING_SEED = 42
_DECAY_PHASE = {"tuning": "full", "epochs": 1, "schedule": "wsd", "decay": 1, "weight_decay": 0.1, "beta2": 0.95}
_TRAINING_BY_SCALE = {
    # A hub model comes without Adam's state, and the first steps of a new one are as large as the rate allows.
    "small": _DECAY_PHASE | {"batch_size": 8, "learning_rate": 2e-5, "warmup": 0},
    "paper": _DECAY_PHASE | {"batch_size": 512, "learning_rate": 4e-4, "warmup": 0, "seed": 1337},
}


class PreTrainingTask(SelectionTask):
    """Grades a method by the mean accuracy, on seven benchmarks, of a model trained on blocks sampled by its scores."""

    name = "pretrain"
    settings_by_scale = {
        "small": ["lambada", "dolly"],
        "paper": ["10k-lambada", "10k-flan", "30k-lambada", "30k-flan"],
    }
    own_options = BenchPretrainOptions
    aggregate = "pooled"
    max_length_by_scale = {"small": 128, "paper": 2048}
    # Only the last word of a LAMBADA passage is a target.
    eos = False
    metrics = {name: "acc" if name == "boolq" else "acc_norm" for name in _BENCHMARK_FILES}
    percent_kept_by_scale = {"small": 10, "paper": 10}

    def default_setting(self) -> str:
        if self.is_paper_scale:
            names = ", ".join(self.settings_by_scale["paper"])
            raise InputError(f"The paper has two checkpoints. Say which this is with --setting: one of {names}.")
        return super().default_setting()

    def default_model(self) -> str:
        if self.is_paper_scale:
            raise InputError(
                "The paper's checkpoints are LitGPT's. Give --model a folder from `rowsift bench convert`."
            )
        return super().default_model()

    def default_training(self) -> Settings:
        return _TRAINING_BY_SCALE[self.options["scale"]]

    def is_tuned(self) -> bool:
        return False

    @property
    def title(self) -> str:
        return f"{super().title}-t{self._temperature:g}"

    @cached_property
    def model(self) -> Artifact[ModelSummary]:
        """The task's model. At the paper's scale it must come with its optimiser's state."""
        model = self.run.read_model(self.model_source, with_training=self.is_paper_scale)
        if self.is_paper_scale and MOMENTS_FILE not in model._files:
            raise InputError(
                "The paper's decay goes on from Adam's state, and the model has none. Give a folder that `rowsift "
                "bench convert` made from a training checkpoint."
            )
        return model

    @property
    def tunes_scoring_model(self) -> bool:
        return False

    @cached_property
    def scoring_model(self) -> Artifact:
        return self.model

    @property
    def arm_setup(self) -> ArmSetup:
        return replace(super().arm_setup, keep_moments=self.is_paper_scale)

    def build_rows(self) -> TaskData:
        """Return web text that is packed into blocks, and references from LAMBADA or from chats."""
        if not 0 <= self._temperature < math.inf:
            raise InputError(f"--temperature cannot be {self._temperature}. Give a number from 0 up.")
        scale = self.options["scale"]
        # A model that cannot be used shows here, before the data is fetched.
        model = self.model
        if self.is_paper_scale:
            candidates = self._paper_references()
            documents: object = self.data_folder.find_file("fineweb")
        else:
            candidates = self._small_references()
            documents = self._small_documents()
        references = self.read_public_rows(candidates[: _REFERENCE_COUNTS[scale]], REFERENCES)
        pool = self.run.pack(
            dataset=self.read_public_rows(documents, "documents"),
            limit=_BLOCK_COUNTS[scale],
            model=model,
            encoding=Encoding(max_length=self.encoding.max_length),
        )
        self.note_smaller_pool(len(pool), _BLOCK_COUNTS["paper"])
        return pool, {REFERENCES: references}

    def read_benchmark(self, name: str) -> Benchmark:
        if self.is_paper_scale:
            return Benchmark(name, self.read_public_rows(f"lm-eval:{name}", "benchmark"), {})
        items = self.read_public_rows(self.data_folder.find_file(f"benchmarks/{_BENCHMARK_FILES[name]}"), "benchmark")
        return Benchmark(name, self.run.sample(items, _SMALL_ITEM_COUNT, self.seed), {})

    def select_rows(self, scores: Artifact) -> Artifact:
        seed = _SAMPLING_SEED + self.seed
        temperature = self._temperature
        return self.run.select(pool=self.pool, scores=scores, keep=self.keep_count, temperature=temperature, seed=seed)

    def grading_identity(self) -> Sequence[object]:
        return [*super().grading_identity(), float(self._temperature)]

    @property
    def _temperature(self) -> float:
        return _DEFAULT_TEMPERATURE if self.given_temperature is None else self.given_temperature

    def _small_documents(self) -> list[Record]:
        """Return only the opening of each web page, or a few long pages would fill so small a pool."""
        pages = shuffled(self.data_folder.read("web/c4_sample.jsonl", "text"), self.seed)
        return [{"text": " ".join(page["text"].split(" ")[:_SMALL_DOCUMENT_WORDS])} for page in pages]

    def _small_references(self) -> list[Record]:
        """Return all the rows that could be references, in random order."""
        if self.setting == "lambada":
            rows = self.data_folder.read("benchmarks/lambada/lambada_openai.jsonl", "context", "continuation")
        else:
            chats = self.data_folder.read("chat/dolly_3k.json", "instruction", "input", "output")
            rows = [chat for chat in chats if len("".join(chat.values())) <= _SMALL_REFERENCE_CHARACTERS]
        return shuffled(rows, self.seed)

    def _paper_references(self) -> list[Record]:
        """Return all the rows that could be references, in the order of DATE-LM's own shuffle."""
        if self.setting.endswith("lambada"):
            passages = self.read_public_rows("EleutherAI/lambada_openai:default:test", "passages").records()
            rows = [_split_off_last_word(passage["text"]) for passage in passages]
        else:
            mixture = self.read_public_rows("allenai/tulu-v2-sft-mixture::train", "chat rows").records()
            rows = [chat for chat in mixture if chat["dataset"] in ("flan_v2", "cot")]
        random.Random(_REFERENCE_SEED + self.seed).shuffle(rows)
        return rows


def _split_off_last_word(passage: str) -> Record:
    context, _, last_word = passage.rpartition(" ")
    return {"context": context, "continuation": last_word}
