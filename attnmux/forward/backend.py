"""`AttentionBackend`: the layer that users call, and the members through which a backend joins the shared path."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, overload

import torch

from attnmux.configs.layer import AttentionInputType, CustomAttentionMask, PredefinedAttentionMask
from attnmux.errors import InvalidInputError
from attnmux.forward import tracing
from attnmux.forward.arguments import SHARED_NAMES, Arguments, describe
from attnmux.forward.binding import LayerSetup
from attnmux.forward.kernel import BatchKernel, Kernel
from attnmux.forward.layer import SPEC_ATTRIBUTES, LayerSpec, has_q_scaling
from attnmux.forward.path import ForwardPath, Result
from attnmux.forward.segments import Group
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import Options, PlanParams
from attnmux.metadata.step import Step


class Wrapping(NamedTuple):
    """Set as `_wrapping`, before the constructor runs, by a layer that has another backend run its segments."""

    inner: "type[AttentionBackend]"
    star: bool  # Whether context rows follow Star's rule.


_DERIVED_ATTRIBUTES = ("_forward_path", "_compile_handle")  # A copy of a layer makes its own.
_BASE_ATTRIBUTES = frozenset([*SPEC_ATTRIBUTES, *_DERIVED_ATTRIBUTES, "_wrapping", "_given_options"])
_KERNEL_MEMBERS = ("kernel", "batch_kernel", "make_kernel", "make_batch_kernel", "route")
_SPARSE_FEATURES = frozenset(["key indices", "page mask"])  # A kernel that knows nothing of these would ignore them.


class AttentionBackend(LayerSpec):
    """An attention layer. It holds no parameters and no device memory, and it cannot be changed once built.

    A backend is a subclass that names its kernel and the `features` that this honours. Whatever it leaves out is
    refused. docs/backends.md shows how to write one.

    Attributes:
        Metadata: The metadata class, which is the same for every backend.
        name: The backend's name in messages.
        kernel: The class that runs one group of segments.
        batch_kernel: In place of `kernel`, a class that runs all of a step's segments.
        features: What the kernel honours, out of the names in `PlanParams.features`. A class that replaces the kernel
            or the route does not inherit "key indices" and "page mask".
        log2_lse: Whether a `Kernel` gives its log-sum-exp in base 2.
        keeps_route: A promise that `route` hides no key, and that its result stays valid while each row's last segment
            gains keys. A class that overrides `route` does not inherit the promise. Without it, `route` is called in
            every step, and the prefix cache serves the backend's pages to no other backend.
        option_defaults: The backend's own constructor keywords and their defaults. Kernels find the values in
            `PlanParams.options`.
        tensor_names: The backend's own keywords of `forward`, each a tensor. Kernels find them in `Inputs.tensors`.
    """

    Metadata: ClassVar[type[AttentionMetadata]] = AttentionMetadata
    name: ClassVar[str] = "AttentionBackend"
    kernel: ClassVar[type[Kernel]]
    batch_kernel: ClassVar[type[BatchKernel] | None] = None
    features: ClassVar[frozenset[str]] = frozenset()
    log2_lse: ClassVar[bool] = False
    keeps_route: ClassVar[bool] = True
    option_defaults: ClassVar[Mapping[str, Hashable]] = {}
    tensor_names: ClassVar[tuple[str, ...]] = ()

    _wrapping: Wrapping | None = None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        owner = next(base for base in cls.__mro__ if "keeps_route" in vars(base) or "route" in vars(base))
        if "keeps_route" not in vars(owner):
            cls.keeps_route = False
        owner = next(base for base in cls.__mro__ if vars(base).keys() & {"features", *_KERNEL_MEMBERS})
        if "features" not in vars(owner):
            cls.features = frozenset(cls.features) - _SPARSE_FEATURES
        names = cls.tensor_names
        if isinstance(names, str) or not all(name.isidentifier() and name not in SHARED_NAMES for name in names):
            raise InvalidInputError(f"tensor_names must be a tuple of keywords that forward lacks, got {names!r}")

    # What a backend may override

    @classmethod
    def missing(cls) -> list[str]:
        """Returns what this machine lacks for the backend, and how to get it. An empty list means that it can run."""
        return []

    @classmethod
    def missing_for(cls, params: PlanParams) -> list[str]:
        """Says what this machine lacks for one layer that the backend supports, such as that layer's compiled kernel.

        Args:
            params: The static facts of the layer.

        Returns:
            The problems and their remedies. By default they are those of `missing`.
        """
        return cls.missing()

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        """Says why the backend refuses a layer, beyond the features that it does not list.

        Args:
            params: The static facts of the layer.

        Returns:
            A clause for each reason, such as "it has no float32 kernels". The list is empty if there is none.
        """
        return []

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        """Says why the backend cannot run a layer.

        Args:
            params: The static facts of the layer.

        Returns:
            The features that it lacks, and then its `limits`. The list is empty if it can run the layer.
        """
        reasons = [f"it has no {feature}" for feature in params.features if feature not in cls.features]
        return reasons + cls.limits(params)

    @classmethod
    def delegate(cls, params: PlanParams) -> "type[AttentionBackend]":
        """Names the backend whose kernels run a layer. A backend that only chooses among others overrides this.

        Args:
            params: The static facts of the layer.

        Returns:
            A backend class. By default it is this one.
        """
        return cls

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        """Decides how a group is launched. It is not called for a backend with a `batch_kernel`.

        Args:
            group: Segments that the queries see.
            step: The step that is being planned.
            params: The static facts of the layer.

        Returns:
            One group for each launch. A backend may cut the segments further, and name a kernel in `Group.kernel`.
        """
        return [group]

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        """Builds a kernel, which then serves every group with the same `kernel` and `source`.

        Args:
            group: One of the groups that `route` returned.
            params: The static facts of the layer.
            device: The device of its tensors.

        Returns:
            The kernel. By default it is an instance of the class in `kernel`.
        """
        return cls.kernel(params, device)

    @classmethod
    def make_batch_kernel(cls, params: PlanParams, device: torch.device) -> BatchKernel | None:
        """Builds the kernel that takes a plan's whole batch.

        Args:
            params: The static facts of the layer.
            device: The device of its tensors.

        Returns:
            The kernel, or None to have such layers run group by group.
        """
        if cls.batch_kernel is None:
            return None
        return cls.batch_kernel(params, device)

    @classmethod
    def support_fused_rope(cls) -> bool:
        """Returns True, since every backend applies RoPE itself when a layer's `pos_embd_params` ask for it."""
        return True

    # Calling a layer

    @overload
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        *,
        return_lse: Literal[True],
        **keywords: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @overload
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        *,
        return_lse: Literal[False] = False,
        **keywords: Any,
    ) -> torch.Tensor: ...

    @overload
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        **keywords: Any,
    ) -> Any: ...

    def forward(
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
        rotary_cos_sin: torch.Tensor | None = None,
        use_bidirectional_spans: bool = True,
        key_indices: torch.Tensor | None = None,
        key_block: int = 1,
        **tensors: torch.Tensor | None,
    ) -> Result:
        """Appends the new keys and values to the cache, then attends. It never modifies its inputs.

        Args:
            q: The step's queries, packed as `[tokens, heads * head_dim]` or `[tokens, heads, head_dim]`. If `k` and `v`
                are None, it is the fused `[Q | K | V]`, except in a layer with a `kv_source_layer`.
            k: The new keys, packed likewise.
            v: The new values.
            metadata: The prepared step.
            attention_mask: The causal mask (the default), the full mask (the default in cross attention), or CUSTOM.
            attention_mask_data: For CUSTOM, each row's boolean `[new tokens, total keys]` matrix, in which True means
                visible. They come as a list, stacked, or flattened and joined; a CUDA graph takes only the last form.
            attention_window_size: Lets a query see only keys that are fewer than so many positions away.
            attention_sinks: `[num_heads]` learned logits, which join the softmax's denominator.
            relative_attention_bias: T5's `[num_heads, buckets]` table, for a layer with relative positions.
            attention_input_type: Whether the call brings all the rows, only the contexts, or only the others.
            latent_cache: For MLA, the `[tokens, kv_lora_rank + qk_rope_head_dim]` entries to append to the cache.
            q_pe: For MLA's generation layer, the `[tokens, heads, qk_rope_head_dim]` positional part of the queries.
            qkv_bias: A flat bias for `[Q | K | V]`, which is added before the rotation.
            out_scale: Multiplies the output, and makes it FP8. It is a number or a tensor of one element.
            output: A tensor to fill and return, in place of a new one.
            return_lse: Whether to return the log-sum-exp too.
            rotary_cos_sin: `[tokens, rope.dim]`: each token's cosines and then its sines, in place of those that the
                layer would compute.
            use_bidirectional_spans: False keeps the call causal within the step's `bidirectional_spans`.
            key_indices: Int32 `[tokens, k]` or `[tokens, num_kv_heads, k]`. Each token sees only the keys of its row
                that it lists, in any order and with -1 for none. The other masks still apply. See docs/sparse.md.
            key_block: Makes index `i` name the keys from `i * key_block` up to `(i + 1) * key_block`.
            **tensors: The backend's own tensors, which it lists in `tensor_names`.

        Returns:
            The output, `[tokens, num_heads * v_head_dim]`. With `return_lse`, also the log-sum-exp of the logits, as
            float32 `[tokens, num_heads]`.

        Raises:
            InvalidInputError: If an argument does not fit the layer, the step or the cache. Nothing was written.
            UnsupportedError: If the backend cannot run this call. The message names those that can.
            BackendUnavailableError: If this machine lacks something that the backend needs.
            TypeError: If a keyword is unknown to the backend.
        """
        if not isinstance(q, torch.Tensor) or not isinstance(metadata, AttentionMetadata):
            raise InvalidInputError(f"expected a tensor q and AttentionMetadata, got {type(q)} and {type(metadata)}")
        # They are passed by position, in the table's order, because keywords would cost each layer a microsecond.
        arguments = Arguments(
            q,
            k,
            v,
            attention_mask,
            attention_mask_data,
            attention_window_size,
            attention_sinks,
            relative_attention_bias,
            attention_input_type,
            latent_cache,
            q_pe,
            qkv_bias,
            out_scale,
            output,
            return_lse,
            rotary_cos_sin,
            use_bidirectional_spans,
            key_indices,
            key_block,
        )
        if tensors:
            arguments.backend_tensors = self._check_backend_tensors(tensors)
        if torch.compiler.is_compiling():
            return tracing.traced(self._compile_handle, self, metadata, arguments)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments.input_tensors()):
            return tracing.without_backward(self._forward_path, metadata, arguments)
        return self._forward_path.attend(metadata, arguments)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        **keywords: Any,
    ) -> Any:
        """Calls `forward`."""
        return self.forward(q, k, v, metadata, **keywords)

    def _check_backend_tensors(self, tensors: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor] | None:
        known = self._runner().tensor_names
        given = {}
        for name, tensor in tensors.items():
            if name not in known:
                raise TypeError(f"{type(self).__name__}.forward() got an unexpected keyword argument {name!r}")
            if tensor is None:
                continue
            if not isinstance(tensor, torch.Tensor):
                raise InvalidInputError(f"{name} must be a tensor, got {describe(tensor)}")
            given[name] = tensor
        return given or None

    # Building, copying and freezing a layer

    def _runner(self) -> "type[AttentionBackend]":
        """The backend that answers for this layer's segments, and whose options and tensors it takes."""
        if self._wrapping is None:
            return type(self)
        return self._wrapping.inner

    def _finish_init(self, options: dict[str, Hashable]) -> None:
        defaults = self._runner().option_defaults
        for name, value in options.items():
            if name not in defaults:
                raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
            _check_hashable(value, name)
        self._given_options = options
        self._build_path()

    def _build_path(self) -> None:
        """Attributes that a subclass has set count as options, since they may change what the layer computes."""
        runner = self._runner()
        own_attributes = {name: value for name, value in vars(self).items() if name not in _BASE_ATTRIBUTES}
        options = Options({**runner.option_defaults, **own_attributes, **self._given_options})
        star = self._wrapping is not None and self._wrapping.star
        path = ForwardPath(self, LayerSetup(runner=runner, star=star, options=options))
        self._forward_path: ForwardPath
        self._compile_handle: torch.Tensor
        vars(self).update(_forward_path=path, _compile_handle=tracing.paths.new(path))

    def __setattr__(self, name: str, value: object) -> None:
        is_built = "_forward_path" in vars(self)
        if is_built and name in vars(self):
            raise InvalidInputError(f"{name} is fixed when the layer is built, since plans depend on it")
        if is_built and name == "q_scaling" and not has_q_scaling(self, value):
            warnings.warn("assigning q_scaling leaves the logits as they are: give it to the constructor", stacklevel=2)
        super().__setattr__(name, value)
        if is_built:  # A subclass may set its attributes after it has called this class's constructor.
            self._build_path()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build_path()


def _check_hashable(value: object, name: str) -> None:
    try:
        hash(value)
    except TypeError:
        raise InvalidInputError(
            f"{name} must be hashable, since it is part of a plan's key; got {value!r:.80}"
        ) from None
