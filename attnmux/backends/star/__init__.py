"""Star attention (Acharya et al., arXiv:2411.17116): blocks with an anchor for the context, then global attention.

This backend only turns the rule on. `parallel/` holds the rule, the placement across ranks and their exchange.
"""

from typing import Any

from attnmux.backends.auto import AutoAttention
from attnmux.backends.registry import get_attention_backend
from attnmux.errors import InvalidInputError
from attnmux.forward.backend import AttentionBackend, Wrapping
from attnmux.metadata.params import PlanParams


class StarAttention(AttentionBackend):
    """Cuts context rows into blocks and their anchor, with the sizes in the mapping's `cp_config`. See docs/star.md.

    Args:
        *args: As for `AttentionBackend`.
        inner_backend: The backend that runs the pieces, as a name or a class.
        **kwargs: As for `AttentionBackend`, and the inner backend's own options.

    Raises:
        InvalidInputError: If `inner_backend` is STAR itself, or no backend.
    """

    name = "STAR"

    def __init__(self, *args: Any, inner_backend: str | type[AttentionBackend] = "AUTO", **kwargs: Any) -> None:
        inner = inner_backend if isinstance(inner_backend, type) else get_attention_backend(inner_backend)
        if not issubclass(inner, AttentionBackend) or issubclass(inner, StarAttention):
            raise InvalidInputError(f"inner_backend must be a backend other than STAR, got {inner_backend!r}")
        self._wrapping = Wrapping(inner=inner, star=True)
        super().__init__(*args, **kwargs)

    @property
    def inner_backend(self) -> type[AttentionBackend]:
        """The backend that runs the pieces."""
        return self._runner()

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        """Returns the reasons why the default inner backend, AUTO, cannot run a layer.

        Args:
            params: The static facts of the layer.
        """
        return AutoAttention.unsupported(params)
