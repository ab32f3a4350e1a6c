"""Installs attnmux as a user would, from a wheel and from a git URL, and uses it: `make package-test`.

Each install gets a clean environment outside the checkout. Both take the last commit, not the work tree.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.pages import ROOT, python_blocks

INSPECT = """
import importlib.metadata, pathlib, sys
import attnmux
folder = pathlib.Path(attnmux.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists()
assert {"attend.cu", "mainloop.cuh"} <= {file.name for file in (folder / "backends/hopper/cuda").iterdir()}
package = importlib.metadata.distribution("attnmux")
assert package.version == attnmux.__version__ and package.metadata["License-Expression"] == "Apache-2.0"
assert any(file.name == "LICENSE" for file in package.files)
"""


def run(*command, cwd):
    print("+", *command, flush=True)
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    subprocess.run(command, cwd=cwd, env=env, check=True)


def use(requirement, example, check_options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        python, command = folder / "venv" / "bin" / "python", folder / "venv" / "bin" / "attnmux"
        (folder / "example.py").write_text(example)
        (folder / "inspect_package.py").write_text(INSPECT)
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        install = "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"
        run(python, "-m", "pip", *install, requirement, cwd=folder)
        run(python, "inspect_package.py", cwd=folder)
        run(python, "example.py", cwd=folder)
        run(command, "info", cwd=folder)
        run(command, "check", *check_options, cwd=folder)


def main():
    with tempfile.TemporaryDirectory() as name:
        source = Path(name) / "source"
        run("git", "clone", "--quiet", ROOT, source, cwd=name)
        pages = source / "README.md", source / "docs" / "engine.md"
        example = next(block for page in pages for block in python_blocks(page.read_text(encoding="utf-8")))
        run(sys.executable, "-m", "build", "--outdir", name, source, cwd=name)  # the wheel comes from the sdist
        use(next(Path(name).glob("*.whl")), example, [])
        use(f"git+{source.as_uri()}", example, ["--size", "tiny"])
    print("The wheel and the git URL both work.")


if __name__ == "__main__":
    main()
