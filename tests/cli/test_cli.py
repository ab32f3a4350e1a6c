"""The command `attnmux`."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import attnmux
from attnmux.backends.vanilla import VanillaKernel
from attnmux.cli import main, warmup
from attnmux.configs.model import LayerShape

ROOT = Path(__file__).parents[2]
LLAMA = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
DEEPSEEK = str(ROOT / "tests" / "data" / "configs" / "deepseek-v3.json")
TINY = ["check", "--size", "tiny", "--device", "cpu", "--backends", "vanilla"]
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["flashinfer", "triton", "transformers", "huggingface_hub", "pytest", "tqdm", "rich"]))
runpy.run_module("attnmux", run_name="__main__")
"""


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def model(tmp_path):
    def write(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return tmp_path

    return write


@pytest.fixture
def h100(monkeypatch):
    """A machine with no FlashInfer modules to name, so that these tests need neither it nor a GPU."""
    monkeypatch.setattr(warmup, "gpu_capability", lambda: (9, 0))
    monkeypatch.setattr(warmup, "_spec", lambda variant: None)


def listed(report):
    return [f"{kernel['kernel']} {kernel['variant']}" for kernel in report["kernels"]]


def test_info(command, capsys):
    report = command("info")
    assert report["versions"]["attnmux"] == attnmux.__version__
    assert len(report["gpus"]) == torch.cuda.device_count()
    assert [name for name, each in report["backends"].items() if each["available"]] == attnmux.available_backends()
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(reason in text for each in report["backends"].values() for reason in each["reasons"])


def test_check_needs_no_extras():
    arguments = [sys.executable, "-c", WITHOUT_EXTRAS, "check", "--size", "tiny"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(arguments, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines() if line] == [
        "backend",
        "AUTO",
        "VANILLA",
        "STAR",
        "OK",
    ]
    assert "[###" in done.stderr


def test_check_redraws_its_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(TINY) == 0
    bar = capsys.readouterr().err
    assert "\r[###" in bar and "VANILLA tiny-graph" in bar and "\n" not in bar


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda out: out.mul_(1.01), "is off by"), (lambda out: 1 / 0, "ZeroDivisionError")]
)
def test_check_fails_on_a_wrong_backend(command, capsys, monkeypatch, fault, message):
    run = VanillaKernel.run
    monkeypatch.setattr(VanillaKernel, "run", lambda self, *args: (run(self, *args), fault(args[2])))
    report = command(*TINY, status=1)
    assert report["backends"]["VANILLA"]["failed"] == len(report["results"]) > 1
    assert main([*TINY, "--match", "plain"]) == 1
    text = capsys.readouterr().out
    assert "FAILED VANILLA tiny-plain" in text and message in text


def test_check_counts_refusals_and_does_not_pass_on_them_alone(command, monkeypatch):
    monkeypatch.setattr(attnmux.VanillaAttention, "features", attnmux.VanillaAttention.features - {"ALiBi"})
    assert command(*TINY)["backends"]["VANILLA"]["refused"] == 1
    assert "it has no ALiBi" in command(*TINY, "--match", "alibi", status=1)["results"][0]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--backends", "vanila"], "did you mean VANILLA"),
        (["check", "--match", "no such thing"], "no small scenario"),
        (["check", "--device", "toaster"], "toaster"),
        (["warmup", "--dry-run", "./nowhere"], "cannot read"),
        (["warmup", "--dry-run", "missing.json"], "cannot read"),
        (["warmup", "--dry-run", __file__], "not valid JSON"),
        (["warmup", "--jobs", "0", DEEPSEEK], "--jobs"),
    ],
)
def test_mistakes_get_a_message(command, arguments, message):
    assert message in command(*arguments, status=2)["error"]


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        ({}, [], ["fa2 {}, bfloat16", "fa3 {}, bfloat16"]),
        ({"torch_dtype": "float16"}, [], ["fa2 {}, float16", "fa3 {}, float16"]),
        ({"torch_dtype": "float32"}, ["--fp8-cache"], ["fa2 {}, bfloat16, FP8 cache", "fa3 {}, bfloat16"]),
        ({"alibi": True}, ["--dtype", "float16"], ["fa2 {}, float16, ALiBi"]),
        ({"sliding_window": 99}, [], [f"fa{n} {{}}, bfloat16{w}" for n in (2, 3) for w in ("", ", window")]),
        ({"attn_logit_softcapping": 50}, [], [f"fa{n} {{}}, bfloat16, soft cap" for n in (2, 3)]),
    ],
)
def test_warmup_lists_what_a_model_needs(command, model, h100, fields, options, expected):
    report = command("warmup", model(**fields), "--dry-run", *options)
    assert listed(report) == [each.format("head size 128") for each in expected]


def test_warmup_for_mla_on_hopper_and_ampere(command, h100, monkeypatch):
    context, generation = "MLA context, bfloat16", "MLA generation, bfloat16"
    assert listed(command("warmup", DEEPSEEK, "--dry-run")) == [f"fa2 {context}", f"fa3 {context}", f"fa3 {generation}"]
    monkeypatch.setattr(warmup, "gpu_capability", lambda: (8, 0))
    assert listed(command("warmup", DEEPSEEK, "--dry-run")) == [f"fa2 {context}", f"fa2 {generation}"]


def test_warmup_says_what_flashinfer_refuses(model, h100, capsys):
    assert main(["warmup", str(model(head_dim=96)), "--dry-run"]) == 0
    text = capsys.readouterr().out
    assert "nothing to compile" in text and "got 96" in text


def test_warmup_takes_layers_of_several_shapes(command, model, h100, monkeypatch):
    kinds = [(16, 8, 256, 256, 1024), (16, 4, 256, 256, None), (16, 2, 512, 512, None), (16, 2, 128, 64, None)]
    shapes = warmup.attention_shapes(model())._replace(layers=tuple(LayerShape(*kind) for kind in kinds))
    monkeypatch.setattr(warmup, "attention_shapes", lambda source: shapes)
    report = command("warmup", model(), "--dry-run")
    assert listed(report) == [f"fa{n} head size 256, bfloat16{w}" for n in (2, 3) for w in ("", ", window")]
    too_wide, narrow_values = report["refused"]
    assert "got 512" in too_wide and "separate value size" in narrow_values


@pytest.mark.parametrize(
    ("family", "text_config", "size"),
    [("llava", {"model_type": "llama"}, 128), ("gemma3", {"model_type": "gemma3_text", "hidden_size": 2560}, 256)],
)
def test_warmup_asks_transformers_for_the_sizes_that_a_file_omits(
    command, tmp_path, h100, monkeypatch, family, text_config, size
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "text_config": text_config}))
    assert listed(command("warmup", tmp_path, "--dry-run"))[0] == f"fa2 head size {size}, bfloat16"
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "no num_attention_heads" in command("warmup", tmp_path, "--dry-run", status=2)["error"]


def test_warmup_takes_a_hub_name(command, model, h100, monkeypatch):
    hub, path = pytest.importorskip("huggingface_hub"), str(model() / "config.json")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *key: {("org/model", "config.json"): path}[key])
    assert len(command("warmup", "org/model", "--dry-run")["kernels"]) == 2
    assert "the hub gave no config.json" in command("warmup", "org/other", "--dry-run", status=2)["error"]


def test_warmup_builds_side_by_side_and_skips_what_is_compiled(command, model, h100, monkeypatch):
    together = threading.Barrier(3, timeout=30)

    def spec(variant):
        def build(need_lock):
            together.wait()
            if variant.kernel == "fa3" and variant.window:
                raise RuntimeError("nvcc failed")

        return SimpleNamespace(name="module", is_compiled=variant.kernel == "fa2" and not variant.window, build=build)

    monkeypatch.setattr(warmup, "_spec", spec)
    monkeypatch.setattr(attnmux.FlashInferAttention, "missing", lambda: ["it needs nvcc"])
    assert "it needs nvcc" in command("warmup", model(), status=2)["error"]
    monkeypatch.setattr(attnmux.FlashInferAttention, "missing", list)
    monkeypatch.setattr(warmup, "compiler_problems", lambda: ("it needs ninja",))  # as with some prebuilt kernels
    assert "cannot compile here: it needs ninja" in command("warmup", model(sliding_window=99), status=2)["error"]
    monkeypatch.setattr(warmup, "compiler_problems", tuple)
    report = command("warmup", model(sliding_window=99), status=1)
    assert [kernel["status"] for kernel in report["kernels"]] == ["cached", "compiled", "compiled", "failed"]
    assert "nvcc failed" in warmup.render(report)


@patch.dict(os.environ)
def test_a_dry_run_names_flashinfers_modules(command):
    pytest.importorskip("flashinfer", reason="FlashInfer is not installed")
    kernels = command("warmup", DEEPSEEK, "--dry-run")["kernels"]
    assert "batch_prefill" in kernels[0]["module"] and "batch_mla" in kernels[-1]["module"]
    assert {kernel["status"] for kernel in kernels} <= {"cached", "missing"}


@pytest.mark.gpu
def test_warmup_and_check_on_the_gpu(command, model):
    command("warmup", model())
    assert {kernel["status"] for kernel in command("warmup", model())["kernels"]} == {"cached"}
    report = command("check", "--backends", "FLASHINFER", "AUTO", "--match", "graph-padding")
    assert all(each["passed"] and not each["refused"] for each in report["backends"].values())
    assert command("info")["gpus"][0]["memory_gib"] > 0
