"""What `make` installs on Linux, above all without a GPU. A script stands in for Python and its pip."""

import os
import shutil
import subprocess
import sys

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


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("make"), reason="needs make, on Linux")
@pytest.mark.parametrize("is_cuda_build", [True, False])
def test_the_triton_that_a_cuda_build_pins_is_left_alone(tmp_path, is_cuda_build):
    folder = tmp_path / ".venv" / "bin"
    folder.mkdir(parents=True)
    for name in "python", "pip":
        (folder / name).write_text(FAKE_PYTHON)
        (folder / name).chmod(0o755)
    for name in "Makefile", "pyproject.toml", "constraints.txt", ".ci":
        (tmp_path / name).symlink_to(ROOT / name)
    # The Makefile's question to Python fails for a CUDA build.
    env = {"PATH": os.environ["PATH"], "TORCH_INDEX": "", "IMPORT_STATUS": str(int(is_cuda_build))}
    command = ["make", "--silent", "setup", "GPU=0"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert "--editable" in result.stdout
    assert ("triton==" in result.stdout) != is_cuda_build
