"""A program that was written against any release still finds all that it names, or has an upgrade step."""

import json

import pytest

from tests.releases import changes, copies
from tests.releases.stores import RELEASES
from tools import ROOT
from tools.surface import promises, protos, settings

CLIENT, SERVICES, PROTOS = "clients/rowsift/**/*.py", "services/**/*.py", "protos/**/*.proto"

# What the checks must say, and the change to the source that makes them.
BREAKING = {
    "cli rowsift score --column is gone": (CLIENT, '"--column"', '"--field"'),
    "cli rowsift select --round-robin is gone": (CLIENT, r"    round_robin: Annotated.*", ""),
    "cli rowsift types is gone": (CLIENT, r"def types\(session", "def kinds(session"),
    "cli rowsift jobs --limit has changed its default from 50 to 20": (
        CLIENT,
        "limit: LimitFlag = 50",
        "limit: LimitFlag = 20",
    ),
    "cli rowsift demo --output is now required": (CLIENT, 'Flag = "rowsift-demo"', "Flag"),
    "cli rowsift score --workers has changed its minimum from 1 to 2": (
        CLIENT,
        r"(share the work.*minimum=)1",
        r"\g<1>2",
    ),
    'cli rowsift inspect #1 has changed its meaning from "FILE" to "KIND"': (
        CLIENT,
        r"(def inspect\(\n    session: Session,\n)(    file: Annotated)",
        r'\1    kind: Annotated[str, Argument(metavar="KIND")],\n\2',
    ),
    "python rowsift.Client trace prompt= has changed its position from 3 to 4": (
        CLIENT,
        r"prompt: str,(\s+)completion: str,",
        r"completion: str,\1prompt: str,",
    ),
    "python rowsift.Client keep_artifact keep= is now required": (CLIENT, "keep: bool = True", "keep: bool"),
    "python rowsift.Client job why= is new, and required": (CLIENT, r"job_id: str, \*,", "job_id: str, *, why: str,"),
    "python rowsift.connect progress= has changed its default": (
        CLIENT,
        "progress: bool = True",
        "progress: bool = False",
    ),
    "python rowsift.Client harden max_references= has changed its default": (CLIENT, "default=256", "default=128"),
    "python rowsift.Server address is gone": (CLIENT, r"self\.address\b", "self.place"),
    "python rowsift.errors.InputError has changed its bases": (
        CLIENT,
        r"\(RowsiftError, ValueError\)",
        "(RowsiftError)",
    ),
    "python rowsift_services.plugins.Shard losses is gone": ("services/*/plugins.py", "def losses", "def loss"),
    "job train settings epochs has changed its default from 2 to 3": (
        SERVICES,
        r"(epochs: int = field\(default=)2",
        r"\g<1>3",
    ),
    "job train settings learning_rate has changed its default": ("services/*/training/*.py", "2e-4", "1e-4"),
    "job train settings schedule has changed its choices": (SERVICES, r'\["cosine", "wsd"\]', '["cosine"]'),
    "plug-in rowsift.methods dsir is gone": ("pyproject.toml", "\ndsir = .*", ""),
    "plug-in rowsift.methods less warmup_epochs is gone": (SERVICES, "warmup_epochs", "warm_epochs"),
    "variable ROWSIFT_MAX_JOBS is gone": (SERVICES, "ROWSIFT_MAX_JOBS", "ROWSIFT_JOBS"),
    "chart gpuResource is gone": ("deploy/chart/values.yaml", "gpuResource", "gpuName"),
    'field "3" with name "eos" on message "Encoding" was deleted': (PROTOS, "bool eos = 3", "bool eos = 99"),
    'field "10" with name "shortlist" on message "TraceSpec" was deleted': (PROTOS, ".* shortlist = 10;", ""),
    'on message "Execution" changed type': (PROTOS, "uint32 workers = 2", "string workers = 2"),
    'RPC "CancelJob" on service "JobService" was deleted': (PROTOS, "rpc CancelJob.*", ""),
}
COMPATIBLE = (
    (CLIENT, r"(    round_robin: Annotated.*)", r'\1; spare: Annotated[int | None, Option("New.")]'),
    (CLIENT, r'(dedupe: Annotated\[bool, Option\()"[^"]*"', r'\1"Other words."'),
    (CLIENT, r"job_id: str, \*,", 'job_id: str, *, why: str = "",'),
    (CLIENT, r"(def cancel\(self, job_id: str)\)", r'\1 = "")'),
    (CLIENT, r"(    def cancel\()", r"    def spare(self, needed): ...\n\n\1"),
    (SERVICES, r'\["cosine", "wsd"\]', '["cosine", "wsd", "flat"]'),
    (SERVICES, r"(top: int = Field\(default=10, ge=1, le=)1000", r"\g<1>5000"),
    (PROTOS, "(bool eos = 3;)", r"\1 optional bool spare = 99;"),
    (PROTOS, "rpc CancelJob(.*)", r"rpc CancelJob\1 rpc StopJob\1"),
)


def _unexplained_breaks(release, root, surface):
    saved = json.loads((release / "surface.json").read_text())
    breaks = promises.breaks(saved, surface) + protos.breaks(release / "protos.binpb", root)
    return changes.unexplained(breaks, changes.since(release))


@pytest.fixture(scope="module")
def surface():
    return copies.surface(ROOT)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    root = copies.changed(tmp_path_factory.mktemp("breaking"), BREAKING.values())
    return _unexplained_breaks(RELEASES[0], root, copies.surface(root))


def test_this_version_has_a_snapshot():
    assert settings.project()["version"] in [release.name for release in RELEASES], "Run `make release-snapshot`."


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_a_release_offered_has_changed_without_an_upgrade_step(release, surface):
    breaks = _unexplained_breaks(release, ROOT, surface)
    assert not breaks, "\n".join([*breaks, "docs/releasing.md says what to do."])


@pytest.mark.parametrize("sentence", BREAKING)
def test_a_breaking_change_is_reported(reported, sentence):
    assert any(sentence in line for line in reported), reported


def test_additions_and_new_wording_pass(tmp_path):
    root = copies.changed(tmp_path, COMPATIBLE)
    surface = copies.surface(root)
    assert {
        "cli rowsift select --spare",
        "python rowsift.Client select spare=",
        "python rowsift.Client spare needed=",
    } <= surface.keys()
    assert _unexplained_breaks(RELEASES[0], root, surface) == []
