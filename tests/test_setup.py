"""How `make` gets torch on a Linux machine without a GPU. A script stands in for Python and its pip."""

import os
import subprocess

import pytest

from tests.pages import ROOT

FAKE_PYTHON = """#!/bin/sh
case "$*" in
    -c*) exit "${IMPORT_STATUS:-1}" ;;
    *--dry-run*) echo "Would install torch-${OFFERED:-2.13.0}" ;;
    *) echo "$*"; exit "${INSTALL_STATUS:-0}" ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    python = tmp_path / "python"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def run(**settings):
        command = [ROOT / ".ci" / "install-cpu-torch", python, "constraints.txt"]
        return subprocess.run(command, env={"PATH": os.environ["PATH"], **settings}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("settings", [{"IMPORT_STATUS": "0"}, {"OFFERED": "2.13.0+cpu"}, {"TORCH_INDEX": ""}])
def test_pip_is_left_to_itself_if_it_needs_no_help_or_the_user_says_so(install, settings):
    result = install(**settings)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(("settings", "index"), [({}, "/whl/cpu"), ({"TORCH_INDEX": "mirror"}, "--index-url mirror")])
def test_a_cpu_build_comes_from_an_index_of_them(install, settings, index):
    result = install(**settings)
    assert result.returncode == 0
    assert result.stdout.endswith(f"{index} torch\n")


def test_a_failure_does_not_fall_back_to_the_cuda_build(install):
    result = install(INSTALL_STATUS="1")
    assert result.returncode == 1
    assert "Set TORCH_INDEX" in result.stderr
