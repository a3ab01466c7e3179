"""What an operator sees of a server: TLS, the doctor, metrics, and draining."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rowsift
from rowsift._shared.wire import SERVICES
from rowsift.errors import InputError, UnavailableError
from tests import support


def test_a_server_with_tls_serves_only_those_who_use_it(tmp_path, monkeypatch):
    certificate, key = support.certificate(tmp_path)
    monkeypatch.setenv("ROWSIFT_TLS_CERT_FILE", str(certificate))
    with pytest.raises(InputError, match="one of them is not set"):
        rowsift.serve(listen="127.0.0.1:0", store=tmp_path)
    monkeypatch.setenv("ROWSIFT_TLS_KEY_FILE", str(key))
    with rowsift.serve(listen="127.0.0.1:0", store=tmp_path, token="a-token") as server:
        with rowsift.connect(server.address) as client, pytest.raises(InputError, match="is not trusted"):
            client.methods()
        plain = server.address.removeprefix("grpcs://")
        with rowsift.connect(plain) as client, pytest.raises(UnavailableError, match="starts with grpcs://"):
            client.methods()
        # The certificate is for 127.0.0.1 alone.
        other_name = server.address.replace("127.0.0.1", "localhost")
        monkeypatch.setenv("ROWSIFT_TLS_CA", certificate.read_text())
        with rowsift.connect(other_name, token="a-token") as client, pytest.raises(InputError, match="another name"):
            client.jobs()
        monkeypatch.setenv("ROWSIFT_TLS_SERVER_NAME", "127.0.0.1")
        with rowsift.connect(other_name, token="a-token") as client:
            assert client.jobs() == []
        monkeypatch.setenv("ROWSIFT_TLS_CA", "not a certificate")
        with pytest.raises(InputError, match="Cannot use ROWSIFT_TLS_CA:"):
            rowsift.connect(server.address)
        monkeypatch.setenv("ROWSIFT_TLS_CA_FILE", str(certificate))
        with rowsift.connect(server.address, token="a-token") as client:
            assert client.inspect(support.pairs(2)).records() == support.pairs(2)
            assert {finding["level"] for finding in client.doctor()["findings"]} == {"ok"}


def test_the_doctor_passes_a_laptop_and_names_what_a_server_lacks(tmp_path):
    done = support.run("doctor", "--store", tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Rowsift is ready.")
    assert str(tmp_path) in done.stdout
    with rowsift.serve("artifacts", "variantgen", listen="127.0.0.1:0", store=tmp_path) as server:
        done = support.run("doctor", "--target", server.address, "--json")
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert {finding["service"] for finding in findings if finding["level"] == "problem"} == {*SERVICES} - {
        "artifacts",
        "variantgen",
    }
    assert ["ROWSIFT_VARIANTQUAL" in finding["text"] for finding in findings if finding["level"] == "warning"] == [True]


def test_a_bad_setting_stops_the_server_from_starting(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWSIFT_MAX_ROW_MB", "lots")
    with pytest.raises(InputError, match="ROWSIFT_MAX_ROW_MB cannot be 'lots'"):
        rowsift.serve(listen="127.0.0.1:0", store=tmp_path)


def test_many_clients_cause_one_computation_and_the_metrics_say_so(location, monkeypatch):
    monkeypatch.setenv("ROWSIFT_METRICS", metrics := f"127.0.0.1:{support.free_port()}")
    pool = support.pairs(200)

    def ask(_):
        with rowsift.connect(server.address, progress=False) as client:
            return client.score(pool, pool[:2], method="bm25").id

    with rowsift.serve(listen="127.0.0.1:0", store=location) as server, ThreadPoolExecutor(32) as threads:
        assert len(set(threads.map(ask, range(32)))) == 1

        def counted():
            families = text_string_to_metric_families(support.get(f"http://{metrics}/metrics").text)
            samples = (
                sample for family in families for sample in family.samples if sample.name == "rowsift_attempts_total"
            )
            return {(sample.labels["kind"], sample.labels["outcome"]): sample.value for sample in samples}

        support.wait_until(lambda: ("score", "succeeded") in counted())
        assert counted() == {("import-dataset", "succeeded"): 2, ("score", "succeeded"): 1}


def test_sigterm_saves_a_training_run_for_another_replica_at_the_step_it_reached(client, model, tmp_path):
    rows, settings = support.pairs(400), {"epochs": 1, "batch_size": 2}
    address, store = f"unix:{tmp_path / 's'}", tmp_path / "store"

    def step(attempt):
        records = (json.loads(path.read_bytes().splitlines()[0]) for path in store.glob(f"jobs/*/progress/{attempt}"))
        return next((round(200 * record["fraction"]) for record in records if record["stage"] == "Training"), 0)

    logged = {"env": os.environ | {"ROWSIFT_LOG_FORMAT": "json"}, "stderr": subprocess.PIPE}
    with support.started("serve", "--listen", address, "--store", store, **logged) as first:
        first.stdout.readline()
        with rowsift.connect(address, progress=False) as waiting, ThreadPoolExecutor() as threads:
            training = threads.submit(waiting.train, rows, model, **settings)
            support.wait_until(lambda: step(1))
            first.terminate()
            assert first.wait() == 0
            (checkpoint,) = store.glob("jobs/*/work/checkpoints/*/0")
            header = json.loads((data := checkpoint.read_bytes())[8 : 8 + int.from_bytes(data[:8], "little")])
            assert header["history"]["shape"][0] == step(1) < 200
            with rowsift.serve(listen=address, store=store):
                assert training.result().id == client.train(rows, model, **settings).id
        lines = [json.loads(line) for line in first.stderr if line.startswith("{")]
    assert any(line["job"] == checkpoint.parts[-5] and "interrupted" in line["message"] for line in lines)
