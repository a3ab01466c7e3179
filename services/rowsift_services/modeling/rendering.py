"""From a row to its text, and the spans of that text that are targets."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from rowsift.errors import InputError
from rowsift_services.data.conversations import is_target
from rowsift_services.data.rows import Conversation, Question, Text, Unusable
from rowsift_services.modeling.settings import TEMPLATES, Encoding

Span = tuple[int, int]

# Code points that Unicode sets aside for a program's own use, so that no text has them.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]
    # The end-of-text tokens that are targets. A row with no other target teaches nothing.
    ends: list[Span]
    # A model's own template writes its start token, and a second one would be wrong.
    needs_start: bool = True


class Renderer:
    def __init__(self, tokenizer: Any, settings: Encoding) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        if settings.template == "model" and not tokenizer.chat_template:
            raise InputError("The model has no chat template. Leave out --template, or give plain, datelm or a file.")
        if not tokenizer.eos_token:
            raise InputError("The model's tokenizer has no end-of-text token. Set its eos_token, and save it again.")
        name = settings.template or ("model" if tokenizer.chat_template else "plain")
        self._source = None if name == "model" else TEMPLATES.get(name, name)
        self._built_in = name in TEMPLATES
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        endings = sorted({tokenizer.eos_token, *special}, key=len, reverse=True)
        self._ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, endings))})")

    def render(self, row: Text | Conversation | Question) -> Rendered:
        if isinstance(row, Text):
            return self._bare("", row.text)
        if isinstance(row, Question):
            context, reply = row.pair()
            if self._settings.template is None or row.suffix is not None:
                return self._bare(context, reply)
            turns = [{"role": "user", "content": context}, {"role": "assistant", "content": reply.lstrip()}]
            return self._chat(Conversation(messages=turns))
        untemplated = self._settings.template is None and not self._tokenizer.chat_template
        simple = [turn["role"] for turn in row.messages] == ["user", "assistant"] and not _has_tools(row)
        if row.passage or (untemplated and simple):
            return self._bare(row.messages[0]["content"] + row.joiner, row.messages[1]["content"])
        return self._chat(row)

    def _bare(self, context: str, target: str) -> Rendered:
        text = context + target
        if not self._settings.eos:
            return Rendered(text, [(len(context), len(text))], [])
        whole = text + self._tokenizer.eos_token
        return Rendered(whole, [(len(context), len(text))], [(len(text), len(whole))])

    def _chat(self, row: Conversation) -> Rendered:
        text = self._apply(row, row.messages)
        spans = self._spans_by_marks(row, text) or self._spans_by_prefixes(row, text)
        ends = [found.span() for _, end in spans if self._settings.eos and (found := self._ending.match(text, end))]
        return Rendered(text, spans, ends, needs_start=self._built_in)

    def _spans_by_marks(self, row: Conversation, text: str) -> list[Span] | None:
        """Marks each reply and sees where the marks land. Searching for a reply's text could find another copy."""
        if any("tool_calls" in turn or "reasoning_content" in turn for turn in row.messages):
            return None
        turns = [{**turn, "content": _marked(turn["content"])} if is_target(turn) else turn for turn in row.messages]
        marked = self._apply(row, turns)
        found = list(re.finditer(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}", marked))
        if len(found) != sum(map(is_target, row.messages)) or re.sub(f"[{_OPEN}{_CLOSE}]", "", marked) != text:
            return None
        return [(match.start() - 2 * n, match.end() - 2 * n - 2) for n, match in enumerate(found)]

    def _spans_by_prefixes(self, row: Conversation, text: str) -> list[Span]:
        """For turns that the template builds from more than their content, such as tool calls."""
        spans = []
        for index, turn in enumerate(row.messages):
            if not is_target(turn):
                continue
            before = self._apply(row, row.messages[:index], prompt=True) if index else None
            through = self._apply(row, row.messages[: index + 1]).rstrip()
            if before is None or not (text.startswith(before) and text.startswith(through)):
                raise Unusable("the chat template rewrites its turns, so their targets are unknown")
            silent = {key: value for key, value in turn.items() if key != "tool_calls"}
            if "tool_calls" in turn and through == self._apply(row, [*row.messages[:index], silent]).rstrip():
                raise Unusable("the chat template leaves out its tool calls; try --template plain")
            endings = [found for found in self._ending.finditer(through, len(before)) if found.end() == len(through)]
            spans.append((len(before), endings[0].start() if endings else len(through)))
        return spans

    def _apply(self, row: Conversation, turns: list[dict[str, Any]], *, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                turns, tools=row.tools, chat_template=self._source, add_generation_prompt=prompt, tokenize=False
            )
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template is broken at line {error.lineno}: {error} Mend it.") from None
        except Exception as error:
            # A template is the user's program, and can fail in any way.
            raise Unusable(f"the chat template refuses it ({str(error)[:200]})") from None


def _has_tools(row: Conversation) -> bool:
    return bool(row.tools) or any("tool_calls" in turn for turn in row.messages)


def _marked(content: str) -> str:
    """The marks go inside any outer space, which a template may trim."""
    core = content.strip()
    return content.replace(core, f"{_OPEN}{core}{_CLOSE}", 1)
