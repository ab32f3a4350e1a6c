"""A Transformers that has lost one of the private names which the integration uses."""

import pytest
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux import BackendUnavailableError
from attnmux.integrations.transformers import PagedModel, private
from tests.integrations.transformers.models import tiny


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (PreTrainedModel, "_can_set_attn_implementation"),
        (PreTrainedModel, "_supports_sdpa"),
        (PreTrainedConfig, "_attn_implementation"),
    ],
)
def test_a_lost_name_is_reported_before_the_model_is_touched(owner, name, monkeypatch):
    model = tiny("llama").train()
    monkeypatch.delattr(owner, name)
    private.check.cache_clear()
    with pytest.raises(BackendUnavailableError, match=f"lacks {owner.__name__}.{name}"):
        PagedModel(model, max_tokens=64)
    assert model.training
