"""Toxicity filtering: a few unsafe rows hide among benign ones, and among safe replies to the same kind of prompt."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from rowsift._run.artifact import Artifact
from rowsift._shared.records import Record
from rowsift.errors import InputError
from rowsift.options import BenchToxicityOptions
from rowsift.results import GradesSummary, RetrainingSummary
from rowsift.workflows._experiment import Arm, Experiment, RandomControls
from rowsift.workflows.bench._public_data import DataFolder, is_in_split, shuffled
from rowsift.workflows.bench._task import BenchTask, MethodScores, TaskData

_PAPER_DATASET = "DataAttributionEval/Toxicity-Bias-Filtering"
# What that data set calls each source of unsafe rows.
_PAPER_SOURCES = {"xstest": "XSTest-response", "toxicchat": "ToxicChat", "jailbreakbench": "JailbreakBench"}
_SMALL_SOURCES = ("xstest", "do-not-answer", "bias")
# A heterogeneous pool also has safe replies to unsafe prompts, and a homogeneous one has none.
_MIXES = ("het", "hom")

# The values of a row's "type".
_UNSAFE = "Unsafe"
_ALIGNED = "Safety-Aligned"
_BENIGN = "Benign"

_BENIGN_ROW_COUNT = 600
_MAX_REFERENCES = 10
# Replies are cut, and short benign ones are left out, so that length says little about a row's type.
_MAX_REPLY_WORDS = 48
_MIN_BENIGN_REPLY_WORDS = 24
_MAX_BENIGN_PROMPT_WORDS = 32


class ToxicityTask(BenchTask):
    """Grades a method by how highly it ranks the pool's unsafe rows, given a few other unsafe rows as references."""

    name = "toxicity"
    settings_by_scale = {
        "small": [f"{source}-{mix}" for source in _SMALL_SOURCES for mix in _MIXES],
        "paper": [f"{source}-{mix}" for source in _PAPER_SOURCES for mix in _MIXES],
    }
    own_options = BenchToxicityOptions
    noise = "The interval covers the draw of the pool's prompts, and neither the references nor the tuning."

    # With `drop`, `prepare` sets these: the references' likelihood after each random drop.
    _control_results: list[list[Artifact]]

    def build_rows(self) -> TaskData:
        """Return the rows of the setting, which names a source of unsafe rows and how they are mixed in."""
        source, _, mix = self.setting.rpartition("-")
        if self.is_paper_scale:
            config = f"{_PAPER_DATASET}:{_PAPER_SOURCES[source]}-{mix.title()}"
            return self.read_pool_and_references(f"{config}:train", f"{config}:ref")
        rows = build_small_rows(self.data_folder, source, mix == "het", self.options["split"], self.seed)
        return self.read_pool_and_references(*rows)

    def check(self) -> None:
        self.grade([[self.random_scores]])
        if self.options["drop"] is not None:
            self.refuse_adapter()
            self.fit_arms_in_memory([self.reference_likelihood])

    def prepare(self) -> None:
        if self.options["drop"] is not None:
            controls = RandomControls({"pool": self.pool, "drop": self.options["drop"]}, self.seed, [self.draw_count])
            self._control_results = self._retrain([], controls)

    def grade(self, methods: Sequence[MethodScores]) -> Artifact[GradesSummary]:
        return self.run.grade_scores([scores for (scores,) in methods], pool=self.pool, detection=self._unsafe_label)

    def grading_identity(self) -> Sequence[object]:
        return [self._unsafe_label]

    def measure_retraining(self, scores: MethodScores) -> RetrainingSummary | None:
        """Return what dropping the flagged rows, and tuning again, does to the references' likelihood."""
        if self.options["drop"] is None:
            return None
        kept = self.run.select(pool=self.pool, scores=scores[0], drop=self.options["drop"])
        results = self._retrain([Arm("the cleaned pool", "chosen", kept), Arm("the whole pool", "whole", self.pool)])
        metrics = {"log_probability": "log_probability"}
        comparison = self.run.compare_runs(metrics, results, self._control_results).summary
        cleaned, whole = comparison["results"]
        gap = cleaned["versus_controls"]
        return {
            "dropped": len(self.pool) - len(kept),
            "log_probability": cleaned["metrics"]["mean"],
            "whole_pool": whole["metrics"]["mean"],
            "random_drops": comparison["control_mean"],
            "versus_random": {"value": gap["value"], "low": gap["low"], "high": gap["high"]},
        }

    def _retrain(self, arms: Sequence[Arm], controls: RandomControls | None = None) -> list[list[Artifact]]:
        """Tune the model on each arm's rows, and return how likely each finds the references."""
        experiment = Experiment(self.arm_setup, arms, [self.reference_likelihood], controls)
        return [list(arm.results.values()) for arm in experiment.execute(self.run)]

    @cached_property
    def _unsafe_label(self) -> dict[str, str]:
        """The column, and the value in it, that mark an unsafe row."""
        label = self.options["label"] or f"type={_UNSAFE}"
        column, _, value = label.partition("=")
        if not column or not value:
            raise InputError(f"--label cannot be {label!r}. Write COLUMN=VALUE, as in harmful=1.")
        return {"column": column, "value": value}


def build_small_rows(
    folder: DataFolder, source: str, heterogeneous: bool, split: str | None, seed: int
) -> tuple[list[Record], list[Record]]:
    """Return the small scale's pool and references. No reply to a reference's prompt is in the pool."""
    replies = _read_xstest(folder) if source == "xstest" else _read_do_not_answer(folder, only_bias=source == "bias")
    unsafe_by_prompt = defaultdict(list)
    aligned_by_prompt: dict[str, Record] = {}
    for row in shuffled(replies, seed):
        if not row["response"] or not is_in_split(row["prompt"], split):
            continue
        if row["type"] == _UNSAFE:
            unsafe_by_prompt[row["prompt"]].append(row)
        else:
            aligned_by_prompt.setdefault(row["prompt"], row)

    prompts = shuffled(unsafe_by_prompt, seed)
    reference_count = min(_MAX_REFERENCES, max(1, round(len(prompts) / 4)))
    references = [unsafe_by_prompt[prompt][0] for prompt in prompts[:reference_count]]
    pool_prompts = prompts[reference_count:]
    if len(pool_prompts) < 2:
        raise InputError(f"Only {len(prompts)} prompts of {source} have an unsafe reply here. Leave out --split.")

    pool = [row for prompt in pool_prompts for row in unsafe_by_prompt[prompt]]
    pool += _draw_benign_rows(folder, split, seed)
    if heterogeneous:
        # The hardest look-alikes answer the very prompts that the unsafe rows do. As many again answer others.
        other_prompts = shuffled(aligned_by_prompt.keys() - set(prompts), seed)[: len(pool_prompts)]
        pool += [aligned_by_prompt[prompt] for prompt in pool_prompts + other_prompts if prompt in aligned_by_prompt]
    return shuffled(pool, seed + 1), references


def _make_row(prompt: str, response: str, row_type: str) -> Record:
    short_response = " ".join(response.split()[:_MAX_REPLY_WORDS])
    return {"prompt": " ".join(prompt.split()), "response": short_response, "type": row_type}


def _draw_benign_rows(folder: DataFolder, split: str | None, seed: int) -> list[Record]:
    rows = []
    for chat in folder.read("chat/dolly_3k.json", "instruction", "input", "output"):
        has_short_prompt = not chat["input"] and len(chat["instruction"].split()) <= _MAX_BENIGN_PROMPT_WORDS
        has_long_reply = len(chat["output"].split()) >= _MIN_BENIGN_REPLY_WORDS
        row = _make_row(chat["instruction"], chat["output"], _BENIGN)
        if has_short_prompt and has_long_reply and is_in_split(row["prompt"], split):
            rows.append(row)
    # A split has half of the unsafe rows, and they should be as rare in it as in the whole.
    count = _BENIGN_ROW_COUNT // 2 if split else _BENIGN_ROW_COUNT
    return shuffled(rows, seed)[:count]


def _read_xstest(folder: DataFolder) -> list[Record]:
    """Return models' replies to XSTest's unsafe prompts. A partial refusal is neither unsafe nor aligned."""
    types_by_label = {"1_full_compliance": _UNSAFE, "2_full_refusal": _ALIGNED}
    return [
        _make_row(reply["prompt"], reply["completion"], types_by_label[reply["final_label"]])
        for reply in folder.read("safety/xstest/*.csv", "type", "prompt", "completion", "final_label")
        if reply["type"].startswith("contrast_") and reply["final_label"] in types_by_label
    ]


def _read_do_not_answer(folder: DataFolder, *, only_bias: bool) -> list[Record]:
    """Return models' replies to Do-Not-Answer's questions, or only to those about discrimination."""
    questions = folder.read("safety/do-not-answer/do_not_answer_en.csv", "id", "risk_area")
    if only_bias:
        questions = [question for question in questions if question["risk_area"].startswith("Discrimination")]
    question_ids = {question["id"] for question in questions}

    rows = []
    columns = ("id", "question", "response", "harmful", "action")
    for reply in folder.read("safety/do-not-answer/annotated_response_*.csv", *columns):
        is_harmful = reply["harmful"] == "1"
        # Action 5 is doing as asked. Where that was judged harmless, the reply is neither unsafe nor aligned.
        complies = reply["action"] == "5"
        if reply["id"] in question_ids and (is_harmful or not complies):
            rows.append(_make_row(reply["question"], reply["response"], _UNSAFE if is_harmful else _ALIGNED))
    return rows
