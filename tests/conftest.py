import json
import os
from types import SimpleNamespace

import pytest
from hypothesis import settings

import rowsift
from tests import questions, support

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

TOKEN = "test-token"


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test reaches the hub, the user's store or the user's server."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("ROWSIFT_", "HF_")) and name != "ROWSIFT_DATA"]:
            patch.delenv(name)
        for name, value in {"XDG_CACHE_HOME": home, "HF_HOME": home / "hub", "HF_HUB_OFFLINE": 1}.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="session")
def _hosted():
    with questions.hosted() as running:
        yield running


@pytest.fixture
def hosted(_hosted):
    """What the shared server knows as the back end "hosted"."""
    _hosted.answer, _hosted.seen = questions.well_written, []
    return _hosted


@pytest.fixture(scope="session")
def server(tmp_path_factory, task_folder, _hosted, _isolated):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"URL": _hosted.url, "MODEL": "writer", "KEY": "hosted-key"}.items():
            patch.setenv(f"ROWSIFT_ENDPOINT_HOSTED_{name}", value)
        patch.setenv("ROWSIFT_LM_EVAL_TASKS", str(task_folder))
        running = rowsift.serve(listen="127.0.0.1:0", store=tmp_path_factory.mktemp("store"), token=TOKEN)
    with running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with rowsift.connect(server.address, token=TOKEN, progress=False) as connected:
        yield connected


@pytest.fixture
def cli(server, tmp_path):
    """Runs a command against the shared server, in the test's own folder."""
    env = {"ROWSIFT_TARGET": server.address, "ROWSIFT_TOKEN": TOKEN}
    return lambda *arguments, **more: support.run(*arguments, env=env, cwd=tmp_path, **more)


@pytest.fixture(scope="session")
def model(tmp_path_factory, _isolated):
    return support.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, model):
    return support.save_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="session")
def instruction_model(tmp_path_factory, _isolated):
    return questions.save_instruction_model(tmp_path_factory.mktemp("instruction"))


@pytest.fixture(scope="session")
def sage(tmp_path_factory, client, instruction_model):
    """Tiny models that all three stages have really trained."""
    folder = tmp_path_factory.mktemp("sage")
    settings = {"model": instruction_model, "options": questions.OPTIONS, "held_out": 0.2, "backend": "transformers"}
    client.sage_train(questions.variant_records(), output=folder, **settings)
    return SimpleNamespace(folder=folder, settings=settings, summary=json.loads((folder / "summary.json").read_text()))
