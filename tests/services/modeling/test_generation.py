import numpy as np
import pytest
import torch

from rowsift_services.modeling.generation import generate
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import support

PROMPTS = [np.array(support.pair_tokens(row)[0][:-1], dtype=np.int32) for row in support.pairs(6)]


def greedy(model, prompt, count):
    ids = prompt.tolist()
    for _ in range(count):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("architecture", ["llama-untied", "gpt2", "neox"])
def test_a_batch_is_greedy_whatever_the_model_was_saved_with(tmp_path, architecture):
    base = support.save_model(tmp_path / "base", architecture)
    (base / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 5.0, "eos_token_id": 0}')
    adapter, tokenizer = support.save_adapter(tmp_path / "adapter", base), support.tokenizer()
    plain = support.load_plainly(base, adapter)
    expected = [tokenizer.decode(greedy(plain, prompt, 12), skip_special_tokens=True) for prompt in PROMPTS]
    outputs = generate(LanguageModel.load(base, adapter, LoadSpec("float64")), tokenizer, PROMPTS, 12, stops=[])
    assert [output.text for output in outputs] == expected
    assert all(output.cut_off for output in outputs)


def test_output_ends_at_a_stop_text_or_an_end_token(tmp_path):
    base, tokenizer = support.save_model(tmp_path, "llama-untied"), support.tokenizer()
    first, second = (greedy(support.load_plainly(base), prompt, 12) for prompt in PROMPTS[:2])
    model = LanguageModel.load(base, None, LoadSpec("float64"))
    model.unwrapped.generation_config.eos_token_id = [0, second[4]]
    outputs = generate(model, tokenizer, PROMPTS[:2], 12, stops=[tokenizer.decode(first[3:6])])
    assert [output.text for output in outputs] == tokenizer.batch_decode(
        [first[:3], second[:4]], skip_special_tokens=True
    )
    assert not any(output.cut_off for output in outputs)


def test_a_model_that_stays_loaded_keeps_its_own_settings_for_the_next_job(tmp_path):
    base = support.save_model(tmp_path, "llama-untied")
    (base / "generation_config.json").write_text('{"repetition_penalty": 5.0, "eos_token_id": 0}')
    model = LanguageModel.load(base, None, LoadSpec("float64"))
    generate(model, support.tokenizer(), PROMPTS, 2, stops=[])
    assert model.unwrapped.generation_config.repetition_penalty == 5
