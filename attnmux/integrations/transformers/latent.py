"""DeepSeek's attention over the compressed cache. Transformers' own forward expands it before any hook can see it.

As in DeepSeek's code, `pe` names the part of a head that is rotated, and `nope` the part that is not.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from attnmux import AttentionBackend, AttentionInputType, MLAParams, StarAttention
from attnmux.integrations.transformers.passes import Pass, current_pass


def latent_forward(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Replaces the attention module's `forward`. It projects and rotates, and hands the latent to a `LatentLayer`."""
    hidden = hidden_states[0]
    if module.q_lora_rank is None:
        query = module.q_proj(hidden)
    else:
        query = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden)))
    query = query.unflatten(1, (module.num_heads, -1))
    q_nope, q_pe = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=2)
    compressed, k_pe = module.kv_a_proj_with_mqa(hidden).split([module.kv_lora_rank, module.qk_rope_head_dim], dim=1)

    rotate: Any = deepseek.apply_rotary_pos_emb
    if module.config.rope_interleave:
        rotate = deepseek.apply_rotary_pos_emb_interleave
    # The rotation takes [batch, tokens, heads, size].
    q_pe, k_pe = rotate(q_pe[None], k_pe[None, :, None], *position_embeddings, unsqueeze_dim=2)
    latent = torch.cat([module.kv_a_layernorm(compressed), k_pe[0, :, 0]], dim=1)

    current = current_pass()
    layer = current.next_layer(module)
    output = layer(current, q_nope, q_pe[0], latent)
    return module.o_proj(output)[None], None


class LatentLayer:
    """Rows with nothing cached attend over expanded keys. The others fold `kv_b_proj` into their queries.

    On STAR all rows do the latter, since `num_contexts` then tells contexts from queries, cached or not.
    """

    def __init__(self, backend: type[AttentionBackend], index: int, module: Any, options: dict[str, Any]) -> None:
        self._module = module
        self._is_star = issubclass(backend, StarAttention)
        self._sizes = MLAParams(
            q_lora_rank=module.q_lora_rank,
            kv_lora_rank=module.kv_lora_rank,
            qk_rope_head_dim=module.qk_rope_head_dim,
            qk_nope_head_dim=module.qk_nope_head_dim,
            v_head_dim=module.v_head_dim,
        )
        options = {**options, "mla_params": self._sizes, "softmax_scale": module.scaling}
        self._context = backend(index, module.num_heads, module.qk_head_dim, module.num_heads, **options)
        self._generation = backend(index, module.num_heads, latent_size(module), 1, **options)

    def __call__(self, current: Pass, q_nope: Tensor, q_pe: Tensor, latent: Tensor) -> Tensor:
        split = 0 if self._is_star else current.num_context_tokens
        if split == 0:
            return self._absorbed(current, q_nope, q_pe, latent)
        if split == len(latent):
            return self._expanded(current, q_nope, q_pe, latent)
        contexts = self._expanded(current, q_nope[:split], q_pe[:split], latent[:split])
        others = self._absorbed(current, q_nope[split:], q_pe[split:], latent[split:])
        return torch.cat([contexts, others])

    def _expanded(self, current: Pass, q_nope: Tensor, q_pe: Tensor, latent: Tensor) -> Tensor:
        sizes = self._sizes
        heads = q_nope.shape[1]
        expanded = self._module.kv_b_proj(latent[:, : sizes.kv_lora_rank]).unflatten(1, (heads, -1))
        k_nope, value = expanded.split([sizes.qk_nope_head_dim, sizes.v_head_dim], dim=2)
        k_pe = latent[:, None, sizes.kv_lora_rank :].expand_as(q_pe)
        query = torch.cat([q_nope, q_pe], dim=2)
        key = torch.cat([k_nope, k_pe], dim=2)
        fused = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1)
        return self._context.forward(
            fused,
            None,
            None,
            current.metadata,
            attention_input_type=AttentionInputType.context_only,
            latent_cache=latent,
        )

    def _absorbed(self, current: Pass, q_nope: Tensor, q_pe: Tensor, latent: Tensor) -> Tensor:
        sizes = self._sizes
        heads = q_nope.shape[1]
        weight = self._module.kv_b_proj.weight.unflatten(0, (heads, -1))
        to_key, to_value = weight.split([sizes.qk_nope_head_dim, sizes.v_head_dim], dim=1)
        # The indices stand for the token, the head, the unrotated part, the latent's rank and the value.
        query = torch.cat([torch.einsum("thn,hnr->thr", q_nope, to_key), q_pe], dim=2)
        output = self._generation.forward(
            query.flatten(1),
            None,
            None,
            current.metadata,
            attention_input_type=AttentionInputType.mixed if self._is_star else AttentionInputType.generation_only,
            latent_cache=latent,
            q_pe=q_pe,
        )
        return torch.einsum("thr,hvr->thv", output.unflatten(1, (heads, -1)), to_value).flatten(1)


def latent_size(module: Any) -> int:
    """How many values the cache holds for a token: the compressed key and value, then the positional key."""
    return int(module.kv_lora_rank + module.qk_rope_head_dim)
