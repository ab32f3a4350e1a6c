"""Backends against the attention modules of Transformers' GPT-2, GPT-J, Llama and GPTBigCode, run in float32."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch
import transformers

import attnmux
from attnmux.testing import TOLERANCES, Layer, relative_error
from attnmux.testing.parts import FP8, INT8
from attnmux.testing.reference import ReferenceLayer
from attnmux.testing.variants import needs_rare_kernel

STEPS, SINK_TOKENS = 7, 4
AXES = {
    "family": ["gpt2", "gptj", "llama", "gpt_bigcode", "llama"],
    "dtype": [torch.float16, torch.bfloat16, torch.float32],
    "head_dim": [32, 64, 80, 96, 104, 112, 128, 160, 256, 128],
    "context": [1, 45, 82, 528, 1016, 2048],
    "paged": [True, False],
    "padding": [None, "left", "right"],
    "qkv_bias": [False, True],
    "beams": [1, 2, 4],
    "custom": [False, False, True],
}
LLAMA_AXES = {
    "group": [1, 2, 3, 4, 5, 7, 8, 16],
    "theta": [1e4, 1e6],
    "scaling": [("default", None), ("linear", 2.0), ("linear", 3.0), ("dynamic", 2.0), ("dynamic", 3.0)],
}
# Only without RoPE: Transformers' float32 angles would move keys across 8-bit rounding edges, and its rotary
# positions cannot count within a streaming window. The scenarios cover those pairs against the oracle.
UNROTATED_AXES = {"quant": [None, INT8, FP8], "streaming": [False, True]}


def sample(count=20):
    """Each value of each axis comes up, paired at random."""
    rng = random.Random(0)
    cases = [SimpleNamespace(seed=seed, quant=None, streaming=False, group=1, scaling=(None,)) for seed in range(count)]
    for axes, families in [(AXES, None), (LLAMA_AXES, ["llama"]), (UNROTATED_AXES, ["gpt2", "gpt_bigcode"])]:
        chosen = [case for case in cases if families is None or case.family in families]
        for name, values in axes.items():
            for case, value in zip(chosen, rng.sample((values * count)[: len(chosen)], len(chosen)), strict=True):
                setattr(case, name, value)
    for case in cases:
        case.heads, case.kv_heads = {"llama": (2 * case.group, 2), "gpt_bigcode": (6, 1)}.get(case.family, (2, 2))
        case.window = max(case.context // 2, 6) if case.streaming and not case.custom else None
        if case.scaling[0] == "dynamic":
            case.padding = None  # Transformers scales a whole batch by its longest row
        layer = Layer(head_dim=case.head_dim, quant=case.quant, window=case.window)
        dtypes = (case.dtype, torch.bfloat16, torch.float32)
        case.dtype = next(dtype for dtype in dtypes if not needs_rare_kernel(layer, dtype))
    return cases


def configure(case):
    sizes = {"hidden_size": case.heads * case.head_dim, "num_attention_heads": case.heads, "num_hidden_layers": 1}
    sizes |= {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": case.context + STEPS}
    if case.family == "llama":
        kind, factor = case.scaling
        rope = {"rope_type": kind, "rope_theta": case.theta} | ({"factor": factor} if factor else {})
        sizes |= {"max_position_embeddings": case.context + 3, "rope_parameters": rope, "attention_bias": True}
        return transformers.LlamaConfig(**sizes, num_key_value_heads=case.kv_heads, intermediate_size=4)
    rotary = {"rotary_dim": case.head_dim // 2} if case.family == "gptj" else {}
    return transformers.AutoConfig.for_model(case.family, **sizes, **rotary, n_inner=4)


class Module:
    """A one-layer model whose projections are replaced, so that its attention runs on given inputs."""

    def __init__(self, case, config, device):
        with torch.device("meta"):
            self.model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        modules = dict(self.model.named_modules())
        self.hidden = config.hidden_size
        widths = [self.hidden, case.kv_heads * case.head_dim, case.kv_heads * case.head_dim]
        path = "layers.0.self_attn" if case.family == "llama" else "h.0.attn"
        attention = modules[path]
        parts = {"c_attn": lambda: self.qkv}
        parts |= {f"{name}_proj": lambda i=i: self.qkv.split(widths, -1)[i] for i, name in enumerate("qkv")}
        for name, child in attention.named_children():
            if name in parts:
                child.forward = lambda _, part=parts[name]: part()
            elif name in ("c_proj", "o_proj", "out_proj"):
                child.forward = self._record
            if name.endswith(("_proj", "c_attn")):
                child._parameters.clear()  # never used, and large
        self.model.to_empty(device=device)
        for name, module in modules.items():  # to_empty lost the rotary tables
            if name.endswith("rotary_emb"):
                self.model.set_submodule(name, type(module)(config).to(device))
            if "embed_positions" in module._buffers and module is attention:
                table = transformers.models.gptj.modeling_gptj.create_sinusoidal_positions
                module.embed_positions = table(*module.embed_positions.shape).to(device)

        self.cache = transformers.DynamicCache()
        self.keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        if case.quant:
            rounding = ReferenceLayer(Layer(1, 1, case.head_dim, quant=case.quant), case.dtype)
            update = self.cache.update

            def update_rounded(k, v, *args, **kwargs):
                k, v = rounding.load(rounding.store(torch.cat([k, v], -1))).float().chunk(2, -1)
                return update(k, v, *args, **kwargs)

            self.cache.update = update_rounded

    def _record(self, attended):
        self.attended = attended
        return attended

    def __call__(self, qkv, positions, visible):
        self.qkv = qkv
        self.model(
            inputs_embeds=qkv.new_zeros(*qkv.shape[:2], self.hidden),
            position_ids=positions,
            attention_mask=torch.where(visible, 0, torch.finfo(torch.float32).min)[:, None],
            use_cache=True,
            **{self.keyword: self.cache},
        )
        return self.attended


def build(backend, case, config, device):
    kind = {"llama": "rope_gpt_neox", "gptj": "rope_gptj"}.get(case.family)
    layer = attnmux.create_attention(
        backend,
        layer_idx=0,
        num_heads=case.heads,
        head_dim=case.head_dim,
        num_kv_heads=case.kv_heads,
        quant_config=case.quant,
        pos_embd_params=kind and attnmux.PositionalEmbeddingParams(kind, attnmux.RopeParams.from_config(config)),
        sink_token_length=SINK_TOKENS if case.window else None,
    )
    cache = attnmux.KVCacheManager(
        attnmux.KvCacheConfig(max_tokens=(2 * case.beams + 2) * (case.context + 32)),
        attnmux.CacheType.SELF,
        num_layers=1,
        num_kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        tokens_per_block=16 if case.paged else case.context + STEPS,
        dtype=Layer(quant=case.quant).cache_dtype(case.dtype),
        device=device,
    )
    return layer, cache, layer.Metadata(max_num_requests=8, max_num_tokens=2 * case.context, kv_cache_manager=cache)


def visibility(case, present, new):
    """Positions and a `[rows, new, keys]` mask for the last `new` columns of a padded batch."""
    position = (present.cumsum(1) - 1).clamp(min=0)
    t, s = position[:, -new:, None], position[:, None]
    visible = s <= t
    if case.custom:
        visible = (torch.rand(visible.shape, device=present.device) < 0.5) | (s == t)
    if case.window:
        visible &= (s < SINK_TOKENS) | (s > t - (case.window - SINK_TOKENS))
    return position[:, -new:], visible & present[:, None]


@pytest.mark.parametrize(
    ("backend", "device"), [("VANILLA", "cpu"), pytest.param("AUTO", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("case", sample(), ids=lambda case: f"{case.seed}-{case.family}-head{case.head_dim}")
@torch.no_grad()
def test_a_context_and_generation_equal_the_module(case, backend, device):
    if device == "cpu":
        case = SimpleNamespace(**vars(case) | {"context": min(case.context, 150), "window": case.window and 6})
    torch.manual_seed(case.seed)
    rng, config = random.Random(case.seed), configure(case)
    module = Module(case, config, device)
    layer, cache, metadata = build(backend, case, config, device)
    width = (case.heads + 2 * case.kv_heads) * case.head_dim
    bias = (torch.randn(width, device=device) / 2).to(case.dtype)
    bound = TOLERANCES[case.dtype] + (1e-3 if case.family in ("llama", "gptj") else 0)

    def step(present, new):
        qkv, real = torch.randn(len(present), new, width, device=device).to(case.dtype), present[:, -new:]
        positions, visible = visibility(case, present, new)
        options = {"attention_window_size": case.window, "qkv_bias": bias if case.qkv_bias else None}
        if case.custom:
            masks = [mask[queries][:, keys] for mask, queries, keys in zip(visible, real, present, strict=True)]
            options |= {"attention_mask": attnmux.CustomAttentionMask.CUSTOM, "attention_mask_data": masks}
        qkv = qkv if case.qkv_bias else qkv + bias
        expected = module(qkv.float() + bias.float() if case.qkv_bias else qkv.float(), positions, visible)
        packed, seq_lens = attnmux.pack_padded(qkv, real)
        with metadata.step(request_ids=list(range(len(present))), seq_lens=seq_lens):
            out = layer.forward(packed, None, None, metadata, **options)
        assert (
            relative_error(attnmux.unpack_padded(out, real).flatten(0, 1), (expected * real[..., None]).flatten(0, 1))
            < bound
        )

    present = torch.ones(2, case.context, dtype=torch.bool, device=device)
    if case.padding:
        present[1, (case.context + 1) // 2 :] = False
        present = present.flip(1) if case.padding == "left" else present
    step(present, case.context)

    rows = list(range(2 * case.beams))
    for row in rows[2:]:
        cache.fork(row % 2, row)
    parents = [row % 2 for row in rows]
    for _ in range(STEPS):
        module.cache.reorder_cache(torch.tensor(parents, device=device))
        present = torch.nn.functional.pad(present[parents], (0, 1), value=True)
        step(present, 1)
        parents = [rng.choice(rows[row % 2 :: 2]) for row in rows]
        cache.reorder(rows, parents)
