"""The one path from a call to `forward` to the kernels. Every layer runs it in every step, so host time counts here."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch

from attnmux.arrays import as_int
from attnmux.errors import InvalidInputError
from attnmux.forward import call_params
from attnmux.forward.arguments import Arguments, as_key_indices, custom_mask, position_bias
from attnmux.forward.binding import Binding, LayerSetup, bind
from attnmux.forward.choice import check_possible
from attnmux.forward.epilogue import Epilogue
from attnmux.forward.kernel import Inputs, InputsWithExtras, Operands
from attnmux.forward.layer import SPEC_ATTRIBUTES, LayerSpec, optional_size
from attnmux.forward.lending import claim_source, lend_keys
from attnmux.forward.sources import check_source_has_written
from attnmux.forward.store import Projections, store_keys, store_latents, summarise_filled_pages
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.step import Step
from attnmux.private_torch import current_device_index

Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # The output, with the LSE if the call asks for it.


class _Identity:
    """Stands for all the layers that are equal. It is much quicker to hash than their description."""


_identities: WeakValueDictionary[Hashable, _Identity] = WeakValueDictionary()


class ForwardPath:
    """Runs one layer's calls. Only its layer holds it, and it is no part of the public API.

    Attributes:
        layer: The layer.
        setup: Its backend and options.
        static_params: What is known of its plans before any call.
    """

    def __init__(self, layer: LayerSpec, setup: LayerSetup) -> None:
        self.layer = layer
        self.setup = setup
        self.static_params = call_params.static_params(layer, setup.options)
        check_possible(setup.runner, self.static_params)
        # Equal layers share their bindings, so a program that builds its layers anew in each step piles up none.
        description = (setup, *(getattr(layer, name) for name in SPEC_ATTRIBUTES))
        self._identity = _identities.setdefault(description, _Identity())
        self._claim = claim_source(layer)

    def attend(self, metadata: AttentionMetadata, arguments: Arguments) -> Result:
        """Checks the arguments, appends the new keys and values to the cache, and attends."""
        layer = self.layer
        q = arguments.q
        device = q.device
        if q.is_cuda and device.index != current_device_index():
            with torch.cuda.device(device):  # Triton launches on the current device.
                return self.attend(metadata, arguments)
        step = metadata.core.current_step(device)
        binding = self._binding(metadata, step, arguments)
        plan = binding.plan

        # Nothing is written until everything has been checked.
        for prefix in plan.reused_prefixes:
            prefix.check(layer.layer_idx, binding.rule)
        if layer.kv_source_layer is not None and metadata.core.transaction is not None:
            check_source_has_written(layer, binding, step)
        if binding.has_indexer and plan.num_keys:
            _check_indexer_has_written(layer.layer_idx, metadata, step)
        mask = bias = epilogue = None
        if arguments.key_indices is not None:
            arguments.key_indices = as_key_indices(arguments.key_indices, plan, device)
        if arguments.attention_mask_data is not None or plan.params.mask == "custom":
            mask = custom_mask(arguments.attention_mask_data, plan, step)
        if arguments.relative_attention_bias is not None or plan.params.bias:
            bias = position_bias(layer, arguments.relative_attention_bias, plan, metadata.mapping, device)
        if (
            arguments.attention_sinks is not None
            or arguments.out_scale is not None
            or arguments.output is not None
            or binding.needs_epilogue
        ):
            epilogue = Epilogue(arguments, binding, (plan.num_tokens, layer.num_heads, layer.v_head_dim), device)

        if layer.mla_params is None:
            projections = store_keys(layer, arguments, binding, step)
            if binding.layout is None:
                lend_keys(layer, projections.k, projections.v, plan, step)
        else:
            projections = store_latents(layer, layer.mla_params, arguments, binding, step)
        if binding.summaries is not None:
            summarise_filled_pages(layer, binding, step)
        out, lse = self._run_kernels(arguments, binding, projections, mask, bias, epilogue)
        step.note_write(layer.layer_idx, binding.rule, plan.first_row, plan.last_row)

        if epilogue is None:
            output = out.view(plan.num_tokens, layer.num_heads * layer.v_head_dim)
        else:
            output, lse = epilogue.finish(out, lse, tag=metadata.core.token_checksum + layer.layer_idx)
        if lse is not None and arguments.return_lse:
            return output, lse
        return output

    def _binding(self, metadata: AttentionMetadata, step: Step, arguments: Arguments) -> Binding:
        """Finds the binding for this kind of call, and makes sure that all its parts are planned for the step."""
        window = arguments.attention_window_size
        if window is not None and type(window) is not int:  # Otherwise 8.0 would find the binding of 8.
            window = optional_size(window, "attention_window_size")
        key_block = arguments.key_block
        if type(key_block) is not int:
            key_block = as_int(key_block, "key_block", 1)
        key = (
            self._identity,
            step.kind,
            arguments.q.dtype,
            arguments.attention_mask,
            window,
            arguments.attention_input_type,
            arguments.attention_sinks is None,
            arguments.qkv_bias is None,
            arguments.rotary_cos_sin is None,
            arguments.use_bidirectional_spans,
            arguments.key_indices is None,
            key_block,
            None if arguments.backend_tensors is None else tuple(arguments.backend_tensors),
        )
        bindings = metadata.core.bindings
        try:
            binding: Binding | None = bindings.get(key)
        except TypeError:  # An argument that cannot be hashed is a mistake, which `bind` reports.
            binding = None
        if binding is None:
            binding = bind(self.layer, self.setup, metadata, step, arguments)
            bindings[key] = binding

        binding.plan.ensure(step)
        if binding.rotary is not None:
            binding.rotary.ensure(step)
            if binding.sink_rotary is not None:
                binding.sink_rotary.ensure(step)
        if binding.rank_merge is not None:
            binding.rank_merge.ensure(step)
        return binding

    def _run_kernels(
        self,
        arguments: Arguments,
        binding: Binding,
        projections: Projections,
        mask: torch.Tensor | None,
        bias: torch.Tensor | None,
        epilogue: Epilogue | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the kernels' output, as `[tokens, heads, size]`, and their LSE if anything needs it."""
        layer = self.layer
        plan = binding.plan
        q = projections.q
        lse = attention_sinks = out_scale = None
        if epilogue is None:
            out = q.new_empty(plan.num_tokens, layer.num_heads, layer.v_head_dim)
        else:
            out = epilogue.kernel_output()
            attention_sinks = epilogue.kernel_sinks
            out_scale = epilogue.kernel_scale
        if arguments.return_lse or (epilogue is not None and epilogue.needs_lse):
            lse = q.new_empty(plan.num_tokens, layer.num_heads, dtype=torch.float32)
        if not plan.num_tokens:
            return out, lse

        k = k_pool = projections.k
        v = v_pool = projections.v
        if binding.layout is not None and binding.v_pool is not None:
            k_pool = binding.layout.k
            v_pool = binding.v_pool
        q_pe = projections.q_pe
        tensors = arguments.backend_tensors
        inputs = Inputs(k, v, k_pool, v_pool, binding.k_scale, binding.v_scale, mask, bias, q_pe)
        if attention_sinks is not None or tensors is not None or binding.chooses_keys:
            inputs = InputsWithExtras.of(inputs)
            inputs.attention_sinks = attention_sinks
            inputs.tensors = tensors
            inputs.key_indices = arguments.key_indices
            inputs.summaries = binding.summaries
        slots = projections.unwritten_slots
        plan.run(Operands(q, projections.sink_q, projections.sink_q_pe, inputs, out, lse, out_scale, slots))
        return out, lse


def _check_indexer_has_written(layer_idx: int, metadata: AttentionMetadata, step: Step) -> None:
    """Refuses to cache tokens without their indexer's keys, since later steps would score whatever the slots held."""
    manager = metadata.kv_cache_manager
    if manager is None or layer_idx in manager.core.lent_index_layers:
        return
    serial = step.resources.log.index_serials.get(layer_idx)
    may_be_replayed = metadata.core.shape is not None and serial is not None
    if serial != step.serial and not may_be_replayed:
        raise InvalidInputError(
            f"layer {layer_idx} has an index_head_dim, so call select_keys before it in every step, also where the "
            "rows are short enough to be read whole; or take its get_index_buffers() first, to fill them yourself"
        )
