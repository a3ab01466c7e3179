"""The back end that generates with vLLM: a sidecar, or a child process that Rowsift supervises."""

import json
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

from rowsift.errors import PreconditionError
from rowsift_services.runtime import endpoints, settings
from rowsift_services.runtime.endpoints import ApiServer, RequestFailure
from rowsift_services.variantgen import remote
from rowsift_services.variantgen.generation import PROMPT_TOO_LONG, Completion, GenerationRequest
from rowsift_services.variantgen.remote import ApiAnswer, HttpBackend
from rowsift_services.variantgen.supervisor import VllmProcess
from rowsift_services.variants.prompts import COLON, COMMA, ReplySchema

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE_WORD = "ready"
_JSON_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
# A vLLM that Rowsift starts must first load the model.
_STARTUP_SECONDS = 600
# A model's own generation settings would otherwise fill these in.
_NEUTRAL_SAMPLING = {"temperature": 0, "top_p": 1, "top_k": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class RequiredModel:
    """The generator that vLLM must serve: a base model, and perhaps an adapter on it."""

    # Any name under which a server might have the right base model, the plainest first.
    base_names: tuple[str, ...]
    # The adapter's name holds its digest, so a server can never answer with an earlier one.
    adapter_name: str
    adapter: Path | None


class ServedModel(TypedDict):
    """An entry in vLLM's list of models."""

    # The name that requests use.
    id: str
    # The hub id or the folder that it was loaded from.
    root: NotRequired[str | None]
    # For an adapter, its base.
    parent: NotRequired[str | None]
    max_model_len: NotRequired[int | None]


def schema_as_regex(schema: ReplySchema) -> str:
    """Return a pattern for the schema's objects, laid out as a trained generator has learnt.

    Given the schema itself, vLLM allows either endless whitespace or none. With none, trained fields come out empty.
    """
    members = []
    for name in schema["properties"]:
        escaped_name = re.sub(r"([^\w\s\"-])", r"\\\1", json.dumps(name, ensure_ascii=False))
        members.append(escaped_name + COLON + _JSON_STRING)
    return r"\{" + COMMA.join(members) + r"\}"


def list_models(server: ApiServer) -> list[ServedModel]:
    """Return the base models and the adapters that a server has loaded."""
    try:
        served: list[ServedModel] = remote.call(server, "models").json()["data"]
        return [{**model} for model in served]
    except (ValueError, LookupError, TypeError):
        raise PreconditionError("What answers at ROWSIFT_VLLM_URL is not vLLM. Correct the address.") from None


def keep_base_models(served: Sequence[ServedModel]) -> list[ServedModel]:
    return [model for model in served if not model.get("parent")]


def find_base_model(served: Sequence[ServedModel], names: Sequence[str]) -> ServedModel:
    """Return the served model that is the generator's base. It is an error if there is none."""
    bases = keep_base_models(served)
    for model in bases:
        # `root` is what was loaded. `id` is only a label, and counts where `root` is a folder that says nothing.
        root = str(model.get("root") or "")
        if root in names or (root.startswith(("/", ".")) and model["id"] in names):
            return model
    served_names = ", ".join(dict.fromkeys(str(model.get("root") or model["id"]) for model in bases))
    raise PreconditionError(
        f"vLLM serves {served_names or 'no model'}, and the generator's base is {names[0]}. Give the served model in "
        "--model, or give --backend transformers. Or serve that base, under that name if it is loaded from a folder: "
        "in the chart, set vllm.model, or vllm.mode=onDemand for any base."
    )


class VllmBackend(HttpBackend):
    """Generates through vLLM's completions API. Call `make_ready` first."""

    concurrency = 64

    def __init__(
        self,
        server: VllmProcess | ApiServer,
        required: RequiredModel,
        tokenizer: "PreTrainedTokenizerBase",
        notice: Callable[[str], None],
    ) -> None:
        super().__init__(notice)
        self._server = server
        self._own_process = server if isinstance(server, VllmProcess) else None
        self._required = required
        self._tokenizer = tokenizer
        self._tokenizer_lock = threading.Lock()
        # The name under which the server has the generator, and the most tokens that it takes, or 0 if unknown.
        self._model_name = ""
        self._window = 0

    def send(self, request: GenerationRequest) -> Completion:
        """Send the prompt as token ids, so that the server reads exactly what the generator was trained on."""
        with self._tokenizer_lock:
            ids = request.prompt.tokens(self._tokenizer)
        if self._window and len(ids) + request.max_tokens > self._window:
            return PROMPT_TOO_LONG
        answer = self._complete(
            self._model_name,
            ids,
            structured_outputs={"regex": schema_as_regex(request.schema)},
            temperature=request.temperature,
            seed=request.seed,
            max_tokens=request.max_tokens,
        )
        return remote.make_completion(answer, answer["choices"][0]["text"])

    def recover(self, waiting: Callable[[], None]) -> None:
        if self._own_process:
            self._notice("vLLM died or hung, and was started again.")
            self._own_process.stop()
        self.make_ready(waiting)

    def make_ready(self, waiting: Callable[[], None]) -> None:
        """Wait until the server is up, give it the adapter, and check that it really generates."""
        if self._own_process and not self._own_process.is_alive():
            self._own_process.start()
        served = self._wait_for_models(waiting)
        base = find_base_model(served, self._required.base_names)
        self._model_name = base["id"]
        self._window = base.get("max_model_len") or 0

        probe_ids = self._tokenizer.encode("Say that you are ready.")
        # /health can be green on an engine that dies at its first token, and old versions ignore the constraint.
        probe = self._complete(base["id"], probe_ids, structured_outputs={"choice": [_PROBE_WORD]}, max_tokens=8)
        if probe["choices"][0]["text"] != _PROBE_WORD:
            raise PreconditionError("This vLLM ignores structured outputs. Upgrade it to 0.32 or later.")

        if self._required.adapter:
            self._model_name = self._required.adapter_name
            if self._model_name not in [model["id"] for model in served]:
                self._load_adapter()
            self._check_adapter_has_effect(base["id"], probe_ids)

    @property
    def _address(self) -> ApiServer:
        """The server's present address. A process of our own gets a new port at each start."""
        return self._server.address if isinstance(self._server, VllmProcess) else self._server

    def _wait_for_models(self, waiting: Callable[[], None]) -> list[ServedModel]:
        process = self._own_process
        deadline = time.monotonic() + max(settings.GENERATOR_SECONDS(), _STARTUP_SECONDS if process else 0)
        while True:
            try:
                return list_models(self._address)
            except RequestFailure:
                if process and not process.is_alive():
                    failure = RequestFailure("does not start", transient=True)
                    failure.detail = f"vLLM's log is {process.log}"
                    raise failure from None
                if time.monotonic() > deadline:
                    raise
            endpoints.sleep_cancellably(1, waiting)

    def _load_adapter(self) -> None:
        body = {"lora_name": self._required.adapter_name, "lora_path": str(self._required.adapter)}
        try:
            remote.call(self._address, "load_lora_adapter", body)
        except RequestFailure as failure:
            if failure.status is None:
                raise
            # Another job may have loaded it a moment ago.
            if "already been loaded" not in failure.detail:
                raise PreconditionError(
                    f"vLLM does not take the adapter: {failure.detail} It needs --enable-lora, a --max-lora-rank that "
                    "is high enough, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the store at the same path."
                ) from None

    def _check_adapter_has_effect(self, base_name: str, ids: list[int]) -> None:
        # vLLM passes over weights whose names it does not know, and the base would then answer in silence.
        with_adapter = self._complete(self._required.adapter_name, ids, max_tokens=1, logprobs=1)
        without_adapter = self._complete(base_name, ids, max_tokens=1, logprobs=1)
        if with_adapter["choices"][0]["logprobs"] == without_adapter["choices"][0]["logprobs"]:
            raise PreconditionError("The adapter has no effect in vLLM. Give --backend transformers.")

    def _complete(self, model_name: str, ids: list[int], **parameters: object) -> ApiAnswer:
        body = {"model": model_name, "prompt": ids, **_NEUTRAL_SAMPLING, **parameters}
        return remote.call(self._address, "completions", body).json()
