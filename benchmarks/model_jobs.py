"""The part of each job that runs on the device, under the plan that the job would get, with no server and no store.

The same functions run on the meta device, to count memory, and on a GPU, to measure it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import random_models
from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling.encoding.encoder import Encoded, Encoder, Vocabulary
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.loading.weights import Network
from rowsift_services.modeling.memory.plans import JobPlan
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training, Workload
from rowsift_services.modeling.model import LanguageModel, ignore_progress
from rowsift_services.modeling.objectives import CROSS_ENTROPY
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.plugins import Method
from rowsift_services.scoring import tracing
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.methods.fusion import Fusion
from rowsift_services.scoring.methods.spans import Spans
from rowsift_services.scoring.passes import run_pass, score_in_memory
from rowsift_services.scoring.rows import UsableRows
from rowsift_services.training import loop, networks
from rowsift_services.training.settings import Settings


@dataclass(frozen=True)
class PlannedJob:
    """A model's folder, and the plan under which to run it."""

    folder: Path
    plan: JobPlan[Workload]
    # None is the GPU if there is one.
    device: str | None = None
    on_loaded: Callable[[], None] = lambda: None

    @property
    def encoder(self) -> Encoder:
        return Encoder(Vocabulary.shared(self.folder, None), Encoding())

    @property
    def parameters(self) -> str:
        """The value of `--parameters`, which the planner may have narrowed."""
        return getattr(self.plan.workload, "parameters", "all")

    def encode(self, rows: Sequence[DatasetRow]) -> list[Encoded]:
        return UsableRows(rows, self.encoder).encoded

    def full_batch(self) -> list[DatasetRow]:
        """Return as many of the longest rows as fill one batch."""
        longest_row = self.plan.workload.longest_row
        return random_models.documents(max(1, self.plan.settings.batch_tokens // longest_row), longest_row)

    def load_model(self) -> LanguageModel:
        model = LanguageModel.load(self.folder, None, self.load_spec)
        self.plan.settings.apply_to(model)
        self.on_loaded()
        return model

    def make_trainer(self, network: Network, rows: Sequence[Encoded], settings: Settings) -> loop.LanguageModelTrainer:
        bfloat16 = self.plan.precision == "bfloat16"
        trainer = loop.LanguageModelTrainer(network, rows, settings, CROSS_ENTROPY, bfloat16=bfloat16)
        self.plan.settings.apply_to(trainer.model)
        self.on_loaded()
        return trainer

    def scoring_context(self, method: Method, model: LanguageModel, references: Sequence[DatasetRow]) -> ScoringContext:
        return ScoringContext(method, references, self.encoder, lambda: model, self.parameters)

    @property
    def load_spec(self) -> LoadSpec:
        return LoadSpec(self.plan.precision, self.device, self.plan.workload.quantization)


def train(job: PlannedJob) -> None:
    """Take two steps, since Adam's moments exist only in the second."""
    settings = Settings()
    network = networks.prepare(job.folder, None, settings, job.load_spec)
    trainer = job.make_trainer(network, job.encode(job.full_batch()[: settings.batch_size]), settings)
    trainer.step()
    trainer.step()


def evaluate(job: PlannedJob) -> None:
    job.load_model().likelihoods(job.encode(job.full_batch()))


def score_with_fusion(job: PlannedJob) -> None:
    read_fusion_features(job, job.load_model(), job.full_batch())


def read_fusion_features(job: PlannedJob, model: LanguageModel, rows: Sequence[DatasetRow]) -> None:
    """Run `fusion`'s first pass, which is all that any of its passes does on the device. The rest needs SciPy."""
    context = job.scoring_context(Fusion(), model, rows)
    run_pass(context, 0, context.read(rows))


def score_with_spans(job: PlannedJob) -> None:
    references = random_models.documents(1, job.plan.workload.longest_row, seed=1)
    score_in_memory(job.scoring_context(Spans(), job.load_model(), references), job.full_batch())


def trace(job: PlannedJob) -> None:
    """Score a batch as `grad-sim` does, and divide the best row's score among its tokens."""
    gradients = Gradients.for_model(job.load_model(), job.parameters)
    answer = UsableRows(random_models.documents(1, job.plan.workload.longest_row, seed=1), job.encoder)
    direction = tracing.answer_direction(gradients, answer)
    candidates = UsableRows(job.full_batch(), job.encoder)
    tokenizer = job.encoder.vocabulary.tokenizer
    tracing.trace_rows(candidates, direction, gradients, tokenizer, top=1, advance=ignore_progress, add_notice=print)


# Each job's workload with Rowsift's defaults, and the function that runs it.
JOBS: dict[str, tuple[Workload, Callable[[PlannedJob], None]]] = {
    "train": (Training(), train),
    "eval": (Inference(), evaluate),
    "fusion": (
        GradientScoring(parameters="all-linear", has_default_parameters=True, method=Fusion()),
        score_with_fusion,
    ),
    "spans": (Inference(reads_all_layers=True, checks_precision=True), score_with_spans),
    "trace": (GradientScoring(has_default_parameters=True, scores_tokens=True), trace),
}
# The jobs that each command runs by default, one after another.
COMMANDS = {
    "train": ["train"],
    "eval": ["eval"],
    "score": ["fusion"],
    "trace": ["trace"],
    "curate": ["fusion", "train", "eval"],
    "clean": ["spans", "train", "eval"],
}
