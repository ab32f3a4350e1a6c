"""Running one recurrent layer of a model, such as linear attention, Mamba or a short convolution, from a given state.

Such a module is called a mixer. It keeps its state in the Transformers cache that it is handed, so each call here gets
a small cache of its own. The arithmetic stays the model's.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

# A mixer's state for a batch of rows: `[rows, ...]` tensors by name.
State: TypeAlias = dict[str, Tensor]
# What a mixer returns: `[rows, tokens, ...]` tensors. Most have one.
Outputs: TypeAlias = tuple[Tensor, ...]

CACHE_PARAMETERS = ("cache", "cache_params", "past_key_values")


class StateShape(NamedTuple):
    """The shape and dtype of one state tensor, for one request."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Mixed(NamedTuple):
    """The result of a call: the outputs, and the state after the last token."""

    outputs: Outputs
    state: State


@dataclass(frozen=True)
class Interface:
    """How a module is called.

    Attributes:
        forward: Its own `forward`.
        input_name: The parameter that takes the `[rows, tokens, ...]` input.
        cache_name: The parameter that takes the cache.
        constants: The other arguments, which are the same in every call.
    """

    forward: Callable[..., Any]
    input_name: str
    cache_name: str
    constants: dict[str, Any]

    def __call__(self, inputs: Tensor, cache: Cache | None) -> Outputs:
        """Calls the module."""
        return as_outputs(self.forward(**{self.input_name: inputs, self.cache_name: cache}, **self.constants))


class Mixer:
    """A recurrent module.

    Args:
        module: The module.
        interface: How it is called.
        layer_idx: The layer of Transformers' cache that it uses.
        filled: That layer, after the module has run on one row.
        returns_tuple: Whether the module returns several tensors.

    Attributes:
        module: The module.
        state_shapes: The tensors of its state, by name.
        resumes_chunks: Whether a call with several tokens continues from the state. Mamba's scan starts from zero.
    """

    def __init__(
        self, module: nn.Module, interface: Interface, layer_idx: int, filled: LinearAttentionLayer, returns_tuple: bool
    ) -> None:
        self.module = module
        self.resumes_chunks = True
        self._interface = interface
        self._layer_idx = layer_idx
        self._returns_tuple = returns_tuple
        self._num_states = len(filled.conv_states)
        self.state_shapes = {
            name: StateShape(tuple(tensor.shape[1:]), tensor.dtype) for name, tensor in state_of(filled).items()
        }

    def input_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Picks the input from the arguments with which the model calls the module."""
        inputs: Tensor = args[0] if args else kwargs[self._interface.input_name]
        return inputs

    def result_of(self, outputs: Outputs) -> Tensor | Outputs:
        """Gives the outputs in the form in which the module returns them."""
        return outputs if self._returns_tuple else outputs[0]

    def zero_state(self, num_rows: int, device: torch.device) -> State:
        """The state of rows that have no tokens yet."""
        return {
            name: torch.zeros(num_rows, *spec.shape, dtype=spec.dtype, device=device)
            for name, spec in self.state_shapes.items()
        }

    def run(self, inputs: Tensor, state: State, *, is_fresh: bool = False) -> Mixed:
        """Continues each row from its state.

        Args:
            inputs: `[rows, tokens, ...]`.
            state: The rows' state. Its tensors may be overwritten.
            is_fresh: Whether the state is known to be zero in every row.
        """
        if inputs.shape[1] > 1 and not (is_fresh or self.resumes_chunks):
            return self.run_token_by_token(inputs, state)
        layer = self._cache_layer(state, has_previous_state=not is_fresh)
        outputs = self._interface(inputs, Cache(layers=[layer] * (self._layer_idx + 1)))
        return Mixed(outputs, state_of(layer))

    def run_token_by_token(self, inputs: Tensor, state: State) -> Mixed:
        """The same through the module's decode path."""
        by_token = []
        for token in inputs.split(1, dim=1):
            outputs, state = self.run(token, state)
            by_token.append(outputs)
        return Mixed(join(by_token, dim=1), state)

    def _cache_layer(self, state: State, has_previous_state: bool) -> LinearAttentionLayer:
        layer = LinearAttentionLayer(number_of_states=self._num_states)
        for index in range(self._num_states):
            layer.has_previous_state[index] = has_previous_state
            conv = state.get(f"conv{index}")
            if conv is not None:
                layer.conv_states[index] = conv
                layer.conv_kernel_size[index] = conv.shape[-1]
                layer.is_conv_states_initialized[index] = True
            recurrent = state.get(f"recurrent{index}")
            if recurrent is not None:
                layer.recurrent_states[index] = recurrent
                layer.is_recurrent_states_initialized[index] = True
        return layer


def state_of(layer: LinearAttentionLayer) -> State:
    """The tensors that a layer of Transformers' cache holds."""
    conv = {f"conv{index}": tensor for index, tensor in layer.conv_states.items()}
    recurrent = {f"recurrent{index}": tensor for index, tensor in layer.recurrent_states.items()}
    return {name: tensor for name, tensor in (conv | recurrent).items() if tensor is not None}


def cache_parameter(module: nn.Module) -> str | None:
    """The name of the parameter by which a module's `forward` takes a cache, or None if it takes none."""
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_PARAMETERS if name in parameters), None)


def as_outputs(result: Tensor | Outputs) -> Outputs:
    """What a module returned, as a tuple."""
    return result if isinstance(result, tuple) else (result,)


def join(parts: list[Outputs], dim: int) -> Outputs:
    """Concatenates the outputs of several calls."""
    return tuple(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True))
