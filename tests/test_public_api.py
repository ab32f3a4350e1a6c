"""Pins the public names and signatures. After a change that is meant: `python -m tests.test_public_api`."""

import dataclasses
import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pydantic

PINNED = Path(__file__).parent / "data" / "public_api.txt"
MODULES = ["attnmux", "attnmux.plugin", "attnmux.testing", "attnmux.integrations.transformers"]


def signature(function):
    """Without annotations, whose spelling varies with the versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, enum.Enum):
        yield f"{name}: {', '.join(f'{member.name}={member.value}' for member in value)}"
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        if issubclass(value, pydantic.BaseModel):
            fields = value.model_fields.items()
            yield f"{name}({', '.join(key if f.is_required() else f'{key}={f.default!r}' for key, f in fields)})"
        else:
            yield name + signature(value)
        yield from members(name, value)


def members(name, cls):
    """Those that it has from our own classes, unless a public base lists them."""
    public = {each for module in MODULES for each in vars(sys.modules[module]).values() if inspect.isclass(each)}
    listed = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    owners = [base for base in cls.__mro__ if base.__module__.startswith("attnmux") and base not in listed]
    fields = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for key in sorted({key for owner in owners for key in vars(owner)} - {*fields, *getattr(cls, "_fields", ())}):
        if not key.startswith(("_", "model_")) and not any(key in vars(base) for base in listed):
            member = getattr(cls, key)
            yield f"{name}.{key}" + (signature(member) if inspect.isroutine(member) else "")


def listing():
    lines, seen = [], {}
    for module in [importlib.import_module(name) for name in MODULES]:
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            first = seen.setdefault(id(value), name)
            lines += describe(name, value) if first == name else [f"{name} = {first}"]
    return lines


def test_names_and_signatures_are_the_pinned_ones():
    advice = "the public API changed; if that is meant, run `python -m tests.test_public_api` and update docs/api.md"
    assert listing() == PINNED.read_text().splitlines(), advice


def test_importing_loads_no_optional_package():
    code = "import sys, attnmux, attnmux.cli, attnmux.plugin, attnmux.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, text=True).split()
    assert not {"flashinfer", "triton", "transformers"} & set(loaded)


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")
