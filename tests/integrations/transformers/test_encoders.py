"""Every type of encoder in the installed Transformers, of text, images or audio, against its eager attention."""

from contextlib import suppress
from functools import partial
from inspect import signature

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

import attnmux.integrations.transformers  # noqa: F401
from attnmux import UnsupportedError
from tests.integrations.transformers.models import VOCAB, random_tokens
from tests.integrations.transformers.shrink import MAX_PARAMETERS, enlarge_weights, tiny_config

DECODERS = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
ENCODERS = sorted(set(MODEL_MAPPING_NAMES) - DECODERS | set(MODEL_FOR_MASKED_LM_MAPPING_NAMES))
IDS = torch.tensor([random_tokens(13, seed) for seed in range(2)])
PADDED = (torch.arange(13) < torch.tensor([[13], [7]])).long()
IMAGE_SIZE = 64


def shrink_further(config):
    """Makes every part an encoder, on small images."""
    if "is_decoder" in vars(config):
        config.is_decoder = False
    if isinstance(vars(config).get("image_size"), int):
        config.image_size = IMAGE_SIZE
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            shrink_further(getattr(config, name))
    return config


def narrow(config_class):
    return shrink_further(tiny_config(config_class))


def shallow(config_class):
    """The default widths, for a configuration whose sizes depend on each other, with one layer and few tokens."""
    config = config_class()
    for name, size in {"num_hidden_layers": 1, "depth": 1, "vocab_size": VOCAB}.items():
        with suppress(AttributeError, ValueError):
            if hasattr(config, name):
                setattr(config, name, size)
    return shrink_further(config)


def tiny_encoder(config, attn_implementation):
    build = partial(AutoModel.from_config, config, attn_implementation=attn_implementation, dtype=torch.float32)
    with torch.device("meta"):
        if build().num_parameters() > MAX_PARAMETERS:
            raise ValueError(f"{config.model_type} is still too large")
    torch.manual_seed(0)
    return enlarge_weights(build()).eval()


def candidate_inputs(model):
    """Inputs of each kind that some encoder takes, as far as this one has parameters for them."""
    config = getattr(model.config, "vision_config", None) or model.config
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def size(name, default):
        value = getattr(config, name, None)
        return value if isinstance(value, int) else default

    image = (size("num_channels", 3), IMAGE_SIZE, IMAGE_SIZE)
    video = random(2, size("num_frames", 2), *image)
    patch = 3 * size("patch_size", 16) ** 2
    patches = random(32, patch * size("temporal_patch_size", 1))
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    mels = size("num_mel_bins", size("feature_projection_input_dim", 80))
    frames = 2 * size("max_source_positions", 32)
    text = {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}
    candidates = [
        text,
        {**text, "attention_mask": PADDED},
        {**text, "pixel_values": random(2, *image)},
        {**text, "pixel_values": random(2, *image), "attention_mask": PADDED},
        {**text, "pixel_values": video, "pixel_values_videos": video},
        {"hidden_states": patches, "pixel_values": patches, "grid_thw": torch.tensor([[1, 4, 4]] * 2)},
        {"pixel_values": random(2, 36, patch), "pixel_position_ids": grid},
        {"pixel_values": random(2, 13, patch), "pixel_attention_mask": PADDED, "spatial_shapes": grid[:, 14]},
        {**text, "input_values": random(2, 4000)},
        {"input_values": random(2, size("max_length", 64), mels)},
        {**text, "input_features": random(2, 64, mels)},
        {**text, "input_features": random(2, mels, frames), "input_features_mask": torch.ones(2, frames).long()},
        {"past_values": random(2, size("context_length", 32), size("num_input_channels", 1))},
    ]
    parameters = signature(model.forward).parameters
    distinct = {}
    for candidate in candidates:
        inputs = {name: tensor for name, tensor in candidate.items() if name in parameters}
        distinct[str({name: tensor.shape for name, tensor in inputs.items()})] = inputs
    return list(distinct.values())


@torch.no_grad()
def results(model, inputs):
    """All floating-point outputs, without those of padding."""
    torch.manual_seed(0)  # Some models mask patches at random.
    tensors = [each for each in model(**inputs).values() if isinstance(each, torch.Tensor) and each.is_floating_point()]
    if "attention_mask" not in inputs:
        return tensors
    return [each[PADDED.bool()] if each.shape[:2] == PADDED.shape else each for each in tensors]


def eager_cases(config):
    """The inputs that Transformers itself runs at this size, each with its results."""
    model = tiny_encoder(config, "eager")
    cases = []
    for inputs in candidate_inputs(model):
        with suppress(Exception):
            cases.append((inputs, results(model, inputs)))
    return cases


def try_encoder(model_type):
    """Gives "runs", "refused" or "untried". A model that differs from its eager attention fails an assertion."""
    cases = []
    for shrink in (narrow, shallow):
        with suppress(Exception):
            cases = eager_cases(shrink(CONFIG_MAPPING[model_type]))
        if cases:
            break
    else:
        return "untried"
    try:
        ours = tiny_encoder(shrink(CONFIG_MAPPING[model_type]), "attnmux")
    except (KeyError, ValueError):  # Transformers turns the name down.
        return "refused"
    for inputs, expected in cases:
        try:
            actual = results(ours, inputs)
        except UnsupportedError:
            return "refused"
        for got, wanted in zip(actual, expected, strict=True):
            scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * scale, equal_nan=True)
    return "runs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_encoder_is_silently_wrong(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some configurations name a backbone.
    verdicts = {}
    for model_type in ENCODERS:
        try:
            verdicts[model_type] = try_encoder(model_type)
        except Exception as error:
            verdicts[model_type] = f"{error!r:.200}"
    assert {name: verdict for name, verdict in verdicts.items() if verdict not in ("runs", "refused", "untried")} == {}
    for model_type in ("bert", "splinter", "modernbert", "vit", "clip", "siglip", "qwen3_vl_vision", "wav2vec2"):
        assert verdicts[model_type] == "runs"
