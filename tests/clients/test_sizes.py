"""Sizes of memory as users type them, and the commands that take one."""

import pytest

from rowsift import Client, options
from rowsift._shared.option_groups import declarations, options_of
from rowsift._shared.sizes import parse_size
from rowsift.errors import InputError


@pytest.mark.parametrize(
    ("size", "byte_count"),
    [
        ("24GB", 24_000_000_000),
        ("2.5GB", 2_500_000_000),
        ("2.5 gb", 2_500_000_000),
        ("80G", 80_000_000_000),
        ("24GiB", 25_769_803_776),
        ("24Gi", 25_769_803_776),
        ("800MB", 800_000_000),
        ("512MiB", 536_870_912),
        (3_000_000_000, 3_000_000_000),
    ],
)
def test_a_size_is_read_in_its_unit(size, byte_count):
    assert parse_size("--device-memory", size) == byte_count


@pytest.mark.parametrize("size", ["24", 24, "24000", "-1GB", "GB", "", "24 bananas", "nanGB", "1e400GB", "2,5GB"])
def test_a_size_that_could_be_misread_is_refused(size):
    with pytest.raises(InputError, match="Give a size with its unit, such as 24GB"):
        parse_size("--device-memory", size)


@pytest.mark.parametrize("size", ["0GB", "0.1MB", "2000TB"])
def test_a_size_that_has_a_unit_is_not_asked_for_one(size):
    with pytest.raises(InputError, match="Give a size between 1MB and 1000TB"):
        parse_size("--device-memory", size)


def test_every_call_that_runs_a_model_takes_a_size_and_a_quantisation():
    groups = {name: options_of(method) for name in dir(Client) if callable(method := getattr(Client, name))}
    runs_a_model = {name: group for name, group in groups.items() if group and "precision" in declarations(group)}
    assert {"score", "train", "eval", "curate", "verify", "augment", "bench", "demo", "fit"} <= runs_a_model.keys()
    for name, group in runs_a_model.items():
        assert {"device_memory", "quantization"} <= declarations(group).keys(), name
    assert "device_memory" in declarations(options.RerunOptions)
