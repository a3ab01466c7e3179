import os

import pytest
from hypothesis import settings

import rowsift
from tests import support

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
def server(tmp_path_factory, task_folder, _isolated):
    with pytest.MonkeyPatch.context() as patch:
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
