"""Runs the tasks of lm-eval, the LM Evaluation Harness. It builds their prompts and scores their answers itself."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import TYPE_CHECKING

from rowsift._shared.records import Record, dumps
from rowsift.errors import InputError, NotFoundError, _is_full_disk
from rowsift_services.data import tables
from rowsift_services.data.rows import Question
from rowsift_services.evaluation.items import ItemResult
from rowsift_services.runtime.server.rpc import did_you_mean

if TYPE_CHECKING:
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager
    from transformers import PreTrainedTokenizerBase

    from rowsift_services.modeling.model import LanguageModel

# By name.
Tasks = dict[str, "ConfigurableTask"]

# The first of these that a task reports is its accuracy.
_ACCURACY_METRICS = ("acc", "exact_match", "acc_norm")
# Where the documents of common tasks have the question itself.
_QUESTION_KEYS = ("question", "goal", "ctx")


@cache
def _task_manager() -> "TaskManager":
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=os.environ.get("ROWSIFT_LM_EVAL_TASKS") or None)


def load_tasks(name: str) -> Tasks:
    """Load the task or the group of tasks with this name, and their data. Refuse any that Rowsift cannot run."""
    known = _task_manager().all_tasks
    # lm-eval would also take a path, and a request may not name one.
    if name not in known:
        raise NotFoundError(f"lm-eval has no task {name!r}.{did_you_mean(name, known)} `lm-eval ls tasks` lists them.")
    try:
        tasks = _task_manager().load(name)["tasks"]
    except Exception as error:
        if _is_full_disk(error):
            raise
        raise InputError(
            f"lm-eval cannot load {name!r}: {str(error)[:300]} If its data is out of reach, give the benchmark's "
            "files, or a task of your own in the folder that ROWSIFT_LM_EVAL_TASKS names."
        ) from error
    for task_name, task in tasks.items():
        if task.config.unsafe_code:
            raise InputError(
                f"The task {task_name!r} runs code that the model writes, which Rowsift never does. Give another."
            )
        if not set(_ACCURACY_METRICS) & set(task.aggregation()):
            raise InputError(
                f"The task {task_name!r} reports none of {', '.join(_ACCURACY_METRICS)}. Give one that does."
            )
    return dict(sorted(tasks.items()))


def fingerprint(tasks: Tasks) -> str:
    """Return a digest that changes with a task's settings or test items."""
    digest = hashlib.sha256()
    for task in tasks.values():
        settings = task.dump_config()
        # These say where the data and the YAML lie, and the items below say what is in them.
        for key in ("dataset_kwargs", "metadata"):
            settings.pop(key, None)
        digest.update(json.dumps(settings, sort_keys=True, default=_stable_repr).encode())
        for document in task.eval_docs:
            digest.update(dumps(document, sort_keys=True).encode())
    return digest.hexdigest()


def _stable_repr(value: object) -> str:
    # A function's repr holds its address, which differs in every process.
    return inspect.getsource(value) if inspect.isfunction(value) else type(value).__name__


def dataset_lines(tasks: Tasks) -> Iterator[tables.TableLine]:
    """Yield the test items as dataset rows, so that they can be looked for in a pool."""
    positions = count()
    for name, task in tasks.items():
        for number, document in enumerate(task.eval_docs):
            question = _make_question(task, document)
            yield tables.line(next(positions), f"{name} item {number}", name, document, dumps(document), question)


def _make_question(task: "ConfigurableTask", document: Record) -> Question:
    # lm-eval gives the text and the target either as they are, or as indices of the choices.
    text = task.doc_to_text(document)
    target = task.doc_to_target(document)
    choices = task.doc_to_choice(document) if task.config.doc_to_choice else []
    prompt = choices[text] if isinstance(text, int) else str(text)
    answer = str(choices[target] if isinstance(target, int) and choices else target)
    # A prompt's frame is not part of the question, and a pool would not have it.
    question = next((document[key] for key in _QUESTION_KEYS if isinstance(document.get(key), str)), None)
    return Question(question=question or prompt, prompt=prompt, answer=answer)


def evaluate_task(
    task: "ConfigurableTask",
    model: "LanguageModel",
    tokenizer: "PreTrainedTokenizerBase",
    item_count: int,
    shots: int | None,
    on_batch: Callable[[], None],
) -> list[ItemResult]:
    """Evaluate a model on the first `item_count` items of one task."""
    from lm_eval import simple_evaluate

    from rowsift_services.evaluation.harness_model import HarnessModel

    if shots and shots > _available_shots(task):
        raise InputError(f"--shots is {shots}, and the task {task.config.task!r} has fewer examples. Lower it.")
    with model.head.register_forward_pre_hook(lambda *_: on_batch()):
        report = simple_evaluate(
            HarnessModel(model, tokenizer),
            tasks=[task],
            task_manager=_task_manager(),
            num_fewshot=shots,
            limit=item_count,
            bootstrap_iters=0,
        )
    (samples,) = report["samples"].values()
    # A task may read each output through several filters. Its first is the one that lm-eval's tables lead with.
    first_filter = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
    return [_make_result(sample, task) for sample in sorted(first_filter, key=lambda sample: sample["doc_id"])]


def _available_shots(task: "ConfigurableTask") -> int:
    examples = len(task.fewshot_docs() or ())
    # An item cannot be its own example.
    return examples - 1 if task.config.fewshot_split == task.config.test_split else examples


def _make_result(sample: Record, task: "ConfigurableTask") -> ItemResult:
    """Convert one of lm-eval's logged samples."""
    accuracy = next(sample[name] for name in _ACCURACY_METRICS if name in sample)
    result: ItemResult = {
        "acc": float(accuracy),
        "acc_norm": float(sample.get("acc_norm", accuracy)),
        "shots": task.config.num_fewshot,
    }
    if task.OUTPUT_TYPE == "generate_until":
        result["mode"] = "generation"
        result["output"] = sample["resps"][0][0]
        result["answer"] = str(sample["filtered_resps"][0])
        result["unparsed"] = result["answer"] == "[invalid]"
    else:
        result["mode"] = "likelihood"
        result["log_probabilities"] = [float(response[0]) for response in sample["filtered_resps"]]
    return result
