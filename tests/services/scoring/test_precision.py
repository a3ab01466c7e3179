from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rowsift_services.data import tables
from rowsift_services.data.rows import Text
from rowsift_services.modeling import matmul
from rowsift_services.plugins import Method, Pass
from rowsift_services.scoring import precision
from rowsift_services.scoring.context import ScoringContext


@dataclass(frozen=True, kw_only=True)
class Noisy(Method):
    noise: float

    def passes(self):
        return [Pass("scoring", lambda shard: shard.positions + self.noise * np.cos(shard.positions))]


@pytest.mark.parametrize(
    ("rows", "faster", "noise", "expected", "checked"),
    [
        (700, True, 1, "bfloat16", True),
        (700, True, 200, "float32", True),
        (700, True, np.nan, "float32", True),
        (700, False, 0, "float32", False),
        (100, True, 0, "float32", False),
    ],
)
def test_bfloat16_must_be_faster_and_rank_alike(tmp_path, monkeypatch, rows, faster, noise, expected, checked):
    monkeypatch.setattr(matmul, "bfloat16_is_faster", lambda _: faster)
    tables.write(tmp_path / "rows", (tables.line(n, "", "", {}, "{}", Text(text="x")) for n in range(rows)))
    notices = []
    chosen = precision.choose_precision(
        tables.Dataset(tmp_path / "rows"),
        lambda name: ScoringContext(Noisy(noise=noise if name == "bfloat16" else 0), []),
        notices.append,
    )
    assert (chosen, bool(notices)) == (expected, checked)


@dataclass(frozen=True, kw_only=True)
class NoisyInTF32(Noisy):
    tf32_noise: float

    def passes(self):
        def score(shard):
            noise = self.tf32_noise if torch.backends.cuda.matmul.allow_tf32 else self.noise
            return shard.positions + noise * np.cos(shard.positions)

        return [Pass("scoring", score)]


@pytest.mark.parametrize(("tf32_noise", "expected"), [(1, "tf32"), (200, "float32")])
def test_tf32_is_tried_when_bfloat16_fails_and_must_rank_alike_too(tmp_path, monkeypatch, tf32_noise, expected):
    monkeypatch.setattr(matmul, "bfloat16_is_faster", lambda _: True)
    monkeypatch.setattr(matmul, "has_tf32", lambda _: True)
    tables.write(tmp_path / "rows", (tables.line(n, "", "", {}, "{}", Text(text="x")) for n in range(700)))

    def context_in(name):
        assert name in ("bfloat16", "float32"), "those are the types of weights"
        return ScoringContext(NoisyInTF32(noise=200 if name == "bfloat16" else 0, tf32_noise=tf32_noise), [])

    notices = []
    assert precision.choose_precision(tables.Dataset(tmp_path / "rows"), context_in, notices.append) == expected
    assert notices[0].startswith(f"Scoring in {expected}:")
    assert not torch.backends.cuda.matmul.allow_tf32
