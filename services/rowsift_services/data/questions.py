"""Layouts of benchmarks. Prompts are those of lm-eval's zero-shot tasks, so that accuracies can be compared."""

import re
from typing import Any

from rowsift.errors import InputError
from rowsift_services.data.fields import Fields, as_text, is_blank, parsed
from rowsift_services.data.rows import Question, Unusable

# The column of a review sheet that holds the whole variant, out of a spreadsheet's reach.
SHEET = "variant_json"
CUE = "\nAnswer:"

_OPTION = re.compile(r"((choice|option|opt|answer)_?\(?[a-j0-9]|\(?[a-j])[).:]?")


def _cue(question: str) -> str:
    return f"Question: {question}{CUE}"


def _asked(fields: Fields, question: str) -> str:
    """A question, after any passage that it is about."""
    return fields.passage() + _cue(question)


def _choices(values: Any) -> list[str]:
    if not isinstance(values, list) or len(values) < 2:
        raise Unusable("it does not have a list of at least two choices")
    if any(map(is_blank, values)):
        raise Unusable("one of its choices is empty")
    return [as_text(value, "choices") for value in values]


def _are_numbers(values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)


def listed(fields: Fields, stem: str, name: str, label: str) -> Question:
    """A question is cued, and a context or a stem is left bare."""
    question, values = fields.text(stem), fields.nested(name)
    choices = _choices(given := values.get("text") if isinstance(values, dict) else values)
    # ARC names its choices itself, sometimes with numbers counted from 1.
    keys = values.get("label") if isinstance(values, dict) else None
    if isinstance(keys, list) and fields.answer(label) in keys[: len(choices)]:
        index = keys.index(fields.answer(label))
    else:
        index = fields.label(label, choices, numeric=_are_numbers(given))
    prompt = _asked(fields, question) if stem == "question" else question
    return Question(question=question, prompt=prompt, choices=choices, label=index)


def reviewed(fields: Fields, name: str) -> Question:
    record = fields.nested(name)
    if not isinstance(record, dict):
        raise Unusable(f"{name!r} is not the JSON that was written there")
    return listed(Fields(record), "context", "choices", "label")


def columns(fields: Fields, stem: str, *names: str) -> Question:
    """One column for each choice, and then the label's."""
    *options, label = names
    if options == list("abcd"):
        options += "efghij"
    given = [fields.get(name) for name in options]
    while given and is_blank(given[-1]):
        given.pop()
    question, choices = fields.text(stem), _choices(given)
    index = fields.label(label, choices, lettered=options[0] == "a", numeric=_are_numbers(given))
    return Question(question=question, prompt=_asked(fields, question), choices=choices, label=index)


def hellaswag(fields: Fields, stem: str, endings: str, label: str) -> Question:
    def tidy(text: str) -> str:
        """Removes WikiHow's section markers."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = fields.text(stem)
    if fields.optional("ctx_a"):
        context = f"{fields.optional('ctx_a')} {fields.optional('ctx_b').capitalize()}"
    activity = fields.optional("activity_label")
    choices = _choices([tidy(ending) for ending in _choices(fields.nested(endings))])
    prompt = tidy(f"{activity}: {context}" if activity else context)
    return Question(question=tidy(context), prompt=prompt, choices=choices, label=fields.label(label, choices))


def sciq(fields: Fields, stem: str, right: str, *wrong: str) -> Question:
    question, answer = fields.text(stem), fields.answer(right)
    # The file's order would make one letter always right.
    choices = sorted(_choices([answer, *map(fields.get, wrong)]))
    prompt = f"{fields.optional('support').lstrip()}\n{_cue(question)}"
    return Question(question=question, prompt=prompt, choices=choices, label=choices.index(answer))


def boolq(fields: Fields, stem: str, passage: str, label: str) -> Question:
    truth = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}.get(fields.answer(label).strip().lower())
    question, text = fields.text(stem), fields.text(passage)
    if truth is None:
        return Question(question=question, prompt=f"{text}\n{_cue(question)}", answer=fields.answer(label))
    return Question(question=question, prompt=f"{text}\n{_cue(question + '?')}", choices=["no", "yes"], label=truth)


def copa(fields: Fields, stem: str, first: str, second: str, asked: str, label: str) -> Question:
    link = {"cause": "because", "effect": "therefore"}.get(fields.text(asked))
    if link is None:
        raise Unusable(f"{asked!r} is neither 'cause' nor 'effect'")
    premise = fields.text(stem).strip()
    choices = [choice[0].lower() + choice[1:] for choice in _choices([fields.get(first), fields.get(second)])]
    prompt = f"{premise.rstrip('.!?')} {link}"
    return Question(question=premise, prompt=prompt, choices=choices, label=fields.label(label, choices))


def winogrande(fields: Fields, stem: str, first: str, second: str, label: str) -> Question:
    sentence, choices = fields.text(stem), _choices([fields.get(first), fields.get(second)])
    before, _, after = sentence.partition("_")
    if not after.strip():
        raise Unusable(f"{stem!r} has no '_' with words after it")
    index = fields.label(label, choices, first=1)
    return Question(question=sentence, prompt=before, choices=choices, label=index, suffix=after.strip())


def free(fields: Fields, stem: str, name: str) -> Question:
    """GSM8K ends its worked solutions with "#### number"; any other answer is compared as a phrase."""
    question, answer = fields.text(stem), fields.answer(name)
    options = [column for column in fields.values if _OPTION.fullmatch(column) and not is_blank(fields.get(column))]
    if len(options) < 2 and re.fullmatch(r"[A-J]", answer.strip()):
        options = [column for column, value in fields.values.items() if isinstance(parsed(value), list)][:1] * 2
    if len(options) > 1:
        raise InputError(f"it seems to have choices. Say so with `--column choices={','.join(dict.fromkeys(options))}`")
    final = answer.rpartition("####")[2].strip()
    numeric = re.fullmatch(r"-?([0-9]+|[0-9]{1,3}(,[0-9]{3})+)(\.[0-9]+)?", final)
    return Question(
        question=question,
        prompt=_asked(fields, question),
        answer=final,
        solution=answer,
        grader="number" if numeric else "phrase",
    )


def bbh(fields: Fields, stem: str, name: str) -> Question:
    question, answer = fields.text(stem), fields.answer(name)
    return Question(
        question=question,
        prompt=f"Q: {question}\nA:",
        answer=answer,
        solution=fields.optional("solution") or None,
        preamble=fields.optional("description"),
    )
