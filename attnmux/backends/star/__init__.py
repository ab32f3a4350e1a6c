"""Star attention (Acharya et al., arXiv:2411.17116): blocks with an anchor for the context, then global attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from attnmux.backends import registry
from attnmux.backends.auto import AutoAttention
from attnmux.backends.star.exchange import Exchange
from attnmux.errors import InvalidInputError
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.executor import Plan
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.parallel.mapping import star_config


class StarAttention(AttentionBackend):
    """The router cuts context rows into blocks and their anchor, and `inner_backend` runs the pieces."""

    name = "STAR"

    def __init__(self, *args: Any, inner_backend: str | type[AttentionBackend] = "AUTO", **kwargs: Any) -> None:
        inner = inner_backend if isinstance(inner_backend, type) else registry.get_attention_backend(inner_backend)
        if not issubclass(inner, AttentionBackend) or issubclass(inner, StarAttention):
            raise InvalidInputError(f"inner_backend must be a backend other than STAR, got {inner_backend!r}")
        self.inner_backend = inner
        super().__init__(*args, **kwargs)

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        return AutoAttention.unsupported(params)

    def _runner(self) -> type[AttentionBackend]:
        return self.inner_backend

    def _choose(self, params: PlanParams, metadata: AttentionMetadata) -> PlanParams:
        return super()._choose(
            params if params.cross else replace(params, star=star_config(metadata.mapping)), metadata
        )

    def _exchange(self, plan: Plan, metadata: AttentionMetadata, step: Step) -> Any:
        mapping = metadata.mapping
        if plan.params.cross or (mapping.cp_size == 1 and mapping.cp_group is None):
            return None
        key = Exchange, plan.params.input_type
        if not isinstance(exchange := metadata._plans.get(key), Exchange):
            exchange = metadata._plans[key] = Exchange(mapping, plan.params.input_type, step.device, plan.params.graph)
        exchange.ensure(step)
        tag = metadata._token_checksum + self.layer_idx
        return partial(exchange.merge, tag=tag) if exchange.num_tokens else None
