"""Backends by name."""

import difflib
import logging
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from attnmux.errors import BackendUnavailableError, InvalidInputError, UnknownBackendError, UnsupportedError
from attnmux.metadata.params import PlanParams

if TYPE_CHECKING:
    from attnmux.forward.backend import AttentionBackend

logger = logging.getLogger(__name__)

_GROUP = "attnmux.backends"
_BUILT_IN = {
    "AUTO": "auto:AutoAttention",
    "FLASHINFER": "flashinfer:FlashInferAttention",
    "TRITON": "triton:TritonAttention",
    "VANILLA": "vanilla:VanillaAttention",
    "STAR": "star:StarAttention",
}
_ALIASES = {"FLASHINFER_STAR_ATTENTION": "STAR"}


@cache
def _entries() -> "dict[str, EntryPoint | type[AttentionBackend] | BaseException]":
    """Each is loaded when first asked for. One that fails to load is replaced by its error."""
    entries: dict[str, Any] = {name: EntryPoint(name, f"{_GROUP}.{path}", _GROUP) for name, path in _BUILT_IN.items()}
    for entry in entry_points(group=_GROUP):
        if (name := _normalize(entry.name)) in entries:
            logger.warning("ignoring the backend %s from %s: the name is taken", name, entry.value)
        else:
            entries[name] = entry
    return entries


def _normalize(name: str) -> str:
    if not isinstance(name, str):
        raise UnknownBackendError(f"a backend's name must be a string, got {name!r:.80}")
    return _ALIASES.get(name.strip().upper(), name.strip().upper())


def _check_class(cls: Any) -> "type[AttentionBackend]":
    from attnmux.forward.backend import AttentionBackend

    if not (isinstance(cls, type) and issubclass(cls, AttentionBackend)):
        raise InvalidInputError(f"a backend must be a subclass of AttentionBackend, got {cls!r:.80}")
    return cls


def _load(name: str) -> "tuple[type[AttentionBackend] | None, list[str]]":
    """The class, and why it cannot run here. A plug-in may fail in any way without affecting the others."""
    entry = _entries()[name]
    try:
        if isinstance(entry, EntryPoint):
            entry = _entries()[name] = _check_class(entry.load())
        if not isinstance(entry, BaseException):
            return entry, list(entry.missing())
    except (Exception, SystemExit) as error:
        entry = _entries()[name] = error
    return None, [f"it failed to load: {type(entry).__name__}: {entry}"]


def backend_status() -> dict[str, list[str]]:
    """Every known backend, with the reasons why it cannot run here."""
    return {name: _load(name)[1] for name in _entries()}


def available_backends() -> list[str]:
    return [name for name, missing in backend_status().items() if not missing]


def get_attention_backend(name: str) -> "type[AttentionBackend]":
    key, known = _normalize(name), list(_entries())
    if key not in known:
        nearest = difflib.get_close_matches(key, known, 1) or ["AUTO"]
        raise UnknownBackendError(f"no backend is named {name!r}; did you mean {nearest[0]}? Known: {', '.join(known)}")
    cls, missing = _load(key)
    if cls is None or missing:
        raise BackendUnavailableError(f"{key} cannot run here: {'; '.join(missing)}")
    return cls


def register_backend(name: str, cls: "type[AttentionBackend]") -> None:
    key, cls = _normalize(name), _check_class(cls)
    if not key or (key in _entries() and _load(key)[0] is not cls):
        raise InvalidInputError(f"the backend name {name!r} is {'taken' if key else 'empty'}")
    _entries()[key] = cls


def create_attention(backend_name: str, *args: Any, **kwargs: Any) -> "AttentionBackend":
    """`get_attention_backend(backend_name)(*args, **kwargs)`."""
    return get_attention_backend(backend_name)(*args, **kwargs)


def refusal(name: str, reasons: list[str], params: PlanParams) -> UnsupportedError:
    able = []
    for other in _entries():
        cls, missing = _load(other)
        with suppress(Exception):  # a plug-in's fault must not replace this error
            if cls is not None and other not in ("AUTO", "STAR") and not cls.unsupported(params):
                able.append(other + " (not available here)" * bool(missing))
    return UnsupportedError(
        f"{name} cannot run this layer: {'; '.join(reasons)}. Backends that can: {', '.join(able) or 'none'}"
    )
