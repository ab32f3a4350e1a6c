"""How `make` gets torch on a Linux machine without a GPU. A script stands in for Python and its pip."""

import os
import subprocess

import pytest

from tests.pages import ROOT

FAKE_PYTHON = """#!/bin/sh
[ "$1" = -c ] && exit "$IMPORT_STATUS"
echo "$@" >> "$0.calls"
echo "Would install torch-$OFFERED"
"""


@pytest.mark.parametrize(
    ("settings", "pip_option", "warns"),
    [
        ({"IMPORT_STATUS": "0"}, None, False),
        ({"OFFERED": "2.13.0+cpu"}, "--dry-run", False),
        ({"OFFERED": "2.13.0"}, "--dry-run", True),
        ({"TORCH_INDEX": "cpu-builds"}, "--index-url cpu-builds", False),
    ],
)
def test_the_cuda_build_is_avoided_or_announced(tmp_path, settings, pip_option, warns):
    python = tmp_path / "python"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "IMPORT_STATUS": "1", **settings}
    command = [ROOT / ".ci" / "install-cpu-torch", python, "constraints.txt"]
    result = subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    assert ("gigabytes" in result.stderr) == warns
    calls = tmp_path / "python.calls"
    if pip_option is None:
        assert not calls.exists()
    else:
        assert pip_option in calls.read_text()
