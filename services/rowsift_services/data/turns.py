"""One turn of a conversation, from any layout into the form that chat templates expect."""

from typing import Any

from rowsift._records import dumps
from rowsift_services.data.fields import as_text, is_blank, parsed
from rowsift_services.data.rows import Unusable

Turn = dict[str, Any]

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt model function_call tool_call",
        "tool": "tool observation function function_response tool_response ipython",
    }.items()
    for name in names.split()
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Axolotl and ms-swift have their own names for it.
_WEIGHT = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read(value: Any) -> Turn:
    if not isinstance(value, dict):
        raise Unusable("a turn is not an object with a role and content")
    # Arrow gives every turn the keys of all the others, as nulls.
    turn = {key.strip().lower(): item for key, item in value.items() if item is not None and item != []}

    def take(*names: str) -> Any:
        found = [turn.pop(name) for name in names if name in turn]
        return next((one for one in found if not is_blank(one)), found[0] if found else None)

    speaker = str(take("role", "from")).strip().lower()
    if speaker not in _ROLES:
        raise Unusable(f"a turn has the unknown role {speaker[:40]!r}")
    role, content, calls = _ROLES[speaker], take("content", "value", "refusal"), take("tool_calls", "function_call")
    if speaker.endswith("_call"):
        content, calls = "", content
    if (weight := take(*_WEIGHT)) not in (None, 0, 1):
        raise Unusable("a turn has a weight other than 0 or 1")
    more = {"reasoning_content": as_text(take(*_REASONING), "reasoning").strip(), "tool_calls": _calls(calls)}
    more = {name: one for name, one in more.items() if one}
    if content is None and not more:
        raise Unusable("a turn has no content")
    return {**turn, "role": role, "content": _content(content, role), **more, **({"weight": 0} if weight == 0 else {})}


def listed(value: Any) -> list[Turn] | None:
    """The turns that a value holds, or None if it is anything else, such as a prompt's own text."""
    found = parsed(value) if not isinstance(value, str) or value.lstrip().startswith(("[", "{")) else None
    found = [found] if isinstance(found, dict) else found
    if isinstance(found, list) and found and all(map(_is_turn, found)):
        return [read(one) for one in found]
    return None


def tools(values: list[Any]) -> list[dict[str, Any]]:
    """ShareGPT, and OpenAI's older `functions`, give each definition bare."""
    if not all(isinstance(one, dict) for one in values):
        raise Unusable("a tool's definition is not an object")
    return [{"type": "function", "function": one} if "name" in one else one for one in values]


def exchange(prompt: str, reply: str) -> list[Turn]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def with_system(said: list[Turn], system: str | None) -> list[Turn]:
    """A conversation's own system prompt stands."""
    if system and not any(turn["role"] == "system" for turn in said):
        return [{"role": "system", "content": system}, *said]
    return said


def as_context(said: list[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in said]


def is_target(turn: Turn) -> bool:
    said = turn["content"].strip() or "tool_calls" in turn
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(said)


def _is_turn(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def _content(content: Any, role: str) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if isinstance(content, list | dict):
        if role == "tool":
            return dumps(content)
        raise Unusable("a turn has content that is not text")
    return as_text(content, "content")


def _is_text_part(part: Any) -> bool:
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        return False
    return part.keys() == {"text"} or part.get("type") in _TEXT_PARTS


def _calls(value: Any) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    found = parsed(value)
    return [_call(one) for one in (found if isinstance(found, list) else [found])]


def _call(value: Any) -> dict[str, Any]:
    function = value.get("function") or value if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
        raise Unusable("a tool call is not an object with a name and arguments")
    arguments: Any = next((function[key] for key in ("arguments", "parameters") if not is_blank(function.get(key))), {})
    # OpenAI sends them as text, which a template would put in quotes.
    arguments = found if isinstance(found := parsed(arguments), dict) else arguments
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": value["id"], **call} if value.get("id") else call
