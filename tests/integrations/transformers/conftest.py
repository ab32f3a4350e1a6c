import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnmux.integrations.transformers.runner import Runner

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smollm():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def graphs_on_cpu(monkeypatch):
    """Sends decode steps through DecodeGraphs, which pads them as on a GPU and runs them eagerly."""
    monkeypatch.setattr(Runner, "graph_devices", ("cpu", "cuda"))
