"""Tiny random models of each family, and Transformers' eager attention as their reference."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, WhisperForConditionalGeneration

VOCAB = 96
WINDOW = 5
MIXED = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
GLM_LATENT = {"num_attention_heads": 20, "num_key_value_heads": 20, "qk_nope_head_dim": 192, "v_head_dim": 256}
NO_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def settings(family, head_dim):
    heads = {"hidden_size": 4 * head_dim, "num_attention_heads": 4, "num_hidden_layers": 2}
    base = {**heads, "intermediate_size": 64, "max_position_embeddings": 128}
    llama = {**base, "num_key_value_heads": 2, "head_dim": head_dim}
    windowed = {**llama, "sliding_window": WINDOW}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}  # all of them, so that rounding cannot reroute
    seq2seq = {"d_model": 4 * head_dim, "encoder_layers": 2, "decoder_layers": 3, "decoder_start_token_id": 1}
    for side in ("encoder", "decoder"):
        seq2seq |= {f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
    latent = (512, 64, 128, 128) if head_dim >= 64 else (24, 8, 16, 12)
    routed = {
        "moe_intermediate_size": 32,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    deepseek = {
        **base,
        **routed,
        **dict(zip(("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), latent, strict=True)),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16 if head_dim >= 64 else 4),
        "q_lora_rank": 32,
        "first_k_dense_replace": 1,
    }
    per_layer_inputs = {
        **windowed,
        "num_hidden_layers": 4,
        "layer_types": MIXED * 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 16,
    }
    return {
        "llama": llama,
        "mistral": windowed,
        "qwen2": {**windowed, "use_sliding_window": True, "max_window_layers": 1},
        "qwen3": llama,
        "gemma2": {**windowed, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
        "gemma3_text": {**windowed, "layer_types": MIXED, "query_pre_attn_scalar": head_dim + 8},
        "phi3": {**base, "num_key_value_heads": 2, "sliding_window": WINDOW},
        "gpt_oss": {**windowed, **experts, "rope_parameters": dict(YARN)},
        "gpt2": {**heads, "n_positions": 128, "scale_attn_by_inverse_layer_idx": True},
        "gpt_neox": base,
        "gpt_bigcode": {**heads, "n_positions": 128},
        "deepseek_v3": {**deepseek, "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
        "deepseek_v2": {**deepseek, "q_lora_rank": None},
        "sarvam_mla": deepseek,
        # Its values are as wide as its keys, and it has 20 heads.
        "glm4_moe_lite": {**deepseek, **(GLM_LATENT if head_dim >= 64 else {"v_head_dim": 24})},
        "gemma3n_text": {**per_layer_inputs, "num_kv_shared_layers": 2, "laurel_rank": 8},
        "gemma4_text": {**per_layer_inputs, "global_head_dim": 512 if head_dim >= 64 else 32},
        "mimo_v2_flash": {
            **windowed,
            **routed,
            "num_key_value_heads": 1,  # The windowed layers have twice as many.
            "head_dim": 192 if head_dim >= 64 else 24,
            "v_head_dim": 128 if head_dim >= 64 else 16,
        },
        # These three state their windows or chunks only in the mask.
        "phimoe": {**windowed, **experts},
        "qwen2_moe": {
            **windowed,
            "use_sliding_window": True,
            "layer_types": MIXED,
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
        },
        "llama4_text": {
            **llama,
            **experts,
            "intermediate_size_mlp": 64,
            "attention_chunk_size": WINDOW,
            "num_hidden_layers": 4,  # The fourth has no RoPE, and scales its queries by their positions.
            "floor_scale": 4,
            "attn_scale": 0.5,
        },
        "bart": {**seq2seq, "max_position_embeddings": 128},
        "t5": {
            "d_model": 64,
            "d_kv": head_dim,
            "d_ff": 64,
            "num_heads": 4,
            "num_layers": 2,
            "num_decoder_layers": 3,
            "relative_attention_num_buckets": 8,
            "relative_attention_max_distance": 12,
            "decoder_start_token_id": 0,
        },
        "whisper": {**seq2seq, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 128},
    }.get(family, heads)


def tiny(family, head_dim=16, **overrides):
    """Weights large enough that attention is far from uniform and moves the logits."""
    options = {**settings(family, head_dim), "vocab_size": VOCAB, **NO_SPECIAL_TOKENS, **overrides}
    config = AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    if family == "whisper":
        config._attn_implementation = "eager"
        model = WhisperForConditionalGeneration(config)
    else:
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("sinks") or "relative_attention_bias" in name:
                weight.normal_()
            elif name.endswith("q_norm.weight") and family in ("gemma3n_text", "gemma4_text"):
                weight.fill_(len(weight) ** -0.5)  # They leave the logits' scale to this weight.
            elif weight.ndim > 1 and family != "t5":  # T5 already scales its weights by their fan-in
                weight.normal_(std=(config.hidden_size if weight.ndim > 2 else weight.shape[1]) ** -0.5)
    return model.eval()


def on_gpu(model):
    """The model in bfloat16 on the GPU, and a float32 twin on the CPU with the same rounded weights."""
    fast = copy.deepcopy(model)
    for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True):
        ours.data = ours.data.bfloat16()  # not Module.to, which would round the rotary frequencies too
        theirs.data = ours.data.float()
    if hasattr(fast, "final_logits_bias"):
        fast.final_logits_bias = fast.final_logits_bias.bfloat16()
    return fast.cuda(), model


def random_tokens(count, seed=0):
    return torch.randint(1, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def random_source(model, seed):
    if model.main_input_name == "input_features":
        return torch.randn(8, 40, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    return random_tokens(3 + 11 * seed, seed + 100)


@torch.no_grad()
def eager_logits(model, tokens, source=None, **inputs):
    ids = torch.tensor([tokens])
    if source is None:
        return model(ids, use_cache=False, **inputs).logits[0]
    return model(torch.as_tensor(source)[None], decoder_input_ids=ids, use_cache=False).logits[0]


def assert_logits(actual, expected):
    """Within 1e-4 in float32. In bfloat16 the whole model rounds, so each token gets 5% of its logits' norm."""
    assert actual.shape == expected.shape
    difference = actual.float().cpu() - expected
    if actual.dtype == torch.float32:
        assert difference.abs().max() <= 1e-4
    else:
        assert (difference.norm(dim=-1) / expected.norm(dim=-1)).max() <= 0.05


def greedy(model, prompt, new_tokens):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
    return output[0, len(prompt) :].tolist()
