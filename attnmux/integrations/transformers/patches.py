"""The reversible changes that let a model take packed batches. None of them holds state: that is in the pass."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers import private
from attnmux.integrations.transformers.passes import attention, current_pass

# No mask function has this name, so Transformers builds no masks, and skips the device reads that go with them.
IMPLEMENTATION = "attnmux_paged"
AttentionInterface.register(IMPLEMENTATION, attention)

# An attention module with this attribute leaves the scaling of its queries by their positions to our layer.
TUNES_TEMPERATURE = "attnmux_tunes_temperature"


class Patches:
    """The changes made to one model, and the way to undo them.

    Attributes:
        redirected_modules: The modules that were given another `forward`, or a hook before it.
        length_dependent_ropes: The rotary modules whose frequencies change with the length.
        text_decoder: The language model inside a multimodal one, or None. The towers beside it keep their attention.
    """

    def __init__(self, model: Any) -> None:
        self.redirected_modules: list[nn.Module] = []
        self.length_dependent_ropes: list[nn.Module] = []
        self.text_decoder = _text_decoder(model)
        self._model = model
        self._model_config = model.config
        self._undo = ExitStack()
        self._config_copies: dict[int, PreTrainedConfig] = {}  # The key is the original's id.

    def apply(self) -> None:
        """Makes the changes that every pass needs."""
        model = self._model
        language_modules = set((self.text_decoder or model).modules())
        for module in model.modules():
            self.replace(module, "training", False)
            if module in language_modules or vars(module).get("config") is self._model_config:
                self._patch_module(module)
        self._link_config_copies()
        self.hook(model.get_output_embeddings(), _select_kept_tokens)
        if self.text_decoder is not None:
            self.hook(self.text_decoder, _edit_decoder_inputs)
        self.select(IMPLEMENTATION)

    def use_packed_positions(self, stack: nn.Module) -> None:
        """Gives an encoder's or a decoder's table of positions, if it has one, those of the pass.

        BART and its relatives ignore `position_ids`. The probe checks that the table still gives what it gave before.
        """
        table = getattr(stack, "embed_positions", None)
        if isinstance(table, nn.Embedding):
            self.replace_forward(table, partial(_learned_positions, table))

    def select(self, implementation: str) -> None:
        """Has every layer call the attention function that is registered under this name."""
        for config in self._config_copies.values():
            private.set_attention_implementation(config, implementation)

    def replace(self, module: nn.Module, name: str, value: object) -> None:
        """Sets an attribute until `undo`."""
        if name in vars(module):
            self._undo.callback(setattr, module, name, vars(module)[name])
        else:
            self._undo.callback(delattr, module, name)
        setattr(module, name, value)

    def replace_forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        """Has a module run `forward` until `undo`."""
        self.replace(module, "forward", forward)
        self.redirected_modules.append(module)

    def hook(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        """Has `hook(module, args, kwargs)` run before a module's `forward` until `undo`."""
        self._undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        self.redirected_modules.append(module)

    def undo(self) -> None:
        """Restores the model."""
        self._undo.close()

    def _patch_module(self, module: nn.Module) -> None:
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            # The module gets a copy, since another model may have been built from the same configuration object.
            if id(config) not in self._config_copies:
                self._config_copies[id(config)] = copy.copy(config)
            self.replace(module, "config", self._config_copies[id(config)])
        if isinstance(module, PreTrainedModel):
            # This warning's test reads from the device.
            self.replace(module, "warn_if_padding_and_no_attention_mask", _do_nothing)
        limit = _fixed_rope_limit(module)
        if limit is not None:
            self.length_dependent_ropes.append(module)
            self.replace_forward(module, partial(_rotary_by_row, module.forward, limit))
        if hasattr(module, "has_relative_attention_bias") and "position_bias" in signature(module.forward).parameters:
            self.hook(module, _skip_dense_bias)
        if vars(module).get("attn_temperature_tuning") and not module.use_rope:
            # The module would take a token's place in the packed batch for its position.
            self.replace(module, "attn_temperature_tuning", False)
            self.replace(module, TUNES_TEMPERATURE, True)

    def _link_config_copies(self) -> None:
        """A multimodal model builds its masks from the text configuration within its own, so that must be the copy."""
        for config in self._config_copies.values():
            for name, value in vars(config).items():
                vars(config)[name] = self._config_copies.get(id(value), value)


def _text_decoder(model: Any) -> nn.Module | None:
    if model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is model.config:
        return None
    decoder: nn.Module = model.get_decoder()
    if decoder is model or vars(decoder).get("config") is model.config:
        return None
    return decoder


def _edit_decoder_inputs(
    decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    edit = current_pass().edit_decoder_inputs
    if edit is None:
        return args, kwargs
    return args, edit(kwargs)


def _do_nothing(*args: object, **kwargs: object) -> None:
    return None


def _select_kept_tokens(head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Spares the LM head the tokens whose logits nobody wants."""
    keep = current_pass().keep
    if keep is None:
        return args, kwargs
    hidden_states, *others = args
    return (hidden_states.index_select(1, keep), *others), kwargs


class _NoBias:
    """Stands in for T5's dense bias on its way to the attention function."""

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("some of its layers add their position bias themselves")


def _skip_dense_bias(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Given any bias, T5 does not build its own, which is quadratic in the packed length. Our layer reads the table."""
    return args, {**kwargs, "position_bias": _NoBias()}


def _learned_positions(table: nn.Embedding, *args: object, **kwargs: object) -> Tensor:
    """Looks up the pass's positions. BART's table has some unused entries before that of position 0."""
    positions = current_pass().positions
    if positions is None:
        raise UnsupportedError("its table of positions cannot number packed tokens")
    offset = getattr(table, "offset", 0)
    return nn.functional.embedding(positions[None], table.weight[offset:])


def _fixed_rope_limit(module: Any) -> int | None:
    """For a rotary module whose frequencies change with the length, a length up to which they do not; else None."""
    kinds = getattr(module, "rope_type", None)
    kind_by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    limits = []
    for layer_type, kind in kind_by_layer_type.items():
        if kind == "longrope":
            parameters = module.config.rope_parameters
            limits.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
        elif isinstance(kind, str) and "dynamic" in kind:
            limits.append(module.config.max_position_embeddings)
    return min(limits, default=None)


def _rotary_by_row(
    forward: Callable[..., Any], limit: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Gives each row the cosines and sines of its own length.

    Transformers picks the frequencies by the batch's largest position, so a long row would change the others. Each row
    that is longer than `limit` therefore gets a call of its own, and the short rows share one.
    """

    def tables_for(positions: Tensor) -> Any:
        # Dynamic scaling remembers its longest input, and a short one resets it.
        forward(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)
        return forward(x, positions, *args, **kwargs)

    short_positions = position_ids.clone()
    long_rows = []
    span = slice(0, 0)
    for row in current_pass().row_lengths:
        span = slice(span.stop, span.stop + row.new_tokens)
        if row.whole_length > limit:
            # One more position, which is cut off again below, shows the module the row's whole length.
            last_position = torch.full_like(position_ids[..., :1], row.whole_length - 1)
            long_rows.append((span, tables_for(torch.cat([position_ids[..., span], last_position], dim=-1))))
            short_positions[..., span] = 0

    tables = tables_for(short_positions)
    for span, row_tables in long_rows:
        for table, row_table in zip(_as_tuple(tables), _as_tuple(row_tables), strict=True):
            table[:, span] = row_table[:, :-1]
    return tables


def _as_tuple(tables: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A rotary module gives the cosines and the sines, or one complex table."""
    if isinstance(tables, Tensor):
        return (tables,)
    return tables
