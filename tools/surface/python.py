"""The public Python names. They are found from the outside, so it does not matter which private module holds one."""

import ast
import dataclasses
import importlib
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from types import ModuleType
from typing import Any, Literal

MODULES = ("rowsift", "rowsift.errors", "rowsift_services.plugins")
UNSET: Any = inspect.Parameter.empty
_PROTOCOLS = ("__enter__", "__exit__")


@dataclass(frozen=True)
class Member:
    name: str
    kind: Literal["class", "function", "attribute", "constant"]
    doc: str = ""
    # An attribute's type, or what a function returns. Types are text, as the source spells them.
    type: str = ""
    value: Any = UNSET
    # Of a class, only if users make its instances themselves.
    parameters: list[inspect.Parameter] = field(default_factory=list)
    # Nearest first.
    bases: list[str] = field(default_factory=list)
    members: list["Member"] = field(default_factory=list)


def members(module_name: str) -> list[Member]:
    module = importlib.import_module(module_name)
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module_name)
    values = {name: getattr(module, name) for name in getattr(module, "__all__", None) or filter(_is_public, own)}
    return [_member(module, name, value) for name, value in values.items() if not inspect.ismodule(value)]


def constant(module: ModuleType, name: str) -> Member | None:
    """A name that a module assigns, with the assigned expression as its type."""
    for node in _tree(module).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return Member(name, "constant", _comment(module, node), ast.unparse(node.value), getattr(module, name))
    return None


def _member(module: ModuleType, name: str, value: Any) -> Member:
    if inspect.isclass(value):
        return _class(name, value)
    if inspect.isfunction(value):
        return _function(name, value)
    return constant(module, name) or Member(name, "constant", value=value)


def _class(name: str, kind: type) -> Member:
    found: dict[str, Member] = {}
    for owner in kind.__mro__:
        if owner.__module__.startswith("rowsift"):
            for one in _declared(owner):
                if _is_public(one.name) or one.name in _PROTOCOLS:
                    found.setdefault(one.name, one)
    # A base that cannot be imported by a public name is free to change.
    bases = [one.__name__ for one in kind.__mro__[1:-1] if one.__module__ in (*MODULES, "builtins")]
    parameters = list(inspect.signature(kind).parameters.values()) if dataclasses.is_dataclass(kind) else []
    doc = inspect.cleandoc(kind.__doc__ or "")
    return Member(name, "class", doc, parameters=parameters, bases=bases, members=list(found.values()))


def _declared(owner: type) -> Iterator[Member]:
    """Attributes that are set on `self` show only in the source."""
    module = importlib.import_module(owner.__module__)
    definition = next(one for one in _tree(module).body if isinstance(one, ast.ClassDef) and one.name == owner.__name__)
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            value = getattr(owner, node.name)
            if callable(value):
                yield _function(node.name, value)
            else:
                yield Member(node.name, "attribute", inspect.getdoc(value) or "", _text(node.returns))
            yield from _set_on_self(node)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            annotation = _text(getattr(node, "annotation", None))
            yield Member(name, "attribute", _comment(module, node), annotation, getattr(owner, name, UNSET))


def _set_on_self(method: ast.FunctionDef) -> Iterator[Member]:
    types = {node.target: _text(node.annotation) for node in ast.walk(method) if isinstance(node, ast.AnnAssign)}
    arguments = {one.arg: _text(one.annotation) for one in method.args.args}
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield Member(node.attr, "attribute", type=types.get(node) or arguments.get(node.attr, ""))


def _function(name: str, function: Any) -> Member:
    # The indentation of a method is valid under an `if`.
    source = inspect.getsource(function)
    tree = ast.parse(f"if True:\n{source}" if source[0] == " " else source)
    node = next(one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef))
    types = {one.arg: _text(one.annotation) for one in ast.walk(node.args) if isinstance(one, ast.arg)}
    given = inspect.signature(function).parameters.values()
    parameters = [
        one.replace(annotation=types.get(one.name) or _named(one.annotation)) for one in given if one.name != "self"
    ]
    return Member(name, "function", inspect.getdoc(function) or "", _text(node.returns), parameters=parameters)


def _named(annotation: Any) -> str:
    """For a parameter that a decorator added, which the function's source does not show."""
    text = re.sub(r"(\w+\.)+", "", inspect.formatannotation(annotation))
    return text.replace("str | PathLike[str]", "StrPath").replace("NoneType", "None")


@cache
def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _comment(module: ModuleType, node: ast.stmt) -> str:
    above = (linecache.getline(inspect.getfile(module), number).strip() for number in range(node.lineno - 1, 0, -1))
    return " ".join(reversed([line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), above)]))


def _text(node: ast.expr | None) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return "" if node is None else ast.unparse(node).replace("'", '"')


def _is_public(name: str) -> bool:
    return not name.startswith("_")
