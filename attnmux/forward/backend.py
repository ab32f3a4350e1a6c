"""The one forward path, and the seam at which a backend joins it."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, ClassVar, Literal, overload

import torch

from attnmux.backends import registry
from attnmux.configs.layer import AttentionInputType, CustomAttentionMask, PredefinedAttentionMask
from attnmux.device import is_capturing
from attnmux.errors import BackendUnavailableError, InvalidInputError, UnsupportedError
from attnmux.forward import arguments, tracing
from attnmux.forward.arguments import Call
from attnmux.forward.executor import Plan
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.layer import LayerSpec
from attnmux.forward.segments import Group
from attnmux.forward.store import Binding, store_keys, store_latents
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.rope import RotaryTable
from attnmux.ops.write import appender, quantize


class AttentionBackend(LayerSpec):
    """An attention layer. It holds no parameters and no memory.

    A backend names its `kernel` and the `features` that this honours; whatever it leaves out is refused.
    """

    Metadata: ClassVar[type[AttentionMetadata]] = AttentionMetadata
    name: ClassVar[str] = "AttentionBackend"
    kernel: ClassVar[type[Kernel]]
    features: ClassVar[frozenset[str]] = frozenset()
    log2_lse: ClassVar[bool] = False  # whether its kernels give the log-sum-exp in base 2
    # Whether `route` hides no key, and its result stays valid while each row's last segment gains keys. A class that
    # overrides `route` does not inherit this promise, and must make it again.
    keeps_route: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__)
        owner = next(base for base in cls.__mro__ if "keeps_route" in vars(base) or "route" in vars(base))
        if "keeps_route" not in vars(owner):
            cls.keeps_route = False

    def _finish_init(self) -> None:
        self._check_early()
        self._key = f"{id(type(self))} {sorted(vars(self).items())}"
        self._handle = tracing.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in ("_key", "_handle")})
        self._finish_init()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_handle" in vars(self) and name in vars(self):
            raise InvalidInputError(f"{name} is fixed when the layer is built, since plans depend on it")
        super().__setattr__(name, value)

    # The seam

    @classmethod
    def missing(cls) -> list[str]:
        """What this machine lacks, and how to get it."""
        return []

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        """Reasons to refuse a layer, beyond the features that the backend doesn't list."""
        return []

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        """The launches for a group: a backend may cut it further, and name a kernel for each part."""
        return [group]

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        return cls.kernel(params, device)

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        """Every reason why this backend cannot run such a layer."""
        return [f"it has no {feature}" for feature in params.features if feature not in cls.features] + cls.limits(
            params
        )

    def _runner(self) -> "type[AttentionBackend]":
        """The backend that answers for this layer's segments."""
        return type(self)

    def _check_early(self) -> None:
        """Refuses what no dtype or device could make possible."""
        runner, params = self._runner(), self._static_params()
        on_cpu = replace(params, device_type="cpu", dtype=torch.float32)
        if (reasons := runner.unsupported(params)) and runner.unsupported(on_cpu):
            raise registry.refusal(runner.name, reasons, params)

    def _choose(self, params: PlanParams, metadata: AttentionMetadata) -> PlanParams:
        """Settles which class runs the segments."""
        if metadata.mapping.cp_size > 1 and not params.cross and params.star is None:
            raise UnsupportedError(
                f"{self.name} cannot attend across cp_size={metadata.mapping.cp_size} ranks; STAR can"
            )
        runner = self._runner()
        if reasons := runner.unsupported(params):
            raise registry.refusal(runner.name, reasons, params)
        if missing := runner.missing():
            raise BackendUnavailableError(f"{runner.name} cannot run here: {'; '.join(missing)}")
        return replace(params, backend=runner.delegate(params))

    @classmethod
    def delegate(cls, params: PlanParams) -> "type[AttentionBackend]":
        """The backend whose kernels run such a layer. A backend that only chooses among others overrides this."""
        return cls

    def _exchange(self, plan: Plan, metadata: AttentionMetadata, step: Step) -> Any:
        """A function that merges `(out, lse)` in place with other ranks' results, or None."""
        return None

    # The forward path

    @overload
    def forward(
        self, q: torch.Tensor, k: Any, v: Any, metadata: AttentionMetadata, *, return_lse: Literal[True], **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @overload
    def forward(
        self,
        q: torch.Tensor,
        k: Any,
        v: Any,
        metadata: AttentionMetadata,
        *,
        return_lse: Literal[False] = False,
        **options: Any,
    ) -> torch.Tensor: ...

    @overload
    def forward(self, q: torch.Tensor, k: Any, v: Any, metadata: AttentionMetadata, **options: Any) -> Any: ...

    def forward(  # type: ignore[misc]
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        *,
        attention_mask: PredefinedAttentionMask | CustomAttentionMask | None = None,
        attention_mask_data: torch.Tensor | list[torch.Tensor] | None = None,
        attention_window_size: int | None = None,
        attention_sinks: torch.Tensor | None = None,
        relative_attention_bias: torch.Tensor | None = None,
        attention_input_type: AttentionInputType = AttentionInputType.mixed,
        latent_cache: torch.Tensor | None = None,
        q_pe: torch.Tensor | None = None,
        qkv_bias: torch.Tensor | None = None,
        out_scale: float | torch.Tensor | None = None,
        output: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Appends the new keys and values to the cache, then attends. Inputs are never modified."""
        if not isinstance(q, torch.Tensor) or not isinstance(metadata, AttentionMetadata):
            raise InvalidInputError(f"expected a tensor q and AttentionMetadata, got {type(q)} and {type(metadata)}")
        call = Call(
            q,
            k,
            v,
            attention_mask_data,
            attention_sinks,
            relative_attention_bias,
            latent_cache,
            q_pe,
            qkv_bias,
            out_scale,
            attention_mask,
            attention_window_size,
            attention_input_type,
            return_lse,
        )
        if torch.compiler.is_compiling():
            return tracing.traced(self, metadata, call, output)
        if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors()):
            return tracing.without_backward(self, metadata, call, output)
        return self._attend(metadata, call, output)

    def __call__(self, q: torch.Tensor, k: Any, v: Any, metadata: AttentionMetadata, **options: Any) -> Any:
        return self.forward(q, k, v, metadata, **options)

    def _attend(self, metadata: AttentionMetadata, call: Call, output: torch.Tensor | None) -> Any:
        q, device = call.q, call.q.device
        if q.is_cuda and device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):  # Triton launches on the current device
                return self._attend(metadata, call, output)
        step = metadata._current(device)
        plan, pool, _, _ = binding = self._bind(metadata, step, call)
        mask = bias = out = None
        if call.mask_data is not None or plan.params.mask == "custom":
            mask = arguments.custom_mask(call.mask_data, plan, step)
        if call.relative_bias is not None or plan.params.bias:
            bias = arguments.position_bias(self, call.relative_bias, plan, metadata.mapping, device)
        if call.sinks is not None:
            arguments.as_floats(call.sinks, "attention_sinks", (self.num_heads,), device)
        if call.out_scale is not None:
            arguments.check_out_scale(call.out_scale, device)
        shape = plan.num_tokens, self.num_heads, self.v_head_dim
        if output is not None:
            dtype = q.dtype if call.out_scale is None else torch.float8_e4m3fn
            out = arguments.writable_output(output, shape, dtype, call.tensors())
        exchange = self._exchange(plan, metadata, step)

        store = store_latents if self.latent else store_keys
        queries, sink_queries, k, v = store(self, call, binding, step)
        k_pool = k if pool is None else pool.k
        v_pool = v if pool is None else k_pool[..., : self.v_head_dim] if pool.v is None else pool.v
        inputs = Inputs(k, v, k_pool, v_pool, self.k_scale, self.v_scale, mask, bias, None)
        in_place = out is not None
        out = q.new_empty(*shape) if out is None else out
        lse = plan.run(queries, sink_queries, inputs, out, bool(call.return_lse or exchange or call.sinks is not None))

        if exchange:
            exchange(out, lse)
        if call.sinks is not None and lse is not None:
            with_sinks = torch.logaddexp(lse, call.sinks.float())
            out.mul_((lse - with_sinks).exp_().nan_to_num_(0)[..., None])
            lse = with_sinks
        if call.out_scale is not None:
            scale = call.out_scale.reshape(()) if isinstance(call.out_scale, torch.Tensor) else call.out_scale
            out = quantize(out.float() * scale, torch.float8_e4m3fn)
        if output is None:
            output = out.view(shape[0], shape[1] * shape[2])
        elif not in_place:
            output.copy_(out.view(output.shape))
        return (output, lse) if call.return_lse else output

    def _bind(self, metadata: AttentionMetadata, step: Step, call: Call) -> Binding:
        key = self._key, step.kind, call.q.dtype, _spell(call.mask), _spell(call.window), _spell(call.input_type)
        if (binding := metadata._bindings.get(key)) is None:
            binding = metadata._bindings[key] = self._new_binding(metadata, step, call)
        binding.plan.ensure(step)
        for table in binding.tables:
            table.ensure(step)
        step.run_with[id(binding.plan)] = binding.plan.params
        return binding

    def _new_binding(self, metadata: AttentionMetadata, step: Step, call: Call) -> Binding:
        manager = None if step.tables is None else metadata.kv_cache_manager
        params, pool = self._call_params(call.q, step.rows.cross, manager, call.mask, call.window, call.input_type)
        params = self._choose(replace(params, graph=metadata.is_cuda_graph), metadata)
        if params not in metadata._plans and is_capturing(step.device):
            raise InvalidInputError("cannot plan during CUDA graph capture: run each layer once before capturing")
        plans: dict[Hashable, Any] = metadata._plans
        tables = []
        if self.rope:
            for limit in (None, (params.window or 0) - 1)[: 2 if params.sink_tokens else 1]:
                if (self.rope, limit) not in plans:
                    plans[self.rope, limit] = RotaryTable(self.rope, limit, step.device)
                tables.append(plans[self.rope, limit])
        append = None if pool is None or pool.v is None else appender(pool.k, pool.v, self.k_scale, self.v_scale)
        return Binding(plans.setdefault(params, Plan(params, step.device)), pool, tuple(tables), append)


def _spell(option: Any) -> Any:
    """Hashable even if the option is a mistake, and different for 8 and 8.0."""
    return option if option is None or isinstance(option, str) else repr(option)
