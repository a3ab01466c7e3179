"""The reference of the command line."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tools.references.markdown import Blocks, code, link, prose, table
from tools.surface.cli import Command, Parameter, commands

# A flag that is not listed here, or that a command words in its own way, is described under that command.
_TOPICS = {
    "Output and services": "--json --store --target --token",
    "Reading rows": "--column --base-model --template --max-length --system --eos",
    "Running a model": "--precision --batch-tokens --fresh --workers",
    "Scoring": "--method --option --parameters --aggregate --block",
    "Budget": "--keep --keep-tokens --temperature --round-robin --group-by --max-share",
    "Training": "--tuning --objective --average --epochs --batch-size --learning-rate --schedule --warmup --decay "
    "--weight-decay --beta2 --clip --lora-rank --lora-alpha --lora-dropout --lora-modules",
    "Testing the rows": "--score-model --metric --draws --keep-leaks --train",
    "Evaluation": "--limit --mode --grader --grader-option --shots --examples --max-new-tokens",
    "Verification": "--verifier --aggregation --threshold",
    "Bench entrants": "--method --scores --option --score-model --output --setting",
    "Bench data": "--model --scale --data --seed --split --pool --reference",
}
# A command's only flag of a topic is described in place, unless more commands than this have it.
_FEW = 12
_DEFAULT = re.compile(r" ?\[(?:env: (\w+))?(?:; )?(?:default: (.*))?\]$")


def page() -> Blocks:
    root, *rest = commands()
    leaves = [one for one in rest if not one.is_group]
    uses = Counter(flag for command in leaves for flag in command.flags)
    topics = _shared(leaves, uses)
    yield "# Command line"
    yield table(("Command", "Does"), ((link(code(_word(one)), one.name), _summary(one)) for one in leaves))
    yield f"These may come before any command: {code(*(one.spellings[-1] for one in root.flags), '--help')}."
    for command in leaves:
        yield from _command(command, topics, uses)
    yield "## Shared flags"
    for title, flags in topics.items():
        yield f"### {title}"
        yield _table(flags)


def _shared(leaves: Sequence[Command], uses: Counter[Parameter]) -> dict[str, list[Parameter]]:
    """Each topic's flags, as the command that has the most of them in common with others words them."""
    topics: dict[str, list[Parameter]] = {}
    for title, names in _TOPICS.items():
        free = {flag for flag, count in uses.items() if count > 1}.difference(*topics.values())
        wanted = ([one for one in each.flags if one in free and one.spellings[-1] in names.split()] for each in leaves)
        topics[title] = max(wanted, key=lambda flags: (len(flags), sum(uses[one] for one in flags)))
    return {title: flags for title, flags in topics.items() if flags}


def _command(command: Command, topics: Mapping[str, Sequence[Parameter]], uses: Counter[Parameter]) -> Blocks:
    needed = (f"{one.spellings[0]} {_value(one)}" for one in command.flags if one.required)
    shared, mentions = set[Parameter](), []
    for title, flags in topics.items():
        taken, left = ([one for one in flags if (one in command.flags) == has] for has in (True, False))
        if len(taken) > 1 or any(uses[one] > _FEW for one in taken):
            shared.update(taken)
            word, named = ("only", taken) if len(taken) <= len(left) else ("without", left)
            limits = f" ({word} {code(*(one.spellings[-1] for one in named))})" if left else ""
            mentions.append(link(title.lower(), title) + limits)
    yield f"## {command.name}"
    yield prose(command.help)
    yield f"```\n{' '.join([command.name, *map(_value, command.arguments), *needed, '[FLAGS]'])}\n```"
    yield _table([*command.arguments, *(one for one in command.flags if one not in shared)])
    yield f"Shared flags: {', '.join(mentions)}." if mentions else ""


def _table(parameters: Iterable[Parameter]) -> str:
    return table(("Argument", "Means", "Default"), map(_row, parameters))


def _row(one: Parameter) -> tuple[str, str, str]:
    spelled = " ".join(filter(None, [", ".join(one.spellings + one.negations), _value(one)]))
    variable, default = found.groups() if (found := _DEFAULT.search(one.help)) else (None, None)
    if one.default is not None and one.type != "bool":
        default = code(str(one.default))
    defaults = ", or else ".join(filter(None, [variable and code(f"${variable}"), default]))
    label = code(spelled) + " (repeats)" * bool(one.many and one.spellings)
    return label, prose(_DEFAULT.sub("", one.help)), "required" if one.required else defaults


def _value(one: Parameter) -> str:
    name = one.metavar or {"bool": "", "int": "N", "float": "X"}.get(one.type, "TEXT")
    return f"{name}..." if one.many and not (one.spellings or name.endswith("...")) else name


def _word(command: Command) -> str:
    return command.name.removeprefix("rowsift ")


def _summary(command: Command) -> str:
    return prose(command.help.partition("\n\n")[0])
