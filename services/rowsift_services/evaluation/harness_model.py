"""The model as lm-eval sees it. lm-eval makes the tokens, and Rowsift runs them within the job's memory plan."""

import math
from collections.abc import Sequence

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import PreTrainedTokenizerBase

from rowsift.errors import InputError
from rowsift_services.modeling import generation
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.model import NAN_MESSAGE, LanguageModel

# The two texts, the context's tokens and the continuation's tokens.
_TokenizedRequest = tuple[object, list[int], list[int]]


class HarnessModel(HFLM):  # type: ignore[misc]
    """Answers lm-eval's requests in batches of the model's `batch_tokens`.

    lm-eval's own code would hold the logits of every token of a batch twice, and add them up in the model's precision.
    """

    def __init__(self, model: LanguageModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(pretrained=model.network, tokenizer=tokenizer, backend="causal")
        self._language_model = model

    def _loglikelihood_tokens(self, requests: Sequence[_TokenizedRequest], **_: object) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would write it."""
        rows = [self._as_row(context, continuation) for _, context, continuation in requests]
        likelihoods = self._language_model.likelihoods(rows)
        if any(math.isnan(likelihood.log_probability) for likelihood in likelihoods):
            raise InputError(NAN_MESSAGE)
        return [(likelihood.log_probability, likelihood.is_greedy) for likelihood in likelihoods]

    def generate_until(self, requests: Sequence[Instance], **_: object) -> list[str]:
        """Continue each prompt, with as many at a time as the plan has room for."""
        prompts, settings = zip(*(request.args for request in requests), strict=True)
        limits = [normalize_gen_kwargs(values, self.max_gen_toks)["max_gen_toks"] for values in settings]
        # lm-eval cuts a prompt so that its continuation fits in the model's window.
        lengths = [
            min(len(self.tok_encode(prompt)), self.max_length - limit)
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        outputs: dict[int, str] = {}
        for indices in generation.prompt_batches(self._language_model, lengths, limits):
            self.batch_size_per_gpu = len(indices)
            texts = super().generate_until([requests[index] for index in indices], disable_tqdm=True)
            outputs.update(zip(indices, texts, strict=True))
        return [outputs[index] for index in range(len(requests))]

    def _as_row(self, context: list[int], continuation: list[int]) -> Encoded:
        """Return a request as a row whose targets are the continuation. A long one loses its start, as in lm-eval."""
        if not 0 < len(continuation) <= self.max_length:
            raise InputError(
                f"The task has an answer of {len(continuation):,} tokens, and the model can score from 1 to "
                f"{self.max_length:,}. Mend the task, or give a model with a longer context."
            )
        # The last token is only predicted, and so needs no place in the model's window.
        ids = np.array((context + continuation)[-(self.max_length + 1) :], np.int32)
        return Encoded(ids, targets=np.arange(len(ids)) >= len(ids) - len(continuation))
