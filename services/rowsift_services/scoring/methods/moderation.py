"""Scores from a server that speaks OpenAI's moderation API."""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import numpy as np
import requests
from numpy.typing import NDArray

from rowsift.errors import PreconditionError, UnavailableError
from rowsift_services.plugins import InputError, Method, Pass, Shard
from rowsift_services.runtime import endpoints

_RETRIES = 4
_LONGEST_WAIT = 120
_TIMEOUTS = (10, 120)


@dataclass(frozen=True, kw_only=True)
class Moderation(Method):
    """The highest category score that an OpenAI-style moderation endpoint gives the row."""

    needs_model = False
    needs_references = False
    needs_gradients = False
    meaning = "The endpoint's score for harm: higher means more likely to be harmful."

    # A name and never a URL, so that only the operator decides where rows and keys are sent.
    endpoint: str
    category: str | None = None
    batch_size: int = 32

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+", self.endpoint, re.ASCII):
            raise InputError(
                "endpoint is a name, and not an address. Set ROWSIFT_ENDPOINT_<NAME>_URL where the services run, and "
                "give that name."
            )
        if self.batch_size < 1:
            raise InputError(f"batch_size cannot be {self.batch_size}. Give 1 or more.")

    def depends_on(self) -> str:
        return _Endpoint(self.endpoint).model

    def passes(self) -> list[Pass]:
        return [Pass("Moderating rows", self._score)]

    def _score(self, shard: Shard) -> NDArray[np.float64]:
        endpoint, texts, scores = _Endpoint(self.endpoint), shard.texts, np.zeros(len(shard.texts))
        for index, text in enumerate(texts):
            if not text:
                shard.skip(index, "it is token ids, and moderation reads text")
        usable = [index for index, text in enumerate(texts) if text]
        with requests.Session() as session:
            for start in range(0, len(usable), self.batch_size):
                batch = usable[start : start + self.batch_size]
                results = endpoint.moderate(session, [texts[index] for index in batch], lambda: shard.advance(0))
                scores[batch] = [self._chosen(result) for result in results]
                shard.advance(len(batch))
        return scores

    def _chosen(self, categories: dict[str, float]) -> float:
        if self.category is None:
            return max(categories.values())
        if self.category not in categories:
            raise InputError(
                f"The endpoint {self.endpoint!r} gives no score for the category {self.category!r}. Choose from "
                f"{', '.join(sorted(categories))}."
            )
        return categories[self.category]


class _Endpoint:
    def __init__(self, name: str) -> None:
        self._noun, self._prefix = f"The endpoint {name!r}", f"ROWSIFT_ENDPOINT_{name.upper()}"
        url, self.model, key = (os.environ.get(f"{self._prefix}_{one}", "") for one in ("URL", "MODEL", "KEY"))
        if not url:
            raise PreconditionError(
                f"There is no endpoint {name!r}. Set {self._prefix}_URL and _MODEL where the services run."
            )
        self._address = endpoints.Address(url, key, f"{self._prefix}_URL")
        # A server's default model changes, and stored scores would then be mixed with new ones.
        if not self.model:
            raise PreconditionError(f"{self._noun} has no model. Set {self._prefix}_MODEL where the services run.")

    def moderate(
        self, session: requests.Session, texts: list[str], waiting: Callable[[], None]
    ) -> list[dict[str, float]]:
        """Each text's score in each category."""
        response = self._post(session, {"model": self.model, "input": texts}, waiting)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            # OpenAI gives null for a category that a model does not have.
            results = [
                {name: score for name, score in result["category_scores"].items() if score is not None}
                for result in response.json()["results"]
            ]
            if len(results) == len(texts) and all(one and all(map(_is_number, one.values())) for one in results):
                return results
        raise PreconditionError(
            f"{self._noun} does not answer with category scores for each of {len(texts)} inputs. Check that "
            f"{self._prefix}_URL serves OpenAI's moderation API, or try --option batch_size=1."
        )

    def _post(self, session: requests.Session, body: dict[str, Any], waiting: Callable[[], None]) -> requests.Response:
        session.trust_env = self._address.takes_proxy
        url, headers = f"{self._address.url}/moderations", self._address.headers
        for retry in range(_RETRIES + 1):
            wait = 0.5 * 2**retry
            try:
                response = session.post(url, json=body, headers=headers, timeout=_TIMEOUTS, allow_redirects=False)
            except requests.RequestException as error:
                failure = "is too slow" if isinstance(error, requests.ReadTimeout) else "cannot be reached"
            else:
                if response.status_code == 200:
                    return response
                self._check_transient(response)
                failure, wait = f"answers {response.status_code}", _retry_after(response, wait)
            if wait > _LONGEST_WAIT:
                raise UnavailableError(
                    f"{self._noun} {failure}, and asks for a wait of {wait:,.0f} seconds. Run the command again after "
                    "that; finished shards are kept."
                )
            if retry < _RETRIES:
                endpoints.pause(wait, waiting)
        raise UnavailableError(
            f"{self._noun} still {failure} after {_RETRIES + 1} tries. Run the command again when it is well; finished "
            "shards are kept."
        )

    def _check_transient(self, response: requests.Response) -> None:
        status = response.status_code
        if status in (401, 403):
            raise PreconditionError(f"{self._noun} refuses its key. Correct {self._prefix}_KEY where the services run.")
        if status not in (408, 429) and status < 500:
            raise PreconditionError(
                f"{self._noun} answers {status}: {response.text[:300]!r}. Check {self._prefix}_URL and "
                f"{self._prefix}_MODEL, or lower batch_size if the request is too large."
            )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _retry_after(response: requests.Response, default: float) -> float:
    """The header holds seconds or a date."""
    asked = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        return float(asked)
    with suppress(ValueError):
        return parsedate_to_datetime(asked).timestamp() - time.time()
    return default
