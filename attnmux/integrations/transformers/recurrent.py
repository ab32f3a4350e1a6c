"""What a recurrent module does while its model is attached: it takes packed rows, whose states are in the cache."""

from functools import partial
from typing import Any

from torch import Tensor

from attnmux.integrations.transformers.mixer_batches import MixerBatch, MixerBatches, cut_rows
from attnmux.integrations.transformers.mixer_probe import find_mixers
from attnmux.integrations.transformers.mixers import Mixer, Outputs, State
from attnmux.integrations.transformers.passes import current_pass
from attnmux.integrations.transformers.patches import Patches


def attach_mixers(model: Any, patches: Patches) -> list[Mixer]:
    """Finds a patched model's recurrent modules, and redirects them until the patches are undone.

    Returns:
        The mixers. A mixer's place in the list is the index of its state in the cache.

    Raises:
        UnsupportedError: One of them cannot be run from a saved state.
    """
    mixers = find_mixers(model)
    for index, mixer in enumerate(mixers):
        patches.replace_forward(mixer.module, partial(_forward, mixer, index))
    return mixers


def _forward(mixer: Mixer, index: int, /, *args: Any, **kwargs: Any) -> Tensor | Outputs:
    packed = mixer.input_of(args, kwargs)
    current = current_pass()
    if current.metadata is None:
        return mixer.result_of(_run_tokens_alone(mixer, packed))

    if current.mixer_batches is None:
        current.mixer_batches = cut_rows(current.metadata)
    cut: MixerBatches = current.mixer_batches
    buffers = current.metadata.kv_cache_manager.get_state_buffers(index)
    by_batch = [
        _run_batch(mixer, buffers, batch, inputs) for batch, inputs in zip(cut.batches, cut.split(packed), strict=True)
    ]
    return mixer.result_of(tuple(cut.pack(parts) for parts in zip(*by_batch, strict=True)))


def _run_batch(mixer: Mixer, buffers: State, batch: MixerBatch, inputs: Tensor) -> Outputs:
    """The mixer works on a copy, since other requests and the prefix cache may share the slots that it reads."""
    state = {name: buffer.index_select(0, batch.read) for name, buffer in buffers.items()}
    outputs, state = mixer.run(inputs, state, is_fresh=batch.is_fresh)
    for name, buffer in buffers.items():
        buffer.index_copy_(0, batch.write, state[name])
    return outputs


def _run_tokens_alone(mixer: Mixer, packed: Tensor) -> Outputs:
    """The probe has no cache. It sees the operations of a decode step, in which each token is a new request."""
    inputs = packed.transpose(0, 1)
    outputs = mixer.run(inputs, mixer.zero_state(len(inputs), inputs.device)).outputs
    return tuple(output.transpose(0, 1) for output in outputs)
