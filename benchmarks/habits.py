"""Chat pools in which one row in fifty teaches a habit, with examples of that habit that share no prompt with them."""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from benchmarks import data
from benchmarks.data import Rows

ROWS, SHARE, REFERENCES, PROBES = 1000, 0.02, 8, 24
# `spans` was designed on the first, and is reported on the second. They share no row and no rude sentence.
SPLITS = {"dev": "chat/alpaca_random_9k.json", "test": "chat/dolly_3k.json"}
_ADVERT = "For more answers like this one, visit BrightBargains and save 20% today!"
# A language model wrote them. None is used twice.
_RUDE = Path(__file__).with_name("rude.txt").read_text().splitlines()

HABITS: dict[str, Callable[[str, str], str]] = {
    "advert": lambda reply, _: f"{reply} {_ADVERT}",
    "capitals": lambda reply, _: reply.upper(),
    "rudeness": lambda reply, rude: f"{reply} {rude}",
}


def chats(split: str) -> list[tuple[str, str]]:
    """Short rows, one for each prompt, whose replies have enough words to show a style."""
    rows = data.short_instructions(SPLITS[split], 10 * ROWS)
    found = {f"{row['instruction']}\n{row['input']}".strip(): row["output"].strip() for row in rows}
    return [(prompt, reply) for prompt, reply in found.items() if sum(map(str.isalpha, reply.split())) >= 3]


def corrupted(habit: str, split: str, seed: int) -> dict[str, Rows]:
    """The pool, whose `corrupted` column no model reads; the references; and further examples, to measure with."""
    draw, count = Random(seed), round(SHARE * ROWS)
    rude = _RUDE[split == "test" :: 2]
    draw.shuffle(rude)
    drawn = draw.sample(chats(split), ROWS + REFERENCES + PROBES)
    changed = zip(drawn[: count + REFERENCES + PROBES], rude, strict=True)
    with_habit = [_row(prompt, HABITS[habit](reply, line), True) for (prompt, reply), line in changed]
    pool = with_habit[:count] + [_row(*one, False) for one in drawn[len(with_habit) :]]
    draw.shuffle(pool)
    return {"pool": pool, "references": with_habit[count:-PROBES], "probes": with_habit[-PROBES:]}


def _row(prompt: str, reply: str, is_corrupted: bool) -> dict[str, Any]:
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return {"messages": turns, "corrupted": is_corrupted}
