"""Multi-head latent attention (MLA) over a cache that holds only the compressed latent.

The model's own `forward` runs, and expands the new tokens' latents into keys and values. A hook catches the latents on
their way into that expansion. As in DeepSeek's code, `pe` names the part of a head that is rotated, and `nope` the part
that is not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnmux import AttentionBackend, AttentionInputType, MLAParams, StarAttention
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.passes import Pass, current_pass
from attnmux.integrations.transformers.sites import Latent


def recognise_latent(module: nn.Module, given: object, result: object, key: Tensor, value: Tensor) -> Latent | None:
    """Says whether a module's call expanded a latent into these `[1, heads, tokens, size]` keys and values.

    That is so if its result is each head's key and value, but for an end of the key that all heads share.
    """
    _, heads, tokens, head_dim = key.shape
    value_dim = value.shape[3]
    if not isinstance(given, Tensor) or not isinstance(result, Tensor) or given.ndim == 0 or result.ndim == 0:
        return None
    nope_dim = result.shape[-1] // heads - value_dim
    rank = given.shape[-1]
    if not 0 < nope_dim < head_dim:
        return None
    if given.numel() != tokens * rank or result.numel() != tokens * heads * (nope_dim + value_dim):
        return None

    k_nope, k_pe = key[0].transpose(0, 1).split([nope_dim, head_dim - nope_dim], dim=2)
    expanded = torch.cat([k_nope, value[0].transpose(0, 1)], dim=2)
    if not torch.equal(result.flatten(), expanded.flatten()) or not torch.equal(k_pe, k_pe[:, :1].expand_as(k_pe)):
        return None
    if not _is_linear(module, given):
        return None
    sizes = MLAParams(
        q_lora_rank=None,
        kv_lora_rank=rank,
        qk_rope_head_dim=head_dim - nope_dim,
        qk_nope_head_dim=nope_dim,
        v_head_dim=value_dim,
    )
    return Latent(module, sizes)


def is_still_linear(latent: Latent, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether queries can still absorb the expansion. An adapter that came later may have given it a bias."""
    if _is_bare_matrix(latent.expander):
        return True
    example = torch.ones(1, 1, latent.sizes.kv_lora_rank, dtype=dtype, device=device)
    return _is_linear(latent.expander.forward, example)  # This skips `catch_latent`, which needs a pass.


def catch_latent(expander: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook before the expander, which leaves its input in the pass for the attention that follows."""
    current_pass().compressed_kv = args[0]


class LatentLayer:
    """Rows with nothing cached attend over expanded keys. The others fold the expansion into their queries.

    On STAR all rows do the latter, since `num_contexts` then tells contexts from queries, cached or not. So do
    rows with `key_indices`, whose keys all heads then gather at once.
    """

    def __init__(
        self, backend: type[AttentionBackend], index: int, heads: int, latent: Latent, options: dict[str, Any]
    ) -> None:
        sizes = latent.sizes
        self._expander = latent.expander
        self._sizes = sizes
        self._is_star = issubclass(backend, StarAttention)
        head_dim = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim
        self._context = backend(index, heads, head_dim, heads, mla_params=sizes, **options)
        self._generation = backend(index, heads, latent.cached_size, 1, mla_params=sizes, **options)

    def attend(self, current: Pass, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        """Takes the expanded `[tokens, heads, size]` tensors, and keywords of `AttentionBackend.forward`."""
        if current.compressed_kv is None:
            raise UnsupportedError("an attention layer has not expanded its latent, as it did when it was attached")
        compressed = current.compressed_kv.reshape(len(k), self._sizes.kv_lora_rank)
        current.compressed_kv = None
        latent = torch.cat([compressed, k[:, 0, self._sizes.qk_nope_head_dim :]], dim=1)

        if self._is_star or "key_indices" in keywords:
            return self._absorbed(current, q, latent, AttentionInputType.mixed, keywords)
        split = current.num_context_tokens
        later_rows = AttentionInputType.generation_only
        if split == 0:
            return self._absorbed(current, q, latent, later_rows, keywords)
        contexts: Tensor = self._context.forward(
            q[:split],
            k[:split],
            v[:split],
            current.metadata,
            attention_input_type=AttentionInputType.context_only,
            latent_cache=latent[:split],
            **keywords,
        )
        if split == len(latent):
            return contexts
        return torch.cat([contexts, self._absorbed(current, q[split:], latent[split:], later_rows, keywords)])

    def _absorbed(
        self, current: Pass, q: Tensor, latent: Tensor, rows: AttentionInputType, keywords: dict[str, Any]
    ) -> Tensor:
        sizes = self._sizes
        heads = q.shape[1]
        q_nope, q_pe = q.split([sizes.qk_nope_head_dim, sizes.qk_rope_head_dim], dim=2)
        weight = _matrix(self._expander, latent[:, : sizes.kv_lora_rank]).unflatten(0, (heads, -1))
        to_key, to_value = weight.split([sizes.qk_nope_head_dim, sizes.v_head_dim], dim=1)
        # The indices stand for the token, the head, the unrotated part, the latent's rank and the value.
        query = torch.cat([torch.einsum("thn,hnr->thr", q_nope, to_key), q_pe], dim=2)
        output = self._generation.forward(
            query.flatten(1),
            None,
            None,
            current.metadata,
            attention_input_type=rows,
            latent_cache=latent,
            q_pe=q_pe,
            **keywords,
        )
        return torch.einsum("thr,hvr->thv", output.unflatten(1, (heads, -1)), to_value).flatten(1)


def _is_bare_matrix(expander: nn.Module) -> bool:
    return type(expander) is nn.Linear and expander.bias is None


def _matrix(expander: Any, example: Tensor) -> Tensor:
    """The `[outputs, inputs]` matrix that a module applies. An adapted or quantised one shows it on the identity."""
    if _is_bare_matrix(expander):
        weight: Tensor = expander.weight
        return weight
    identity = torch.eye(example.shape[-1], dtype=example.dtype, device=example.device)
    columns: Tensor = expander(identity)
    return columns.T


@torch.no_grad()
def _is_linear(module: Callable[[Tensor], Tensor], example: Tensor) -> bool:
    """Whether a module has no bias and no activation. Negating an input and doubling it round nothing."""
    return torch.allclose(module(-2 * example), -2 * module(example), rtol=1e-2, atol=1e-4)
