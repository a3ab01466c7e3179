"""Settings that every service shares. This module loads without torch, so that a finished job is found at once."""

from dataclasses import dataclass

from rowsift.errors import InputError
from rowsift_services.modeling.encoding.template_limits import check_template_limits

# Raise it with any change to the tokens or the targets that a row gets.
ENCODER_VERSION = "3"

# "User: ..." and "Assistant: ...", for a model that has no template of its own.
_PLAIN = (
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: "
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think> {% endif %}{{ turn.content | trim }}"
    # A call's id is random, so it is nothing to learn.
    "{% if turn.tool_calls %}{{ turn.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "{% if turn.role == 'assistant' %}{{ eos_token }}{% endif %}{% if not loop.last %}{{ '\n\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"
)
# The format of the DATE-LM paper.
_DATELM = (
    "{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content | trim }}"
    "{% if turn.role == 'assistant' %}{{ eos_token }}{% endif %}{% if not loop.last %}{{ '\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\n<|assistant|>\n' }}{% endif %}"
)
TEMPLATES = {"plain": _PLAIN, "datelm": _DATELM}


@dataclass(frozen=True)
class LoadSpec:
    """How a model's weights are held in memory. Every model is loaded through one.

    A job builds it from the flat fields of its own spec, once "auto" is resolved. It is never stored or hashed itself,
    so a new field here changes no job's id. It is part of the key under which a process keeps a model warm.
    """

    # "float32", "bfloat16" or "float64".
    precision: str
    # None is the process's GPU if it has one, and otherwise the CPU. On "meta", no weights are read or held.
    device: str | None = None
    # "nf4", or None for the weights as they were saved.
    quantization: str | None = None


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How rows become tokens and targets. `rowsift.options.EncodingOptions` says what each field means to a user.

    Every job's spec holds it whole, and hands it whole to `Encoder`. So on the server, a new option is one field here,
    annotated with `OmitWhen` so that stored work keeps its ids, and the code that reads it.
    """

    # "model", the name of one of TEMPLATES, or Jinja source. None is the model's own, or "plain" if it has none.
    template: str | None = None
    max_length: int | None = None
    # Whether the end-of-text token is a target.
    eos: bool = True
    # A system prompt for conversations that have none.
    system: str | None = None

    def __post_init__(self) -> None:
        if self._template_source is not None and "{" not in self._template_source:
            raise InputError(f"There is no template {self.template!r}. Give model, plain, datelm or a Jinja file.")
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"max_length cannot be {self.max_length}. Give at least 2 tokens.")

    def preflight(self) -> None:
        """Fail at once if the user's own template is broken, or would never finish."""
        if self._template_source is not None:
            check_template_limits(self._template_source)

    @property
    def _template_source(self) -> str | None:
        """The value of `template`, unless that is a template's name."""
        return None if self.template in ("model", *TEMPLATES) else self.template
