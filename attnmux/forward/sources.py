"""Layers that attend to another layer's keys and values, and write none: those with a `kv_source_layer`."""

import torch

from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError
from attnmux.forward.binding import Binding
from attnmux.forward.layer import LayerSpec
from attnmux.kvcache.provenance import Rule
from attnmux.kvcache.storage import as_integers
from attnmux.metadata.step import Step


def check_source_has_written(layer: LayerSpec, binding: Binding, step: Step) -> None:
    """Refuses a call inside `step()` that would read new slots before the source has filled them.

    The host does not see what a graph writes, so there the order of the layers is left to the caller.
    """
    plan = binding.plan
    if binding.layout is None or not plan.num_keys or plan.params.graph or is_capturing(step.device):
        return
    row_ranges = []
    for layer_idx, rule, first_row, last_row in step.resources.log.writes():
        if layer_idx == layer.kv_source_layer:
            _check_same_scales(layer, binding, rule)
            row_ranges.append((first_row, last_row))
    written_up_to = plan.first_row
    for first_row, last_row in sorted(row_ranges):
        if first_row <= written_up_to:
            written_up_to = max(written_up_to, last_row)
    if step.rows.kv_starts[written_up_to] < plan.keys.stop:
        raise InvalidInputError(
            f"layer {layer.layer_idx} reads the keys of kv_source_layer={layer.kv_source_layer}, which has not "
            "written them yet: call that layer first in each step"
        )


def _check_same_scales(layer: LayerSpec, binding: Binding, source_rule: Rule) -> None:
    if not binding.plan.params.quantized or not isinstance(source_rule.details, tuple):
        return
    details = dict(source_rule.details)
    if (details["k_scale"], details["v_scale"]) != (layer.k_scale, layer.v_scale):
        raise InvalidInputError(
            f"layer {layer.layer_idx} needs the quant_config of kv_source_layer={layer.kv_source_layer}, whose "
            f"k_scale is {details['k_scale']} and v_scale {details['v_scale']}"
        )


def read_back(pool: torch.Tensor, slots: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """Copies the step's own keys or values out of a pool, for a kernel that wants them among its inputs.

    A token that has no slot gets the contents of slot 0. No segment has it among its keys.
    """
    slots = slots.clamp(min=0)
    page_size = pool.shape[1]
    tokens = as_integers(pool)[slots // page_size, slots % page_size].view(pool.dtype)
    if scale != 1:
        tokens = tokens.float() * scale
    return tokens.to(dtype)
