"""`make gpu-check`, in small on a CPU, and without the libraries that a bare GPU host lacks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from rowsift_services.modeling.gradients.capture import Gradients

ROOT = Path(__file__).parents[2]
ON_A_BARE_HOST = """
import runpy, sys
absent = "pydantic scipy sklearn pandas obstore datasets trl bitsandbytes kubernetes lm_eval matplotlib openpyxl"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_every_check_passes_in_small_on_a_bare_host(tmp_path):
    parts = ["agreement-1b", "memory-8b", "agreement-experts", "speed-experts"]
    folders = ["--output", tmp_path, "--cache", tmp_path / "weights"]
    command = [sys.executable, "-c", ON_A_BARE_HOST, "--small", *parts, *folders]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr

    results = {part: json.loads((tmp_path / f"{part}.json").read_text())["results"] for part in parts}
    assert results["agreement-experts"]["grad-sim (float32)"]["error"] < 1e-4
    assert results["agreement-experts"]["grad-sim (float32)"]["slow_parameters"] == []
    assert results["memory-8b"]["train"]["allocated_bytes"] > 0
    assert "skipped" in results["memory-8b"]["train (nf4, 24 GB)"]
    assert results["speed-experts"]["fusion"].keys() >= {"times the plain training step", "times the row-by-row loop"}
    assert "aten::mm" in results["speed-experts"]["profile of fusion"]["milliseconds"]


def test_scores_that_are_one_per_cent_out_fail_the_check(tmp_path, monkeypatch, capsys):
    dots = Gradients.dots
    monkeypatch.setattr(Gradients, "dots", lambda *args, **kwargs: 1.01 * dots(*args, **kwargs))
    folders = ["--output", str(tmp_path), "--cache", str(tmp_path / "weights")]
    assert gpu_check.main(["--small", "agreement-8b", "--only", "grad-sim (float32)", *folders]) == 1
    assert "These parts failed: agreement-8b." in capsys.readouterr().out
    (figures,) = json.loads((tmp_path / "agreement-8b.json").read_text())["results"].values()
    assert figures["error"] == pytest.approx(0.01, rel=0.01)


def test_the_real_sizes_are_not_started_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "torch sees no GPU" in capsys.readouterr().err
