"""What travels with the tensors of states, in a file or between ranks: their descriptions, and a caller's notes."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from attnmux.errors import InvalidInputError
from attnmux.kvcache.description import StateDescription
from attnmux.kvcache.request_state import RequestState

FORMAT_VERSION = 1
# Safetensors reads headers of up to 100 MB, and a manifest may double in size as a string within one.
MAX_MANIFEST_BYTES = 2**25

# It takes a tensor's full name and a range of its rows.
ReadRows: TypeAlias = Callable[[str, int, int], torch.Tensor]


class StateFileError(InvalidInputError):
    """A saved or sent state is truncated, damaged, too new, or made for something else. No page has changed."""


class SavedStates(NamedTuple):
    """What a file holds, or what another rank has sent.

    Attributes:
        states: The states by their names, for `KVCacheManager.load`.
        notes: The notes that came with them.
    """

    states: dict[str, RequestState]
    notes: dict[str, Any]


def tensor_name(state_name: str, name: str) -> str:
    """The full name of one of a state's tensors."""
    return f"{state_name}/{name}"


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor's bytes."""
    return tensor.flatten().view(torch.uint8)


def write_manifest(states: Mapping[str, RequestState], notes: Mapping[str, Any] | None) -> str:
    """Checks a caller's states and notes, and describes them as JSON."""
    if not isinstance(states, Mapping) or not states:
        raise InvalidInputError(f"states must be a dict of one or more exported states, got {states!r:.80}")
    for name, state in states.items():
        if not isinstance(name, str) or "/" in name or not isinstance(state, RequestState):
            raise InvalidInputError(
                f"states needs names without a slash and RequestStates, got {name!r}: {state!r:.80}"
            )
    if not isinstance(notes, Mapping | None):
        raise InvalidInputError(f"notes must be a dict, got {notes!r:.80}")
    descriptions = {name: state.description.model_dump(mode="json") for name, state in states.items()}
    try:
        manifest = json.dumps({"states": descriptions, "notes": dict(notes or {})}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"notes must hold only what JSON can: {error}") from None
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise InvalidInputError(
            f"the notes and the states' descriptions take {len(manifest)} bytes as JSON, and {MAX_MANIFEST_BYTES} fit"
        )
    return manifest


def read_manifest(manifest: str, read: ReadRows, source: str) -> SavedStates:
    """Builds states that get their tensors from `read`. It allocates nothing, whatever sizes the manifest claims.

    Raises:
        StateFileError: The manifest is not valid. The message begins with `source`.
    """

    def read_own(state_name: str, name: str, start: int, stop: int) -> torch.Tensor:
        return read(tensor_name(state_name, name), start, stop)

    try:
        fields = json.loads(manifest)
        states = {}
        for name, description in fields["states"].items():
            checked = StateDescription.model_validate_json(json.dumps(description))
            states[name] = RequestState(checked, partial(read_own, name))
        return SavedStates(states, {**fields["notes"]})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise StateFileError(f"{source} does not describe valid states: {error!s:.500}") from error
