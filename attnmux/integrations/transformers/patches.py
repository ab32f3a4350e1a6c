"""The reversible changes that let a model take packed batches. None of them holds state: that is in the pass."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from attnmux.integrations.transformers.passes import attention, current

# No mask function has this name, so Transformers builds no masks, and skips the device reads that go with them.
IMPLEMENTATION = "attnmux_paged"
AttentionInterface.register(IMPLEMENTATION, attention)


class Patches:
    def __init__(self, model: Any) -> None:
        self._undo = ExitStack()
        self._configs: dict[int, Any] = {}
        self._model = model
        self.rope_follows_length = self.sets_positions = False

    def apply(self) -> None:
        model = self._model
        for module in model.modules():
            self.replace(module, "training", False)
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                # A copy, since another model may have been built from the same configuration object.
                self.replace(module, "config", self._configs.setdefault(id(config), copy.copy(config)))
            if isinstance(module, PreTrainedModel):
                self.replace(module, "warn_if_padding_and_no_attention_mask", _ignore)  # it reads from the device
            if (limit := _fixed_rope_limit(module)) is not None:
                self.rope_follows_length = True
                self.replace(module, "forward", partial(_rotary_by_row, module.forward, limit))
            if hasattr(module, "has_relative_attention_bias"):
                self._undo.enter_context(module.register_forward_pre_hook(_skip_dense_bias, with_kwargs=True))
        self._undo.enter_context(model.get_output_embeddings().register_forward_pre_hook(_kept_tokens))
        if model.config.model_type == "bart":
            self._use_packed_positions(model.get_decoder().embed_positions)
            if model.config.is_encoder_decoder:
                self._use_packed_positions(model.get_encoder().embed_positions)
        elif model.config.model_type == "whisper":
            self._use_packed_positions(model.get_decoder().embed_positions)
        self.select(IMPLEMENTATION)

    def select(self, implementation: str) -> None:
        for config in self._configs.values():
            config._attn_implementation_internal = implementation  # the public setter reaches shared sub-configs

    def replace(self, module: nn.Module, name: str, value: Any) -> None:
        if name in vars(module):
            self._undo.callback(setattr, module, name, vars(module)[name])
        else:
            self._undo.callback(delattr, module, name)
        setattr(module, name, value)

    def undo(self) -> None:
        self._undo.close()

    def _use_packed_positions(self, table: nn.Embedding) -> None:
        self.sets_positions = True
        self.replace(table, "forward", partial(_learned_positions, table))


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


def _kept_tokens(head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    keep = current().keep
    return None if keep is None else (inputs[0].index_select(1, keep), *inputs[1:])


def _learned_positions(table: nn.Embedding, *args: Any, **kwargs: Any) -> Tensor:
    return nn.functional.embedding(current().positions[None], table.weight[getattr(table, "offset", 0) :])


def _skip_dense_bias(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # Given any bias, T5 does not build its own, which is quadratic in the packed length. The layer reads the table.
    return args, {**kwargs, "position_bias": ()}


def _fixed_rope_limit(module: Any) -> int | None:
    """For a rotary module whose frequencies change with the length: a length up to which they don't."""
    kinds = getattr(module, "rope_type", None)
    limits = []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters
            limits.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
        elif isinstance(kind, str) and "dynamic" in kind:
            limits.append(module.config.max_position_embeddings)
    return min(limits, default=None)


def _rotary_by_row(forward: Any, limit: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Transformers picks the frequencies by the batch's largest position, so a long row would change the others."""

    def tables(positions: Tensor) -> Any:
        forward(x, torch.zeros_like(positions[:, :1]), *args, **kwargs)  # dynamic scaling remembers its longest input
        return forward(x, positions, *args, **kwargs)

    short, long, start = position_ids.clone(), [], 0
    for count, length in current().rows:
        span = slice(start, start + count)
        start += count
        if length > limit:
            last = position_ids.new_full((1, 1), length - 1)
            long.append((span, tables(torch.cat([position_ids[:, span], last], dim=1))))
            short[:, span] = 0
    result = tables(short)
    for span, parts in long:
        for whole, part in zip(result, parts, strict=True):
            whole[:, span] = part[:, :-1]
    return result
