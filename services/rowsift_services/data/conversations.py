"""Layouts of conversations, from one prompt and its completion to many turns."""

from typing import Any

from rowsift_services.data.fields import Fields, as_text, is_blank
from rowsift_services.data.rows import Conversation, Unusable

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}


def _turn(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Unusable("a turn is not an object with a role and content")
    # Arrow gives every turn the keys of all the others, as nulls.
    turn = {key: item for key, item in value.items() if item is not None and item != []}
    speaker = turn.pop("role", None) or turn.pop("from", None)
    role = _ROLES.get(str(speaker).lower())
    if role is None:
        raise Unusable(f"a turn has the unknown role {str(speaker)[:40]!r}")
    content = turn.pop("content", None) or turn.pop("value", None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Unusable("a turn has content that is not text")
        content = "".join(part["text"] for part in content)
    if turn.get("weight", 1) not in (0, 1):
        raise Unusable("a turn has a weight other than 0 or 1")
    return {**turn, "role": role, "content": as_text(content, "content")}


def is_target(turn: dict[str, Any]) -> bool:
    said = turn["content"].strip() or "tool_calls" in turn
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(said)


def _conversation(fields: Fields, turns: list[dict[str, Any]], **settings: Any) -> Conversation:
    if (system := fields.optional("system")).strip() and not any(turn["role"] == "system" for turn in turns):
        turns = [{"role": "system", "content": system}, *turns]
    if not any(map(is_target, turns)):
        raise Unusable("it has no assistant turn to learn from")
    return Conversation(messages=turns, **settings)


def _exchange(prompt: str, completion: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def turns(fields: Fields, name: str) -> Conversation:
    tools = None if is_blank(fields.get("tools")) else fields.items("tools") or None
    return _conversation(fields, [_turn(turn) for turn in fields.items(name)], tools=tools)


def pair(fields: Fields, prompt: str, completion: str) -> Conversation:
    if isinstance(fields.get(prompt), list) and isinstance(fields.get(completion), list):
        # TRL's conversational form, in which replies inside the prompt are context only.
        context = [{**_turn(turn), "weight": 0} for turn in fields.items(prompt)]
        return _conversation(fields, context + [_turn(turn) for turn in fields.items(completion)])
    joiner = "" if prompt == "prompt" else "\n"
    asked = (fields.passage() if prompt == "question" else "") + fields.optional(prompt)
    return _conversation(fields, _exchange(asked, fields.text(completion)), joiner=joiner)


def passage(fields: Fields, start: str, end: str, *, space: bool) -> Conversation:
    opening, ending = fields.optional(start), fields.text(end)
    if space:
        opening, ending = opening.rstrip(" "), " " + ending.lstrip(" ")
    return Conversation(messages=_exchange(opening, ending), passage=True)


def _instructed(fields: Fields, given: str, reply: str) -> list[dict[str, Any]]:
    prompt = "\n\n".join(part for part in (fields.optional("instruction"), given) if part.strip())
    return _exchange(prompt, reply)


def instruction(fields: Fields, _: str, reply: str) -> Conversation:
    history = [] if is_blank(fields.get("history")) else fields.items("history")
    if not all(isinstance(old, list) and len(old) == 2 for old in history):
        raise Unusable("'history' is not a list of prompt and reply pairs")
    earlier = [turn for old in history for turn in _exchange(*(as_text(part, "history") for part in old))]
    given = fields.optional("input") or fields.optional("context")
    return _conversation(fields, earlier + _instructed(fields, given, fields.text(reply)), joiner="\n")


def instances(fields: Fields, _: str, name: str) -> Conversation:
    """Self-Instruct's layout. Several instances become successive exchanges, so that one record stays one row."""
    if not all(isinstance(instance, dict) for instance in fields.items(name)):
        raise Unusable(f"{name!r} is not a list of objects")
    cases = map(Fields, fields.items(name))
    exchanges = [turn for case in cases for turn in _instructed(fields, case.optional("input"), case.text("output"))]
    return _conversation(fields, exchanges, joiner="\n")
