"""The attention of every type of encoder in the installed Transformers, without building a model.

Many types cannot be shrunk or fed, so `test_encoders.py` cannot run them whole. A model can differ from eager attention
in three ways, and each is checked from its source: its eager function computes something else, a layer claims to be
causal though it gets no mask, or the model takes another path for another implementation.
"""

import ast
import re
import sys
from contextlib import suppress
from importlib import import_module
from inspect import getsource
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function, eager_mask
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from attnmux import UnsupportedError
from attnmux.integrations.transformers import plain
from tests.integrations.transformers.test_encoders import ENCODERS, PADDED

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

HEADS = 2
HEAD_DIM = 16
TOKENS = PADDED.shape[1]
SINKS = torch.tensor([1.5, -0.5])
BIAS = torch.randn(1, HEADS, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
# A value that matters for each keyword that some layer passes. A new keyword fails the test until it is listed.
SAMPLES = {
    "scaling": 0.4,
    "softcap": 2.0,
    "sliding_window": 3,
    "s_aux": SINKS,
    "sinks": SINKS,
    "position_bias": BIAS,
    "position_ids": torch.arange(TOKENS)[None],
    "dropout": 0.0,
    "is_causal": False,
    "deterministic": False,
    "output_attentions": False,
}
# These are the arguments themselves, FlashAttention's packing, and an indexer's choice, which is tested elsewhere.
NOT_SAMPLED = re.compile("query|key|value|attention_mask|cu_seq_lens_.|max_length_.|indices|block_indices")


class ModelFile(NamedTuple):
    module: object
    config: object
    classes: dict[str, ast.ClassDef]


@pytest.fixture(scope="module")
def model_files():
    """The files of all encoders and multimodal models that use the attention interface. No other calls attnmux."""
    files = {}
    for model_type in [*ENCODERS, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]:
        config_class = CONFIG_MAPPING[model_type]
        name = config_class.__module__.replace(".configuration_", ".modeling_")
        with suppress(ImportError):  # Some types need a package that is not installed, or have no file of their own.
            import_module(name)
        if name not in files and hasattr(sys.modules.get(name), "ALL_ATTENTION_FUNCTIONS"):
            tree = ast.parse(getsource(sys.modules[name]))
            classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
            files[name] = ModelFile(sys.modules[name], object.__new__(config_class), classes)
    assert len(files) > 150
    return list(files.values())


def calls_of(node, function):
    return [call for call in ast.walk(node) if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(function)]


def sample_keywords(call):
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg is None or NOT_SAMPLED.fullmatch(keyword.arg):
            continue
        if isinstance(keyword.value, ast.Constant) and keyword.arg != "is_causal":
            keywords[keyword.arg] = keyword.value.value
        else:
            keywords[keyword.arg] = SAMPLES[keyword.arg]
    return keywords


def takes_a_mask(call):
    given = call.args[4:5] + [keyword.value for keyword in call.keywords if keyword.arg == "attention_mask"]
    return any(ast.unparse(mask) != "None" for mask in given)


def compare_call(file, eager, call):
    """Makes a layer's call on random tensors, with and without padding."""
    keywords = sample_keywords(call)
    layer = SimpleNamespace(config=file.config, training=False, is_causal=False, num_key_value_groups=1)
    layer.head_dim = HEAD_DIM
    layer.sinks = keywords.get("s_aux")
    tensors = torch.randn(3, len(PADDED), HEADS, TOKENS, HEAD_DIM, generator=torch.Generator().manual_seed(0))
    masks = [(None, None)]
    # V-JEPA 2's eager function ignores masks, and its models pass none.
    if takes_a_mask(call) and file.config.model_type != "vjepa2":
        sizes = {"batch_size": len(PADDED), "q_length": TOKENS, "kv_length": TOKENS, "allow_is_causal_skip": False}
        request = {**sizes, "mask_function": bidirectional_mask_function, "attention_mask": PADDED.bool()}
        masks.append((eager_mask(**request), plain.build_mask(**request, config=file.config)))
    for their_mask, our_mask in masks:
        actual, _ = plain.attention(layer, *tensors, our_mask, **keywords)
        expected, _ = eager(layer, *tensors, their_mask, **keywords)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_every_layers_call_gives_its_eager_result_or_is_refused(model_files):
    failures = {}
    num_equal = 0
    for file in model_files:
        for name, node in file.classes.items():
            for lookup in calls_of(node, "ALL_ATTENTION_FUNCTIONS.get_interface"):
                eager = getattr(file.module, ast.unparse(lookup.args[1]))
                calls = calls_of(node, "attention_interface") + calls_of(node, "attention_fn")
                if not calls:
                    failures[name] = "its call was not found"
                for call in calls:
                    try:
                        compare_call(file, eager, call)
                        num_equal += 1
                    except UnsupportedError:
                        assert "position_bias" in sample_keywords(call), name
                    except Exception as error:
                        failures[name] = f"{error!r:.200}"
    assert not failures, str(failures)
    assert num_equal > 200


def claims_to_be_causal(node):
    """Whether a class sets `is_causal` to anything but False or its own parameter of that name."""
    values = re.findall(r"is_causal(?: = |=|: bool ?= ?)([\w.]+)", ast.unparse(node))
    return bool(set(values) - {"False", "None", "is_causal", "self.is_causal"})


def models_that_make_no_mask(file, name, seen=()):
    """The models that reach this class through no class which asks Transformers for a mask."""
    if re.search(r"create_\w+_mask\b", ast.unparse(file.classes[name])):
        return set()
    owners = [owner for owner, node in file.classes.items() if owner not in seen and calls_of(node, name)]
    if not owners and issubclass(getattr(file.module, name), PreTrainedModel):
        return {name}
    return {model for owner in owners for model in models_that_make_no_mask(file, owner, (*seen, name))}


def test_a_layer_that_claims_to_be_causal_gets_a_mask(model_files):
    """Without one, attnmux would take it at its word, and eager attention would hide nothing."""
    models = set()
    for file in model_files:
        for name, node in file.classes.items():
            if claims_to_be_causal(node):
                models |= models_that_make_no_mask(file, name)
    with_masks_of_their_own = ("TimesFm", "Kosmos2", "Phi4MultimodalAudio")
    assert [name for name in models if not name.startswith(with_masks_of_their_own)] == []


def test_the_models_that_ask_for_the_implementations_name_are_known(model_files):
    names = set()
    for file in model_files:
        for name, node in file.classes.items():
            comparisons = [each for each in ast.walk(node) if isinstance(each, ast.Compare)]
            if any("_attn_implementation" in ast.unparse(each) for each in comparisons):
                names.add(name)
    assert names <= {
        "DecisionTransformerGPT2Attention",  # Its eager path only reorders and upcasts.
        "DiffusionGemmaDecoderModel",  # It asks whether the name has a mask function, which attnmux registers.
        "Gemma4TextModel",  # It drops queries unless SDPA has no mask, so `build_mask` always gives it one.
        "Gemma4UnifiedTextModel",
        "MiniMaxM3VLIndexer",  # It passes `block_indices`, which is refused.
        "Qwen2_5OmniToken2WavModel",  # It replaces "eager" with "sdpa".
    }
