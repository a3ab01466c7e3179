"""Rows that a chat template has already been applied to get one template, one start token and one end token."""

import pytest

from rowsift_services.data import transcripts
from rowsift_services.data.rows import Conversation, Question, Text
from tests import support
from tests.services.modeling.chats import chat, encoded, pair, shown, turns, vocabulary

CHAT_MODELS = ["chatml", "llama2", "llama3", "mistral", "gemma", "phi3", "phi4", "zephyr", "harmony"]
SYSTEM = {"role": "system", "content": "Route the ticket."}
DIALOGUE = [SYSTEM, *turns("My parcel is late.", "Send it to shipping.", "And the refund?", "That is for billing.")]


def written(family, messages, prompt=False):
    """As a user would have prepared it, with transformers."""
    return vocabulary(family).tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)


def as_turns(messages):
    return Conversation(messages=messages, joiner=None)


def targets(text):
    return [piece.partition("⟧")[0] for piece in text.split("⟦")[1:]]


@pytest.mark.parametrize("family", [*CHAT_MODELS, "unknown"])
def test_a_text_in_the_models_own_format_has_the_tokens_of_its_turns(family):
    ours = shown(family, Text(text=written(family, DIALOGUE)))
    expected = shown(family, as_turns(DIALOGUE))
    # Phi-3's template writes a second end token, which is no target. Harmony's writes today's date.
    assert ours.partition("Reasoning:")[2 * (family == "harmony")] == (
        expected.partition("Reasoning:")[2 * (family == "harmony")].removesuffix("«<|endoftext|>»")
    )


@pytest.mark.parametrize("family", [*CHAT_MODELS, "unknown"])
def test_a_pair_in_the_models_own_format_teaches_its_completion_and_one_end_token(family):
    prompt, eos = written(family, DIALOGUE[:-1], prompt=True), vocabulary(family).tokenizer.eos_token
    rest = written(family, DIALOGUE).removeprefix(prompt)
    expected = targets(shown(family, as_turns(DIALOGUE)))[-1:]
    assert targets(shown(family, pair(prompt, rest))) == expected
    assert targets(shown(family, pair(prompt, rest + eos))) == expected
    (bare,) = targets(shown(family, pair(prompt, "That is for billing.")))
    assert bare.replace(" ", "") == expected[0].replace(" ", "")
    assert "already hold" in encoded(family, pair(prompt, rest)).notes[0]


@pytest.mark.parametrize("family", ["llama3", "phi4", "base"])
@pytest.mark.parametrize("made_for", CHAT_MODELS)
def test_text_that_was_made_for_another_model_gets_this_models_template(made_for, family):
    # Gemma's template folds a system prompt into the first turn.
    messages = DIALOGUE[1:] if made_for == "gemma" else DIALOGUE
    text, prompt = written(made_for, messages), written(made_for, messages[:-1], prompt=True)
    assert shown(family, Text(text=text)) == shown(family, as_turns(messages))
    earlier = [turn | {"weight": 0} for turn in messages[:-1]]
    assert shown(family, pair(prompt, text.removeprefix(prompt))) == shown(family, as_turns([*earlier, messages[-1]]))
    assert ("does not fit" in encoded(family, Text(text=text)).notes[0]) == (made_for != family)


def test_harmonys_reasoning_and_tool_calls_survive_the_change_of_template():
    call = {"type": "function", "function": {"name": "track", "arguments": {"parcel": 7}}}
    calling = turns("Where is it?", {"content": "", "tool_calls": [call]})
    thinking = turns("Where is it?", {"content": "In Leeds.", "reasoning_content": "Look it up."})
    # Harmony's template has its own name for reasoning, which older releases of transformers do not fill in.
    in_its_own_words = turns("Where is it?", {"content": "In Leeds.", "thinking": "Look it up."})
    for messages, as_written in ((calling, calling), (thinking, in_its_own_words)):
        assert shown("qwen3", Text(text=written("harmony", as_written))) == shown("qwen3", as_turns(messages))


def test_the_results_of_tools_are_no_targets_in_mistrals_format():
    results = "[TOOL_RESULTS]7[/TOOL_RESULTS][TOOL_RESULTS]8[/TOOL_RESULTS]"
    text = f"<s>[AVAILABLE_TOOLS][][/AVAILABLE_TOOLS][INST]Where?[/INST][TOOL_CALLS]track{{}}</s>{results}Leeds</s>"
    assert targets(shown("mistral", Text(text=text))) == ["[TOOL_CALLS]track{}«</s>»", "Leeds«</s>»"]


ASKED = "<|im_start|>user\nLate?<|im_end|>\n"
KEPT = "«<|im_start|>»user\nLate?«<|im_end|>»\n«<|im_start|>»assistant\n"


@pytest.mark.parametrize(
    ("family", "row", "expected"),
    [
        ("chatml", pair(ASKED, "<|im_start|>assistant\nYes<|im_end|>"), KEPT + "⟦Yes«<|im_end|>»⟧\n"),
        ("chatml", pair(ASKED + "<|im_start|>assistant\nIt", " is"), KEPT + "It⟦ is«<|im_end|>»⟧\n"),
        ("qwen3", pair(ASKED + "<|im_start|>assistant", "Yes"), shown("qwen3", chat("Late?", "Yes"))),
        (
            "chatml",
            Text(text=f"{ASKED}<|im_start|>assistant\nYes<|im_end|>\n<|im_start|>assistant\n"),
            KEPT + "⟦Yes«<|im_end|>»⟧\n",
        ),
        (
            "chatml",
            Text(text=f"{ASKED}<|im_start|>assistant\nSend <|im_end|> last.<|im_end|><|endoftext|>"),
            KEPT + "⟦Send <|im_end|> last.«<|im_end|>»⟧\n",
        ),
        ("chatml base", Text(text=f"{ASKED}<|im_start|>assistant\nYes"), KEPT + "⟦Yes«<|im_end|>»⟧"),
        (
            "chatml",
            Question(question="", prompt=f"{ASKED}<|im_start|>assistant\n", choices=["No", "Yes"], label=1),
            KEPT + "⟦Yes«<|im_end|>»⟧\n",
        ),
        ("llama2", Text(text="<s><s>[INST] Late? [/INST] Yes"), "«<s>»[INST] Late? [/INST]⟦ Yes«</s>»⟧"),
        (
            "qwen3",
            Text(text="\ufeff<|im_start|>user\nLate?\n<|im_start|>assistant\nYes"),
            shown("qwen3", chat("Late?", "Yes")),
        ),
        (
            "chatml",
            Text(text="<|im_start|>user Late?<|im_end|> <|im_start|>assistant Yes<|im_end|>"),
            "«<|im_start|>»user Late?«<|im_end|>» «<|im_start|>»assistant⟦ Yes«<|im_end|>»⟧\n",
        ),
        ("chatml", Text(text=ASKED), "it already holds a chat template, with no reply in it to learn from"),
    ],
)
def test_templated_rows_that_were_cut_in_other_places(family, row, expected):
    assert shown(family, row) == expected


@pytest.mark.parametrize(
    ("family", "row", "clean"),
    [
        ("base", Text(text="The box is late.<eos>\n"), Text(text="The box is late.")),
        ("base", Text(text="<s> The box is late. </s>"), Text(text="The box is late.")),
        ("base", pair("The box", " is late<eos><eos>"), pair("The box", " is late")),
        ("base", pair("Late?", " yes </s>"), pair("Late?", " yes")),
        ("chatml", pair("Late?", "Yes.<|im_end|>\n"), pair("Late?", "Yes.")),
        ("gemma", pair("<bos>Late?", "Yes<end_of_turn>\n<eos>"), pair("Late?", "Yes")),
        ("llama3", chat("Late?", "Yes.<|eot_id|>"), chat("Late?", "Yes.")),
    ],
)
def test_start_and_end_tokens_that_a_row_brings_are_not_doubled(family, row, clean):
    assert shown(family, row) == shown(family, clean)
    assert (encoded(family, clean).notes, "already had" in encoded(family, row).notes[0]) == ((), True)


def test_the_models_own_start_token_is_kept_once():
    assert shown("base", Text(text="<bos><bos>The box")) == "«<bos>»⟦The box«<eos>»⟧"


@pytest.mark.parametrize(
    "text",
    [
        "[INST] and [/INST] stand around a prompt.",
        "<|im_start|>user opens a turn, and <|im_end|> closes it.",
        "<|im_start|>user comes before <|im_start|>assistant does.",
        "A log:\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello",
        "<s>Ten</s> five pounds, or <s>six</s>",
        "<s> is how Llama starts.",
        "A text ends with </s>",
        "<|user|> and <|assistant|> are Zephyr's headers.",
    ],
)
def test_text_that_only_mentions_markers_is_left_whole(text):
    assert transcripts.format_of(Text(text=text)) is None
    assert shown("base", Text(text=text)).replace("⟦", "") == f"{text}«<eos>»⟧"


def test_every_job_reads_a_templated_pair_as_its_turns_and_says_so(client, tmp_path):
    model = support.save_model(tmp_path, chat=True)
    plain = [{"messages": turns("Where is the box?", reply)} for reply in ("It is late.", "Send it back.")]
    prompt = "<start_of_turn>user\nWhere is the box?<end_of_turn>\n<start_of_turn>model\n"
    gemma = [{"prompt": prompt, "completion": f"{row['messages'][1]['content']}<end_of_turn>\n"} for row in plain]
    scores = client.score(gemma, plain[:1], method="grad-sim", model=model)
    measured, expected = (client.eval(rows, model, mode="loss") for rows in (gemma, plain))
    assert scores.records()[0]["score"] == pytest.approx(1, abs=1e-5)
    assert measured.summary["metrics"]["loss"] == expected.summary["metrics"]["loss"]
    for notices in (scores.notices, measured.notices, client.inspect(gemma, model=model).summary["encoded"]["unread"]):
        assert any("2 of 2" in notice and "already hold the Gemma chat template" in notice for notice in notices)
