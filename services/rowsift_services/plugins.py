"""What a scoring method, a grader or a variant type imports. This is the only public module of `rowsift_services`.

A scoring method is a `Method` that lists some passes. Each `Pass` is a function that Rowsift calls with one `Shard` of
rows at a time, and the last returns the scores. This one scores a row by its gradient's cosine with the references':

    @dataclass(frozen=True, kw_only=True)
    class Cosine(Method):
        "The mean cosine between a row's gradient and those of the references."

        def passes(self):
            return [Pass("References", self.sum_references, over="references"), Pass("Scores", self.score)]

        def sum_references(self, shard):
            return shard.gradient_sums(shard.weights, unit=True)

        def score(self, shard):
            return shard.gradient_dots(shard.device_results("References"), unit=True)

Rowsift loads the model, encodes and batches the rows, divides the shards between workers, and resumes a killed job.

Some words recur. The *pool* is the rows to be scored, and the *references* are the examples that they are scored
against. A row's *targets* are the tokens that its loss is over, such as the replies of a conversation. Shapes stand in
brackets, as in [rows, width].
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rowsift.errors import InputError

# A method that needs no model loads without torch.
if TYPE_CHECKING:
    from peft import PeftModel
    from torch import Size, Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = [
    "AGGREGATES",
    "Arrays",
    "Grader",
    "InputError",
    "Item",
    "Method",
    "Pass",
    "Plan",
    "RowGradients",
    "Shapes",
    "Shard",
    "VariantType",
    "gradient_bytes",
]

# NumPy arrays of any type, by name. They are what one pass hands to the next.
Arrays = Mapping[str, NDArray[Any]]
# The shape of each parameter that `--parameters` has chosen, by its name.
Shapes = Mapping[str, Sequence[int]]
# Every value of `--aggregate`. A method supports them all if it returns a column for each line of `Shard.weights`.
AGGREGATES = ("mean", "max", "pooled", "group", "matrix")


class RowGradients(Protocol):
    """One parameter's gradients for some of a shard's rows, each that of the row's loss.

    `Shard.visit_gradients` hands these out. They are mostly kept as factors that are far smaller than the gradients, so
    prefer the other methods to `formed`. Every tensor is on the model's device.
    """

    @property
    def name(self) -> str:
        """The parameter's name in the model."""

    @property
    def shape(self) -> "Size":
        """The shape of the parameter, and so of one row's gradient."""

    @property
    def rows(self) -> list[int]:
        """The rows' indices in the shard. They may come in any order, and every result below follows it."""

    def dots(self, directions: "Tensor") -> "Tensor":
        """Return [rows, directions] in float64: each gradient's dot product with `directions`, [directions, *shape]."""

    def squared_norms(self) -> "Tensor":
        """Return [rows] in float64: each gradient's squared length. Add up the parameters' for a whole gradient's."""

    def dots_and_squares(self, directions: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return both `dots` and `squared_norms`, for less than they cost apart."""

    def add_to(self, totals: "Tensor", weights: "Tensor") -> None:
        """Add weighted sums of the gradients to `totals`, [sums, *shape], in place.

        `weights` is [sums, rows]. If it is on the CPU, its zeros cost nothing.
        """

    def formed(self) -> Iterator[tuple[list[int], "Tensor"]]:
        """Yield the gradients themselves, a few rows at a time: their indices in the shard, and [rows, *shape]."""

    def factors(self) -> tuple["Tensor", "Tensor"] | None:
        """Return the two factors of a linear layer's weight [m, n]: left [tokens, m] and right [tokens, n].

        For `nn.Linear`, left is the gradient at the layer's output and right is its input; GPT-2's layers have them the
        other way round. They cover the tokens of all the rows, and left.T @ right is the sum of the rows' gradients.
        The result is None for any other parameter, such as a stack of experts, for a tied one, and for one that is not
        on the fast path.
        """

    def projected(self, left: "Tensor", right: "Tensor") -> "RowGradients":
        """Return left.T @ G @ right for each gradient G of a matrix [m, n], without forming G.

        `left` is [m, p] and `right` is [n, q], and the result has the shape [p, q]. A stack of experts,
        [experts, m, n], gives [experts, p, q].
        """


class Shard(Protocol):
    """Some rows of the pool or of the references, in order. Rows that cannot be used are already left out.

    Every list and every returned array follows the order of `positions`, and an "index" counts in that order, from 0.
    Nothing is computed until it is asked for, and each call of a method runs the model again.

    For a method that reads tokens, a row longer than the model's window comes as several consecutive rows with the same
    position and text, one for each window. Its score is the mean of theirs, weighted by their numbers of targets.
    """

    # The rows, as text.

    @property
    def positions(self) -> list[int]:
        """Each row's position in its dataset, from 0."""

    @property
    def texts(self) -> list[str]:
        """Each row as plain text. It is empty for a row that came as token ids."""

    @property
    def conversations(self) -> list[list[dict[str, str]]]:
        """Each row as turns with a `role` and a `content`. A text is one turn of the assistant; token ids have none."""

    # The references, and the earlier passes.

    @property
    def reference_texts(self) -> list[str]:
        """Every usable reference as plain text."""

    @property
    def weights(self) -> NDArray[np.float64]:
        """How the references combine into columns of scores, as `--aggregate` asks: [columns, references].

        A column is the sum of the scores against each reference, with one line of these weights. By default there is
        one column, with equal weights that add up to 1 over all shards. In a pass over the references, the weights are
        for this shard's rows. In any other, they follow `reference_texts`.
        """

    @property
    def pooled(self) -> bool:
        """Whether references are to be averaged before they are scaled to length 1, and not after."""

    @property
    def results(self) -> Mapping[str, Arrays]:
        """What each earlier pass returned, by the pass's name, reduced over all of its shards."""

    # The model, for a method that has `needs_model`.

    def device_results(self, name: str) -> Mapping[str, "Tensor"]:
        """Return what an earlier pass returned, as tensors on the model's device.

        They stay there from one shard to the next, which saves copying gradients to a GPU again. Do not change them.
        """

    @property
    def model(self) -> "PreTrainedModel | PeftModel":
        """The model, frozen and with dropout off. Later jobs share it, so leave it as it was."""

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The model's tokenizer. Later jobs share this too."""

    @property
    def batch_tokens(self) -> int:
        """The most tokens that a method should put through the model at once, if it runs the model itself."""

    def next_token_logits(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yield each prompt's index, in any order, with the logits for the token after it, [vocabulary].

        Prompts are lists of token ids of the method's own making, and need not be the shard's rows.
        """

    # The rows as the model reads them, for a method that has `reads_tokens`.

    @property
    def tokens(self) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        """Each row's token ids, and which of them are targets. Both are [tokens]."""

    def losses(self) -> NDArray[np.float64]:
        """Return [rows]: each row's loss, which is the mean cross-entropy of its targets."""

    def reference_losses(self) -> NDArray[np.float64]:
        """Return [references]: the loss of every usable reference."""

    def hidden_states(self, *, weighted: bool = False) -> NDArray[np.float64]:
        """Return [rows, width]: the last layer's state at each row's last token.

        With `weighted`, return its mean over all the row's tokens instead, with the nth token weighted by n.
        """

    def token_states(self) -> Iterator[tuple[int, Sequence["Tensor"]]]:
        """Yield each row's index, in any order, with its states at its targets.

        There is one tensor [targets, width] for the embeddings, and then one for each layer.
        """

    # The gradients of the rows' losses, for the parameters that `--parameters` has chosen.

    def gradient_sums(self, weights: ArrayLike, *, unit: bool = False) -> Arrays:
        """Return weighted sums of the rows' gradients, as [sums, *shape] by parameter name. `weights` is [sums, rows].

        With `unit`, each row's gradient is first scaled to length 1, over all the parameters together.
        """

    def gradient_dots(self, directions: Arrays | Mapping[str, "Tensor"], *, unit: bool = False) -> NDArray[np.float64]:
        """Return [rows, directions]: each row's gradient dotted with directions laid out like `gradient_sums`' result.

        With `unit`, each row's gradient is first scaled to length 1. The directions are used as they are.
        """

    def visit_gradients(
        self,
        visit: Callable[[RowGradients], None],
        states: Callable[[list[int], Sequence["Tensor"]], None] | None = None,
    ) -> None:
        """Call `visit` with one parameter's gradients for some of the rows, until it has had each for every row.

        This is for what sums and dot products cannot do, such as fitting a curvature. `visit` is called during the
        backward pass, in no fixed order, and what it keeps stays in memory.

        From the same pass, `states` is called with some rows' indices, and a tensor [rows, width] for the embeddings
        and for each layer. That is the mean state over the tokens that predict a target.
        """

    @property
    def parameters(self) -> Mapping[str, "Tensor"]:
        """The model's own tensors that `--parameters` has chosen, by name."""

    def moments(self, name: str) -> tuple["Tensor", "Tensor", int] | None:
        """Return Adam's first and second moments for a parameter, on the model's device, and its number of steps.

        The result is None if the model has no optimiser state. A method that calls this sets `reads_training`.
        """

    # Control.

    def only(self, *indices: int) -> "Shard":
        """Return the rows at some indices, which must ascend, as a shard whose progress counts for this one."""

    def skip(self, index: int, reason: str) -> None:
        """Give a row no score, whatever the last pass returns for it. The user sees `reason`, as in "it is empty"."""

    def advance(self, rows: int) -> None:
        """Report that more rows are done. It raises if the job was cancelled, so call it in any long loop.

        The methods above that run the model call it themselves.
        """

    def notice(self, text: str) -> None:
        """Tell the user something, once however many shards say it."""


def _add(first: Arrays, second: Arrays) -> Arrays:
    """Add up the arrays of each name. They may be as large as the model, so the first is reused where it can be."""
    sums = {}
    for name, total in first.items():
        addend = second[name]
        can_reuse = total.flags.writeable and (total.shape, total.dtype) == (addend.shape, addend.dtype)
        sums[name] = np.add(total, addend, out=total if can_reuse else None)
    return sums


def gradient_bytes(shapes: Shapes) -> int:
    """Return the size of one gradient of some parameters, in float32."""
    return 4 * sum(math.prod(shape) for shape in shapes.values())


@dataclass(frozen=True)
class Pass:
    """One sweep over the pool or the references. Each shard's result is stored, so that a killed job resumes.

    Shards may run in any order and in different processes, so `run` must keep nothing between calls. What a later pass
    needs, it returns.
    """

    # The user sees it beside the progress bar, and later passes find this one's result under it in `Shard.results`.
    name: str
    # The last pass is over the pool, and returns scores: [rows, columns], or [rows] if there is one column. Any other
    # returns arrays by name.
    run: Callable[[Shard], Mapping[str, ArrayLike] | ArrayLike]
    # A pass over "results" has no rows and runs once. It is for what every worker must agree on, such as an inverse.
    over: Literal["pool", "references", "results"] = "pool"
    # Combines the results of two shards, in shard order. By default, arrays of the same name are added up.
    reduce: Callable[[Arrays, Arrays], Arrays] = _add
    # Whether all the rows come in one shard.
    whole: bool = False
    # Many columns are scored in blocks, and the passes are run again for each. A pass that does not depend on the
    # references can be shared by all the blocks instead.
    shared: bool = False
    # For an earlier pass over the pool: the most rows that it gets. They are drawn at random, alike in every run, and
    # it gets only the first window of each.
    sample: int | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to score rows. A subclass is a frozen dataclass: its fields are its options, its docstring its description.

    Give it as `--method FILE.py:Class`, or register it under the entry-point group `rowsift.methods`. The class
    variables below tell Rowsift what it needs, and a subclass sets those that differ.
    """

    # False for a method that reads only text, so that no model is loaded.
    needs_model: ClassVar[bool] = True
    # False for a method that judges each row on its own, as a quality classifier does.
    needs_references: ClassVar[bool] = True
    # Whether `--parameters` can change its scores.
    needs_gradients: ClassVar[bool] = True
    # What `--parameters` is for a model that has no adapter.
    default_parameters: ClassVar[str] = "all"
    # False if a column takes far less memory than a gradient, so that all can be scored at once.
    in_blocks: ClassVar[bool] = True
    # False for a method that cannot work in bfloat16, so that it is never given that to save memory.
    allows_bfloat16: ClassVar[bool] = True
    # False for a method that gives the model text of its own making, so that rows are not encoded.
    reads_tokens: ClassVar[bool] = True
    # Whether the model is a causal language model, or one for sequence classification.
    model_kind: ClassVar[Literal["language", "classifier"]] = "language"
    # The hub id of a model that belongs to the method, and is not the one whose data is being chosen.
    own_model: ClassVar[str | None] = None
    # Whether it reads the moments or the learning rates that training left beside the weights.
    reads_training: ClassVar[bool] = False
    # What the client does first: train to get Adam's moments, or fit a regressor to probes.
    preparation: ClassVar[Literal["warm-up", "regressor"] | None] = None
    # The values of `--aggregate` that it supports.
    aggregates: ClassVar[Sequence[str]] = ("mean",)
    # What a score is. It is stored with the scores.
    meaning: ClassVar[str] = "Higher means that training on the row makes the references more likely."
    # A score at or below this is no evidence that a row is like the references, and `clean` keeps such a row.
    # None means that the scale has no such point.
    neutral_score: ClassVar[float | None] = None
    # Stored scores are reused until this changes, or a plug-in's source does.
    version: ClassVar[str] = "1"

    def passes(self) -> Sequence[Pass]:
        """Return the passes, in the order in which they run. The last returns the scores."""
        raise NotImplementedError

    def weigh(self, rates: Sequence[float | None]) -> Sequence[float]:
        """Return the weight of each checkpoint's scores, when several are given. By default they count equally.

        `rates` has the mean learning rate that led to each, or None where that is not known.
        """
        return [1 / len(rates)] * len(rates)

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the most bytes that it keeps on the device, beside the model and a batch, to score so many columns.

        Rowsift plans a job's memory with this. By default it is a gradient for each column, if the method has
        `needs_gradients` and `in_blocks`.
        """
        return columns * gradient_bytes(shapes) if self.needs_gradients and self.in_blocks else 0

    def host_bytes(self, shapes: Shapes, rows: int | None) -> int:
        """Return the most bytes of the host's memory that it needs between passes, as to fit a model.

        `rows` counts the pool and the references, if that is known. On a CPU, Rowsift plans with this too.
        """
        return 0

    def depends_on(self) -> str:
        """Return anything outside the request that the scores depend on, such as the digest of a file that is read.

        It is part of the job's id, so that stored scores are not reused once it has changed.
        """
        return ""


@dataclass(frozen=True)
class Item:
    """A multiple-choice question: an original or a variant."""

    context: str
    choices: tuple[str, ...]
    # The index of the right choice.
    label: int
    # True where choices answer a question, as in MMLU; False where they continue the context, as in HellaSwag.
    asks: bool = False

    @property
    def answer(self) -> str:
        """The right choice."""
        return self.choices[self.label]

    @property
    def distractors(self) -> tuple[str, ...]:
        """The wrong choices, in order."""
        return self.choices[: self.label] + self.choices[self.label + 1 :]

    @property
    def language(self) -> Literal["en", "zh"]:
        """Chinese if more than a fifth of its characters are; a Chinese character stands for several letters."""
        text = self.context + "".join(self.choices)
        chinese_characters = sum("\u4e00" <= character <= "\u9fff" for character in text)
        return "zh" if 5 * chinese_characters > len(text) else "en"


@dataclass(frozen=True)
class Plan:
    """What the generator is asked for in one attempt. With no `fields`, it is not called."""

    # The name of each text to write, and what it should be.
    fields: Mapping[str, str] = field(default_factory=dict)
    # Texts that code chose, by name. The generator sees them beside the original's context and answer.
    given: Mapping[str, str] = field(default_factory=dict)


class VariantType:
    """A way to ask for the same knowledge again. Register a subclass under the entry-point group `rowsift.variants`.

    Its docstring's first paragraph is its definition, which the generator and the verifier read. Rowsift itself refuses
    copies and empty or repeated choices, and moves the answer to balance positions.
    """

    # False for a type that is right by construction. It then needs neither a generator nor a verifier.
    needs_model: ClassVar[bool] = True
    # Stored variants are reused until this changes, or a plug-in's source does.
    version: ClassVar[str] = "1"

    def unsuited(self, original: Item) -> str | None:
        """Return the reason why the type does not apply to an original, or None if it does."""
        return None

    def plan(self, original: Item, random: Random) -> Plan:
        """Return what to ask the generator for. Draw any choice from `random`, so that a run can be repeated."""
        return Plan()

    def assemble(self, original: Item, texts: Mapping[str, str], random: Random) -> Item:
        """Build the variant and set its label. `texts` holds the plan's given texts and its written fields."""
        raise NotImplementedError

    def fault(self, original: Item, variant: Item) -> str | None:
        """Return the reason why a variant, made here or elsewhere, cannot be of this type, as far as code can tell."""
        return None

    def control(self, original: Item) -> Item | None:
        """Return an item that looks like the type but keeps the original's answer, or None.

        If there is one, half of the type's items are controls, so that its wording alone gives no answer away.
        """
        return None

    def disassemble(self, original: Item, variant: Item) -> Mapping[str, str] | None:
        """Return the texts that would assemble into a variant like this, or None. The generator is trained on them."""
        return None


@dataclass(frozen=True, kw_only=True)
class Grader:
    """A way to grade generated answers. Its fields are its options, which `--grader-option KEY=VALUE` sets."""

    # Raise it with any change to the grades that does not show in the plug-in's own files.
    version: ClassVar[str] = "1"
    # How long it may take over one answer. A grader that takes longer fails its job.
    seconds: ClassVar[float] = 6

    def extract(self, output: str) -> str | None:
        """Return the answer in a model's output, or None if it has none. Any reasoning block is already removed."""
        return output.strip() or None

    def grade(self, answer: str, expected: str, record: Mapping[str, object]) -> bool | float:
        """Return whether the answer is right, or a grade from 0 to 1. `record` has all the test item's columns."""
        raise NotImplementedError
