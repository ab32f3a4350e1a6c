"""Backends by name: the built-in ones, those of installed packages, and those registered in code."""

import difflib
import logging
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from attnmux.errors import BackendUnavailableError, InvalidInputError, UnknownBackendError
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.choice import alternative_finders
from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)

_GROUP = "attnmux.backends"
_BUILT_IN = {
    "AUTO": "auto:AutoAttention",
    "FLASHINFER": "flashinfer:FlashInferAttention",
    "TRITON": "triton:TritonAttention",
    "HOPPER": "hopper:HopperAttention",
    "VANILLA": "vanilla:VanillaAttention",
    "STAR": "star:StarAttention",
}
_ALIASES = {"FLASHINFER_STAR_ATTENTION": "STAR"}
_WITHOUT_KERNELS = ("AUTO", "STAR")  # They only pass a layer on, so a refusal does not offer them.

# A backend that is yet to be loaded, one that has been, or the error with which loading it failed.
_Entry = EntryPoint | type[AttentionBackend] | BaseException


class _Loaded(NamedTuple):
    backend: type[AttentionBackend] | None  # None if it failed to load.
    problems: list[str]  # Why it cannot run here.


def get_attention_backend(name: str) -> type[AttentionBackend]:
    """Looks a backend up.

    Args:
        name: Its name, in any case.

    Returns:
        Its class. An instance of that is one attention layer.

    Raises:
        UnknownBackendError: If no backend has this name.
        BackendUnavailableError: If it cannot run on this machine. The message gives the remedy.
    """
    key = _normalize(name)
    known = list(_entries())
    if key not in known:
        nearest = difflib.get_close_matches(key, known, 1) or ["AUTO"]
        raise UnknownBackendError(f"no backend is named {name!r}; did you mean {nearest[0]}? Known: {', '.join(known)}")
    backend, problems = _load(key)
    if backend is None or problems:
        raise BackendUnavailableError(f"{key} cannot run here: {'; '.join(problems)}")
    return backend


def create_attention(backend_name: str, *args: Any, **kwargs: Any) -> AttentionBackend:
    """Builds one attention layer.

    Args:
        backend_name: The backend, as for `get_attention_backend`.
        *args: The arguments of `AttentionBackend`.
        **kwargs: Its keyword arguments, and the backend's own options.

    Returns:
        The layer.

    Raises:
        AttnmuxError: Whatever `get_attention_backend` or the backend's constructor raises.
    """
    return get_attention_backend(backend_name)(*args, **kwargs)


def available_backends() -> list[str]:
    """Returns the names of the backends that can run on this machine."""
    return [name for name, problems in backend_status().items() if not problems]


def backend_status() -> dict[str, list[str]]:
    """Returns every known backend's name, with the reasons why it cannot run here."""
    return {name: _load(name).problems for name in _entries()}


def register_backend(name: str, cls: type[AttentionBackend]) -> None:
    """Makes a backend known by name in this process. Registering the same class again does nothing.

    Args:
        name: The name, whose case does not matter.
        cls: A subclass of `AttentionBackend`.

    Raises:
        InvalidInputError: If the name is empty or belongs to another backend, or if `cls` is no backend.
    """
    key = _normalize(name)
    _check_class(cls)
    if not key:
        raise InvalidInputError(f"the backend name {name!r} is empty")
    if key in _entries() and _load(key).backend is not cls:
        raise InvalidInputError(f"the backend name {name!r} is taken")
    _entries()[key] = cls


@cache
def _entries() -> dict[str, _Entry]:
    """The backends by name. `_load` replaces an entry point when it is first asked for."""
    entries: dict[str, _Entry] = {}
    for name, path in _BUILT_IN.items():
        entries[name] = EntryPoint(name, f"{_GROUP}.{path}", _GROUP)
    for entry in entry_points(group=_GROUP):
        name = _normalize(entry.name)
        if name in entries:
            logger.warning("ignoring the backend %s from %s: the name is taken", name, entry.value)
        else:
            entries[name] = entry
    return entries


def _normalize(name: str) -> str:
    if not isinstance(name, str):
        raise UnknownBackendError(f"a backend's name must be a string, got {name!r:.80}")
    key = name.strip().upper()
    return _ALIASES.get(key, key)


def _check_class(cls: object) -> type[AttentionBackend]:
    if not (isinstance(cls, type) and issubclass(cls, AttentionBackend)):
        raise InvalidInputError(f"a backend must be a subclass of AttentionBackend, got {cls!r:.80}")
    return cls


def _load(name: str) -> _Loaded:
    """A plug-in may fail in any way without affecting the others."""
    entries = _entries()
    entry = entries[name]
    try:
        if isinstance(entry, EntryPoint):
            entry = entries[name] = _check_class(entry.load())
        if not isinstance(entry, BaseException):
            return _Loaded(entry, list(entry.missing()))
    except (Exception, SystemExit) as error:
        entry = entries[name] = error
    return _Loaded(None, [f"it failed to load: {type(entry).__name__}: {entry}"])


def _backends_that_can(params: PlanParams) -> list[str]:
    """Names the alternatives in a refusal, with those that can run on this machine first."""
    available = []
    unavailable = []
    for name in _entries():
        if name in _WITHOUT_KERNELS:
            continue
        backend, problems = _load(name)
        with suppress(Exception):  # A plug-in's fault must not replace the refusal.
            if backend is None or backend.unsupported(params):
                continue
            if problems or backend.missing_for(params):
                unavailable.append(f"{name} (not available here)")
            else:
                available.append(name)
    return available + unavailable


alternative_finders.append(_backends_that_can)
