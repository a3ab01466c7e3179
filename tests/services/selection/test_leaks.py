import pytest

from rowsift_services.selection.leaks import LeakFinder
from tests import support

FRAME = "Read the sentence below with great care, and then say which of the words in it is a noun: "
ITEMS = [
    {"question": "Which gas do green plants take from the air in daylight?", "choices": ["neon", "CO2"], "label": 1},
    {"question": "Why is the sea salty?", "choices": ["rivers bring minerals", "fish"], "label": 0},
    {"context": "Fossils are", "choices": ["old", "new"], "label": 0},
    {"context": "She opened the old tin and found, under the letters, a small brass", "continuation": "key"},
    {"question": "植物在白天从空气中吸收哪种气体", "answer": "二氧化碳"},
    *({"question": FRAME + words, "answer": "x"} for words in ("dogs bark", "rain fell", "ice melts", "time flies")),
    {"question": "What is 12 + 7?", "answer": "19"},
    {"sentence": "Ann gave Bo the tea since _ was not thirsty then.", "option1": "Ann", "option2": "Bo", "answer": "1"},
]


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("Quiz!\nWHICH gas do green plants take from the air, in daylight", [0]),
        ("which gas do green plants take from the air in summer? CO2", [0]),
        ("Which gas do divers breathe from the air in their tanks?", []),
        ("Q: why is the sea salty? A: Because rivers bring minerals.", [1]),
        ("Why is the sea salty? Nobody here knows.", []),
        ("Fossils are old.", [2]),
        ("Fossils are found in rock that is old.", []),
        ("Later. She opened the old tin and found under the letters a small brass key. Then", [3]),
        ("请问植物在白天从空气中吸收哪种气体呢", [4]),
        (FRAME + "rain fell", [6]),
        (FRAME + "birds sing", []),
        ("What is 12 + 7? 19", [9]),
        ("Ann gave Bo the tea since Ann was not thirsty then.", [10]),
        ("Fill in: Ann gave Bo the tea since ___ was not thirsty then.", [10]),
        ("What is 12 - 7? Not 19", []),
    ],
)
def test_what_counts_as_a_leak(text, items):
    finder = LeakFinder({entry.position: entry.row for entry in support.entries(ITEMS)})
    assert finder.find(text) == items


def test_real_test_items_are_found_and_real_training_rows_are_not():
    test, train = (
        support.read_jsonl(support.real_data(f"benchmarks/gsm8k/{name}.jsonl")) for name in ("test", "train")
    )
    finder = LeakFinder({entry.position: entry.row for entry in support.entries(test)})
    assert all(number in finder.find(f"Solve this. {row['question'].upper()}") for number, row in enumerate(test))
    assert sum(bool(finder.find(entry.row.text)) for entry in support.entries(train)) <= 0.001 * len(train)


@pytest.mark.parametrize("name", ["winogrande", "arc_easy", "piqa", "sciq", "boolq", "copa", "openbookqa"])
def test_every_item_of_a_real_benchmark_leaks_itself(name):
    entries = support.entries(support.read_jsonl(support.real_data(f"benchmarks/{name}/validation.jsonl")))
    finder = LeakFinder({entry.position: entry.row for entry in entries})
    assert [entry.position for entry in entries if entry.position not in finder.find(entry.row.text)] == []
