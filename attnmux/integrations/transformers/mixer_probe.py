"""Finding a model's recurrent modules by what they do, and checking that each can be run from a saved state."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.mixers import (
    Interface,
    Mixer,
    Outputs,
    as_outputs,
    cache_parameter,
    join,
    state_of,
)
from attnmux.integrations.transformers.passes import Pass, SiteLayer

_NUM_TOKENS = 8
_FIRST_CHUNK = 3


class _Call(NamedTuple):
    """One call of a module, as the model made it."""

    module: nn.Module
    cache_name: str
    arguments: dict[str, Any]  # These are the named parameters, in the order of the signature.
    result: Any


def find_mixers(model: Any) -> list[Mixer]:
    """Lists the recurrent modules of a patched model, in the order in which they run.

    A mixer is a module that takes a cache, does not attend, and leaves a convolutional or recurrent state in the cache.
    A model whose own cache has no place for such a state is not run.

    Raises:
        UnsupportedError: A module has a state, but would give wrong results if it were run from a saved one.
    """
    if not _has_state_layers(model):
        return []
    mixers: list[Mixer] = []
    resumes_chunks: dict[type[nn.Module], bool] = {}
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        for call in _record_calls(model):
            mixer = _as_mixer(model, call)
            if mixer is None:
                continue
            kind = type(call.module)
            if any(other.module is call.module for other in mixers):
                raise UnsupportedError(f"one {kind.__name__} serves several layers, whose states would be confused")
            if kind not in resumes_chunks:
                _check_decode(mixer, call)
                resumes_chunks[kind] = _resumes_chunks(mixer, call)
            mixer.resumes_chunks = resumes_chunks[kind]
            mixers.append(mixer)
    return mixers


def _has_state_layers(model: Any) -> bool:
    try:
        cache = DynamicCache(config=model.config)
    except (KeyError, AttributeError):  # The model has a cache class of its own, or none.
        return False
    return any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers)


def _record_calls(model: Any) -> list[_Call]:
    """Runs the model without a cache, and gives the calls of the innermost modules that take one and do not attend."""
    calls: list[_Call] = []
    attending: set[nn.Module] = set()

    def next_layer(module: nn.Module) -> SiteLayer:
        attending.add(module)
        return _attend_to_nothing

    cache_names = {module: name for module in model.modules() if (name := cache_parameter(module))}
    positions = torch.arange(_NUM_TOKENS, device=model.device)
    tokens = (positions + 5) % model.get_input_embeddings().weight.shape[0]
    with ExitStack() as hooks:
        for module, cache_name in cache_names.items():
            if not any(inner in cache_names for inner in module.modules() if inner is not module):
                hook = partial(_record_call, calls, cache_name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        Pass(next_layer, positions).decode(model, tokens)
    return [call for call in calls if attending.isdisjoint(call.module.modules())]


def _attend_to_nothing(current: Pass, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    batch, heads, tokens, _ = query.shape
    return query.new_zeros(batch, tokens, heads, value.shape[-1])


def _record_call(
    calls: list[_Call], cache_name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> None:
    signature = inspect.signature(type(module).forward)
    bound = signature.bind(module, *args, **kwargs).arguments
    arguments = {}
    for name, value in bound.items():
        if value is not module and signature.parameters[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
            arguments[name] = value
    # The model may go on to change the result in place.
    calls.append(_Call(module, cache_name, arguments, result.clone() if isinstance(result, Tensor) else result))


def _as_mixer(model: Any, call: _Call) -> Mixer | None:
    """Repeats a call with an empty cache. Gives None if the module leaves no state there."""
    name = type(call.module).__name__
    input_name, *other_names = call.arguments
    constants = {key: call.arguments[key] for key in other_names if key != call.cache_name}
    interface = Interface(call.module.forward, input_name, call.cache_name, constants)
    cache = DynamicCache(config=model.config)
    try:
        interface(call.arguments[input_name], cache)
    except AttributeError as error:
        raise UnsupportedError(f"its {name} keeps its state in a cache class of the model's own") from error
    filled = {
        layer_idx: layer
        for layer_idx, layer in enumerate(cache.layers)
        if isinstance(layer, LinearAttentionLayer) and state_of(layer)
    }
    if not filled:
        return None
    if len(filled) > 1:
        raise UnsupportedError(f"its {name} keeps state in several layers of the cache")
    varying = [key for key, value in constants.items() if not isinstance(value, bool | int | float | str | None)]
    if varying:
        raise UnsupportedError(f"its recurrent {name} takes {', '.join(varying)} besides its input")
    outputs = as_outputs(call.result)
    if not all(isinstance(output, Tensor) and output.shape[:2] == (1, _NUM_TOKENS) for output in outputs):
        raise UnsupportedError(f"its recurrent {name} does not return one entry for each token")
    ((layer_idx, layer),) = filled.items()
    return Mixer(call.module, interface, layer_idx, layer, returns_tuple=isinstance(call.result, tuple))


def _check_decode(mixer: Mixer, call: _Call) -> None:
    """A request may get its tokens one at a time, and a graph's padding decodes from a state of zeros."""
    inputs = mixer.input_of((), call.arguments)
    outputs = mixer.run_token_by_token(inputs, mixer.zero_state(1, inputs.device)).outputs
    if not _agree(outputs, as_outputs(call.result)):
        raise UnsupportedError(
            f"its {type(mixer.module).__name__} gives other results when it decodes from a state of zeros than for a "
            "whole prompt"
        )


def _resumes_chunks(mixer: Mixer, call: _Call) -> bool:
    """Whether the module continues from every tensor of its state when it gets several tokens."""
    inputs = mixer.input_of((), call.arguments)
    first = mixer.run(inputs[:, :_FIRST_CHUNK], mixer.zero_state(1, inputs.device), is_fresh=True)
    rest = inputs[:, _FIRST_CHUNK:]
    # With small weights a forgotten state hides in the rounding, but a NaN shows whether it is read.
    for poisoned_name in first.state:
        state = {name: tensor.clone() for name, tensor in first.state.items()}
        if not state[poisoned_name].is_floating_point():
            continue
        state[poisoned_name].fill_(torch.nan)
        if not any(output.isnan().any() for output in mixer.run(rest, state).outputs):
            return False
    second = mixer.run(rest, first.state)
    return _agree(join([first.outputs, second.outputs], dim=1), as_outputs(call.result))


def _agree(actual: Outputs, expected: Outputs) -> bool:
    """A model's kernels for prompts and for decode round differently, and some clamp their time steps differently."""
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = 0.02 if theirs.dtype == torch.float32 else 0.1
        error = (ours.float() - theirs.float()).norm()
        if not error <= tolerance * theirs.float().norm():
            return False
    return True
