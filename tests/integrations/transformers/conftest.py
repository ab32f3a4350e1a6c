import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers.graphs import Graphs

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smollm():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def graphs_on_cpu(monkeypatch):
    """Sends steps through the graph helpers, which pad them as on a GPU and run them eagerly."""
    monkeypatch.setattr(Graphs, "devices", ("cpu", "cuda"))
