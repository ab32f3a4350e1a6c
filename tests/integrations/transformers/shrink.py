"""A tiny random model of any causal type, made by shrinking the type's default configuration.

Windows, chunks and thresholds shrink too, so that a few dozen tokens reach whatever depends on the length.
"""

import dataclasses
from functools import partial

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tests.integrations.transformers.models import MIXED, VOCAB, WINDOW

LAYERS = 4
HEADS = 4
MAX_PARAMETERS = 20_000_000


def _sizes(head_dim):
    """The fields that get each value, unless their default is None or 0."""
    fields_by_size = [
        (
            LAYERS,
            "num_hidden_layers num_layers n_layer n_layers num_blocks decoder_layers encoder_layers "
            "num_decoder_layers num_encoder_layers",
        ),
        (
            HEADS,
            "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads num_kv_heads "
            "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads "
            "linear_num_value_heads linear_num_heads index_num_heads indexer_n_heads",
        ),
        (2, "linear_num_key_heads swa_num_key_value_heads max_window_layers num_layers_per_stack"),
        (
            HEADS * head_dim,
            "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
            "input_embedding_size output_embedding_size input_size attention_hidden_size backbone_hidden_size "
            "hidden_size_global adapter_in_dim adapter_input_size adapter_out_dim",
        ),
        (
            head_dim,
            "head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim qk_nope_head_dim v_head_dim "
            "index_head_dim indexer_head_dim",
        ),
        (head_dim // 2, "qk_rope_head_dim rotary_dim"),
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input"),
        (
            32,
            # With few heads an indexer often scores several keys 0, and the choice among them is arbitrary.
            "index_n_heads "
            "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff d_inner dff dim_ff feed_forward_size "
            "ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size first_dense_intermediate_size "
            "intermediate_size_mlp mlp_only_intermediate_size moe_intermediate_size shared_intermediate_size "
            "moe_shared_expert_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size "
            "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank router_hidden_size prompt_mid_dim ple_embed_dim",
        ),
        (
            8,
            "mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank mamba_chunk_size chunk_size "
            "adapter_rank laurel_rank mamba_n_heads mamba_num_heads",
        ),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
        (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
        (1, "n_group topk_group n_groups first_k_dense_replace n_input_layers n_output_layers"),
        (
            WINDOW,
            "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size "
            "keep_window_size floor_scale log_scaling_n_floor",
        ),
        (8, "index_topk indexer_budget local_attention"),
        (128, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
        (VOCAB, "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input ngram_vocab_size_base"),
    ]
    return {name: size for size, names in fields_by_size for name in names.split()}


def _special_cases(head_dim):
    """The fields that depend on others in ways of one family's own."""
    mamba_head = {"mamba_d_head": head_dim}
    stated_head = {"head_dim": head_dim}
    conv_layers = {"layer_types": ["conv", "full_attention"] * 2}
    experts = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
    wide_heads = {"global_head_dim": 2 * head_dim}
    indexer = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
    sliding_latent = {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
    }
    zamba = {"attention_hidden_size": 2 * HEADS * head_dim}
    return {
        "bamba": {**mamba_head, "attn_layer_indices": [1, 3]},
        "blt": {"encoder_hash_byte_group_vocab": VOCAB},
        "cohere_compass_text": {"rope_parameters": {"full_attention": _sectioned_rope(head_dim)}},
        "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
        "deepseek_v2": experts,
        "dots1": experts,
        "dots3_note_text": {**sliding_latent, "swa_head_dim": 24, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 16},
        "falcon_h1": {**mamba_head, "mamba_d_ssm": 8 * head_dim},
        "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": MIXED * 2, "intermediate_size": 32},
        "gemma4_text": wide_heads,
        "gemma4_unified_text": wide_heads,
        "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
        "granitemoehybrid": {**mamba_head, "layer_types": ["mamba", "attention"] * 2},
        "hunyuan_v1_dense": stated_head,
        "hunyuan_v1_moe": stated_head,
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
        "kolibri1_1": {"index_num_heads": 2, "kv_source_layers": None},
        "lfm2": conv_layers,
        "lfm2_moe": conv_layers,
        "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
        "longcat_flash": {"head_dim": head_dim // 2, "num_layers": 2},
        "mamba2": {"num_heads": 8},
        "ministral": stated_head,
        "nemotron": {"num_key_value_heads": 2},
        "nemotron_h": {"mamba_head_dim": head_dim},
        "qwen4_exp_text": {**indexer, "indexer_head_dim": head_dim},
        "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
        "xmod": {"default_language": "en_XX"},
        "zamba": {**zamba, "attention_head_dim": 2 * head_dim, "layers_block_type": ["mamba", "hybrid"] * 2},
        "zaya": {"num_experts_per_tok": 1},
    }


def _sectioned_rope(head_dim):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [head_dim // 8] * 2 + [head_dim // 4]}


def tiny_config(config_class, head_dim=16, **overrides):
    """The class's default configuration, with every size that is known by its name made small."""
    default = config_class()
    sizes = _sizes(head_dim)
    options = {}
    for field in dataclasses.fields(config_class):
        value = vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            options[field.name] = tiny_config(type(value), head_dim)
        elif type(value) is int and value > 0 and field.name in sizes:
            options[field.name] = sizes[field.name]
        elif field.name.endswith("_token_id") and value is not None:
            options[field.name] = 0
        elif field.name == "is_decoder":
            options[field.name] = True
    num_kv_heads = vars(default).get("num_key_value_heads")
    if num_kv_heads:
        options["num_key_value_heads"] = HEADS if num_kv_heads == vars(default).get("num_attention_heads") else 2
    options |= _per_layer_lists(default)
    options |= _special_cases(head_dim).get(config_class.model_type, {})
    config = config_class(**{**options, **overrides})
    rope = vars(config).get("rope_parameters") or {}
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = 16
    return config


def _per_layer_lists(default):
    """Cuts the lists with an entry for each layer down to a few layers, among which is one of each kind."""
    num_layers = getattr(default, "num_hidden_layers", None)
    names = {field.name for field in dataclasses.fields(default)}
    lists = {
        name: value
        for name, value in vars(default).items()
        if name in names and isinstance(value, list | tuple) and len(value) == num_layers and num_layers >= LAYERS
    }
    kinds = list(zip(*(value for value in lists.values() if len(set(value)) <= LAYERS), strict=True))
    firsts = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index]
    others = [index for index in range(len(kinds)) if index not in firsts]
    kept = sorted((firsts + others)[:LAYERS])
    return {name: [value[index] for index in kept] for name, value in lists.items()}


def tiny_model(model_type, head_dim=16, attn_implementation="eager", **overrides):
    """A model whose weights are large enough that positions, masks and recurrent states move its logits."""
    build = _builder(model_type, head_dim, overrides)
    with torch.device("meta"):
        size = build(attn_implementation="eager").num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{model_type} still has {size} parameters")
    torch.manual_seed(0)
    return enlarge_weights(build(attn_implementation=attn_implementation, dtype=torch.float32), head_dim).eval()


@torch.no_grad()
def enlarge_weights(model, head_dim=16):
    """Gives a model weights large enough that masks and positions move its outputs."""
    for name, weight in model.named_parameters():
        _enlarge(name, weight, HEADS * head_dim)
    return model


def _builder(model_type, head_dim, overrides):
    config_class = CONFIG_MAPPING[model_type]
    if model_type.startswith("musicgen"):  # Its model takes the configuration of the decoder alone.
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
        return partial(model_class._from_config, tiny_config(model_class.config_class, head_dim, **overrides))
    if model_type == "gemma4_assistant":  # It has no valid default to start from.
        no_layer_inputs = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text_config = tiny_config(CONFIG_MAPPING["gemma4_text"], head_dim, **no_layer_inputs)
        return partial(AutoModelForCausalLM.from_config, config_class(text_config=text_config))
    return partial(AutoModelForCausalLM.from_config, tiny_config(config_class, head_dim, **overrides))


def _enlarge(name, weight, hidden_size):
    if name.endswith("A_log"):  # A state decays slowly, and so it remembers earlier steps.
        weight.uniform_(-3, -1)
    elif name.endswith(("dt_bias", "dt_proj.bias", "dt_proj_bias")):
        weight.uniform_(-1, 1)
    elif name.endswith("sinks"):
        weight.normal_()
    elif "conv" in name and weight.ndim == 3:
        weight.normal_(std=weight[0].numel() ** -0.5)
    elif weight.ndim == 2:
        weight.normal_(std=weight.shape[1] ** -0.5)
    elif weight.ndim > 2:
        weight.normal_(std=hidden_size**-0.5)
    else:  # A bias or a gate that starts at 0 would hide whatever it belongs to.
        weight.add_(torch.randn_like(weight), alpha=0.1 * (float(weight.abs().mean()) or 1))
