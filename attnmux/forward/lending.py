"""How a layer with a `kv_source_layer` gets its keys in a step without a cache, such as an engine's warm-up.

Only the layers that some other layer reads keep a copy, so the step needs little extra memory.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from attnmux.errors import InvalidInputError
from attnmux.forward.layer import LayerSpec
from attnmux.forward.plan import Plan
from attnmux.metadata.step import Step


class Claim:
    """For as long as a reader holds this, the layers with its source's index keep their keys."""


class LentKeys(NamedTuple):
    """The keys and values of one call, as attention saw them, and their place among the step's."""

    k: torch.Tensor
    v: torch.Tensor
    place: slice


_claims: WeakValueDictionary[int, Claim] = WeakValueDictionary()
_lent: WeakKeyDictionary[Step, dict[int, list[LentKeys]]] = WeakKeyDictionary()


def claim_source(layer: LayerSpec) -> Claim | None:
    """Returns what a layer must hold in order to borrow its source's keys, or None if it has no source."""
    if layer.kv_source_layer is None:
        return None
    return _claims.setdefault(layer.kv_source_layer, Claim())


def lend_keys(layer: LayerSpec, k: torch.Tensor, v: torch.Tensor, plan: Plan, step: Step) -> None:
    """Keeps a call's keys for the rest of the step, if any layer may read them. The caller may reuse its tensors."""
    if layer.layer_idx not in _claims or layer.kv_source_layer is not None:
        return
    calls = _lent.setdefault(step, {})
    others = [lent for lent in calls.get(layer.layer_idx, []) if lent.place != plan.keys]
    calls[layer.layer_idx] = [*others, LentKeys(k.clone(), v.clone(), plan.keys)]


def borrow_keys(layer: LayerSpec, plan: Plan, step: Step) -> LentKeys:
    """Returns what the layer's source has kept for the same rows."""
    calls = _lent.get(step, {}).get(layer.cache_layer, [])
    lent = next((each for each in calls if each.place == plan.keys), None)
    if lent is None:
        raise InvalidInputError(
            f"layer {layer.layer_idx} reads the keys of kv_source_layer={layer.kv_source_layer}, and there is no KV "
            "cache: build both layers, and then call that one first in each step, on the same rows"
        )
    found = (*lent.k.shape[1:], lent.v.shape[2], lent.k.dtype)
    expected = (layer.num_kv_heads, layer.head_dim, layer.v_head_dim, plan.params.dtype)
    if found != expected:
        raise InvalidInputError(
            f"kv_source_layer={layer.kv_source_layer} has num_kv_heads, head_dim, v_head_dim and dtype {found}, "
            f"expected {expected} like layer {layer.layer_idx}"
        )
    return lent
