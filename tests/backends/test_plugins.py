"""Backends that come from other packages."""

import functools
import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import attnmux
from attnmux import BackendUnavailableError, InvalidInputError, UnsupportedError
from attnmux.backends import registry
from attnmux.cli import main
from attnmux.testing import run_scenario, scenarios

EXAMPLE = Path(__file__).parents[2] / "examples" / "flex_plugin"
BROKEN = """
from attnmux import VanillaAttention

class Good(VanillaAttention): ...

class Needy(VanillaAttention):
    missing = classmethod(lambda cls: ["it needs a TPU"])

class Crashing(VanillaAttention):
    missing = classmethod(lambda cls: 1 / 0)

class Confused(VanillaAttention):
    limits = classmethod(lambda cls, params: {}["key"])
"""
ENTRY_POINTS = """
[attnmux.backends]
absent = no_such_module:Backend
exits = plugin_that_exits:Backend
not_a_class = json:loads
needy = broken_plugins:Needy
crashing = broken_plugins:Crashing
confused = broken_plugins:Confused
vanilla = broken_plugins:Good
good = broken_plugins:Good
"""


@pytest.fixture
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", functools.cache(registry._entries.__wrapped__))


@pytest.fixture
def broken(fresh_registry, monkeypatch, tmp_path):
    (info := tmp_path / "broken_plugins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken-plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "broken_plugins.py").write_text(BROKEN)
    (tmp_path / "plugin_that_exits.py").write_text("raise SystemExit('no licence')")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flex")
    source = shutil.copytree(EXAMPLE, folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture
def flex(fresh_registry, monkeypatch, installed_example):
    monkeypatch.syspath_prepend(installed_example)


def test_a_broken_plugin_does_not_stop_the_others(broken, caplog):
    assert {"VANILLA", "GOOD"} <= set(attnmux.available_backends())
    assert attnmux.get_attention_backend(" good ").__name__ == "Good"
    assert attnmux.get_attention_backend("VANILLA") is attnmux.VanillaAttention
    assert "ignoring the backend VANILLA" in caplog.text
    with pytest.raises(UnsupportedError, match="Backends that can: TRITON"):  # which asks every plug-in
        attnmux.FlashInferAttention(0, 4, 64, batch_invariant=True)


def test_the_listing_says_why_a_plugin_failed(broken, capsys):
    assert main(["info", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["backends"]
    expected = {
        "ABSENT": "No module named 'no_such_module'",
        "EXITS": "no licence",
        "NOT_A_CLASS": "subclass of AttentionBackend",
        "NEEDY": "it needs a TPU",
        "CRASHING": "ZeroDivisionError",
    }
    for name, reason in expected.items():
        assert not listed[name]["available"] and reason in listed[name]["reasons"][0]
        with pytest.raises(BackendUnavailableError, match=reason):
            attnmux.get_attention_backend(name)


def test_register_backend(fresh_registry):
    class Mine(attnmux.VanillaAttention): ...

    for _ in range(2):  # as when its module is imported again
        attnmux.register_backend("mine", Mine)
    assert isinstance(attnmux.create_attention("MINE", 0, 4, 8), Mine)
    for name, cls in [("vanilla", Mine), ("mine", attnmux.VanillaAttention), (" ", Mine), ("other", int)]:
        with pytest.raises(InvalidInputError):
            attnmux.register_backend(name, cls)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("scenario", scenarios("tiny"), ids=lambda scenario: scenario.name)
def test_the_example_package_conforms_or_refuses(flex, scenario):
    layer = scenario.first_layer
    shape = layer.cache_shape
    has_bias = layer.position and not layer.rotates
    if (
        layer.mask == "custom"
        or has_bias
        or layer.key_indices
        or layer.sparse
        or layer.mla
        or shape.key_size != shape.value_size
    ):
        with pytest.raises(UnsupportedError, match="FLEX cannot run this layer: it has no"):
            run_scenario("FLEX", scenario, "cpu")
    else:
        run_scenario("FLEX", scenario, "cpu")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_example_inherits_star_and_its_own_test_runs(flex):
    scenario = scenarios("tiny")[0]
    run_scenario(functools.partial(attnmux.StarAttention, inner_backend="FLEX"), scenario, "cpu")
    runpy.run_path(str(EXAMPLE / "test_flex.py"))["test_conforms"](scenario)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_example_honours_the_features_that_the_tiny_scenarios_leave_out(flex):
    scenario = scenarios("tiny")[0]
    layer = replace(scenario.first_layer, mask="full", window=5, soft_cap=2.0, quant=attnmux.QuantConfig("FP8", 0.5))
    run_scenario("FLEX", replace(scenario, layers=(layer,)), "cpu")
