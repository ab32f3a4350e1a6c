"""Tiny random vision-language models, prompts with pictures for them, and their eager logits."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.integrations.transformers.life_cycle import Prompt
from tests.integrations.transformers.models import MIXED, NO_SPECIAL_TOKENS, VOCAB, eager_logits, random_tokens

# `random_tokens` draws none of these.
IMAGE, VIDEO, VISION_START, VISION_END = range(VOCAB, VOCAB + 4)
PICTURE_TOKENS = 9


def _settings(family, head_dim):
    text = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head_dim,
        "vocab_size": VOCAB + 4,
        **NO_SPECIAL_TOKENS,
    }
    tower = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
    square = {**tower, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 6}
    patches = {**tower, "depth": 2, "num_heads": 2, "out_hidden_size": 64, "temporal_patch_size": 1}
    sections = [head_dim // 4, head_dim // 8, head_dim // 8]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    markers = {"video_token_id": VIDEO, "vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    return {
        "gemma3": {
            "text_config": {**text, "layer_types": MIXED, "sliding_window": 11, "query_pre_attn_scalar": head_dim},
            "vision_config": square,
            "mm_tokens_per_image": PICTURE_TOKENS,
            "image_token_index": IMAGE,
        },
        "gemma4": {  # Only its windowed layers let a picture's tokens see each other.
            "text_config": {
                **text,
                "layer_types": MIXED,
                "sliding_window": 7,
                "global_head_dim": head_dim,
                "hidden_size_per_layer_input": 8,
                "vocab_size_per_layer_input": VOCAB + 4,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": {
                **tower,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "pooling_kernel_size": 2,
                "position_embedding_size": 6,
            },
            "image_token_id": IMAGE,
        },
        "llava": {
            "text_config": {**text, "model_type": "llama"},
            "vision_config": {**square, "model_type": "clip_vision_model"},
            "image_token_index": IMAGE,
        },
        "qwen3_vl": {
            "text_config": {**text, "rope_parameters": {**rope, "mrope_interleaved": True}},
            "vision_config": {**patches, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
            "image_token_id": IMAGE,
            **markers,
        },
        "qwen3_5": {
            "text_config": {
                **text,
                "layer_types": ["linear_attention", "full_attention"],
                **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
                **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
                "rope_parameters": {**rope, "mrope_interleaved": True, "partial_rotary_factor": 1.0},
            },
            "vision_config": {**patches, "num_position_embeddings": 16},
            "image_token_id": IMAGE,
            **markers,
        },
        "qwen2_5_vl": {
            "text_config": {**text, "rope_parameters": rope},
            "vision_config": {**patches, "window_size": 8, "fullatt_block_indexes": [1]},
            "image_token_id": IMAGE,
            **markers,
        },
    }[family]


def tiny_vision_model(family, head_dim=16, **text_overrides):
    """Weights large enough that both the pictures and the attention move the logits."""
    settings = _settings(family, head_dim)
    settings["text_config"] |= text_overrides
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
    return model.eval()


def prompt_with(family, *parts):
    """A prompt as the model's processor would give it. A part is a list of tokens, or the seed of a picture."""
    tokens = []
    pictures = []
    for part in parts:
        if isinstance(part, list):
            tokens += part
        else:
            tokens += [VISION_START, *[IMAGE] * PICTURE_TOKENS, VISION_END]
            pictures.append(torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(part)).bfloat16().float())
    media = {"pixel_values": torch.stack(pictures)}
    # Some models take a picture as 6 x 6 patches of 2 x 2 pixels, and make a token of every four.
    patches = media["pixel_values"].repeat(1, 1, 2, 2).view(len(pictures), 36, 12)
    if family.startswith("qwen"):
        media = {"pixel_values": patches.flatten(0, 1), "image_grid_thw": torch.tensor([[1, 6, 6]] * len(pictures))}
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(len(pictures), -1, -1)
        media = {"pixel_values": patches, "image_position_ids": places}
    if family != "llava":
        name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        media[name] = (torch.tensor([tokens]) == IMAGE).long()
    return Prompt(tokens, media)


def three_prompts(family):
    """Two pictures, one picture, and plain text."""
    first = prompt_with(family, random_tokens(3, 0), 1, random_tokens(6, 1), 2, random_tokens(5, 2))
    return first, prompt_with(family, random_tokens(2, 3), 3, random_tokens(7, 4)), Prompt(random_tokens(7, 5))


def vision_logits(reference, tokens, media):
    """The token types of the prompt are continued over the text that follows it."""
    media = dict(media or {})
    for name in media.keys() & {"token_type_ids", "mm_token_type_ids"}:
        media[name] = torch.nn.functional.pad(media[name], (0, len(tokens) - media[name].shape[1]))
    return eager_logits(reference, tokens, **media)
