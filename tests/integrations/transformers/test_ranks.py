"""Exact context parallelism through PagedModel, and a request sent between processes, against one process."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from attnmux import InvalidInputError, Mapping, OutOfPagesError, SparseParams, UnsupportedError
from attnmux.forward.ranks import RankMerge
from attnmux.integrations.transformers import PagedModel, Sampled
from attnmux.saving import StateFileError
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, random_tokens, tiny
from tests.integrations.transformers.vision_models import prompt_with, tiny_vision_model

TOKENS = random_tokens(100)


def exact(rank, size, group=None):
    config = {"cp_type": "exact", "block_size": 4}
    return Mapping(world_size=size, rank=rank, cp_size=size, cp_config=config, cp_group=group)


def hold_more_than_one_pool(mapping, folder):
    """A context that no rank could hold, beside a prompt that is shorter than the number of ranks."""
    model = tiny("llama")
    expected = eager_logits(model, TOKENS)
    options = {"max_tokens": 100 // mapping.cp_size + 20, "tokens_per_block": 4}
    with PagedModel(model, mapping=mapping, **options) as paged:
        paged.ingest({"long": TOKENS[:97]}, chunk_size=40)
        assert_logits(paged.step({"short": TOKENS[:1], "long": TOKENS[97:98]}), expected[[0, 97]])
        logits = paged.step({"long": Sampled(0), "short": TOKENS[1:3]}, sampled=torch.tensor(TOKENS[98:99]))
        assert_logits(logits, expected[[98, 2]])
        paged.save("long", folder / f"{mapping.rank}.safetensors")
        paged.free("long")
        paged.load("loaded", folder / f"{mapping.rank}.safetensors")
        assert_logits(paged.step({"loaded": TOKENS[99:]}), expected[99:])
        if mapping.cp_size > 1:
            with pytest.raises(InvalidInputError, match="the ranks disagree"):
                paged.step({"short": [mapping.rank]})
    if mapping.cp_size > 1:
        with PagedModel(model, **options) as alone, pytest.raises(OutOfPagesError):
            alone.ingest({"long": TOKENS[:97]})


def send_a_request(rank):
    model = tiny("llama")
    expected = eager_logits(model, TOKENS[:30])[-1:]
    with PagedModel(model, max_tokens=256, tokens_per_block=4 * (1 + rank)) as paged:
        if rank == 0:
            paged.ingest({"sent": TOKENS[:29]})
            paged.send("sent", 1)
            paged.send("sent", 1)
            return
        with PagedModel(tiny("llama", rms_norm_eps=0.1), max_tokens=256) as other:
            with pytest.raises(StateFileError, match="rms_norm_eps"):
                other.receive("refused", 0)
            assert "refused" not in other.cache
        assert paged.receive("received", 0) == 29
        assert_logits(paged.step({"received": TOKENS[29:30]}), expected)


def worker(rank, world, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world, timeout=timeout)
    for size in range(1, world + 1):
        group = dist.new_group(list(range(size)), timeout=timeout) if size < world else None
        if rank < size:
            hold_more_than_one_pool(exact(rank, size, group), folder)
    for family in ("llama", "gpt_oss", "deepseek_v3", "llama4_text", "gemma3n_text"):
        check_life_cycle(tiny(family), mapping=exact(rank, world), enable_block_reuse=False)
    if rank < 2:
        send_a_request(rank)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_one_to_four_processes(tmp_path):
    mp.set_forkserver_preload(["attnmux.integrations.transformers"])  # It is imported once, and not four times.
    mp.start_processes(worker, (4, tmp_path), nprocs=4, start_method="forkserver")


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("llama", {"backend": "STAR"}, InvalidInputError, "Star's cp_config"),
        ("llama", {"enable_block_reuse": True}, UnsupportedError, "enable_block_reuse"),
        ("llama", {"sparse": SparseParams(decode_tokens=16)}, UnsupportedError, "sparse"),
        ("bart", {}, UnsupportedError, "no encoder"),
    ],
)
def test_what_exact_parallelism_refuses(family, options, error, message):
    with pytest.raises(error, match=message):
        PagedModel(tiny(family), max_tokens=64, mapping=exact(0, 2), **options)


@pytest.fixture
def checksum_of_step(monkeypatch):
    """Lets the ranks take turns in one process. It gives a function that steps one, and says what that would send."""
    monkeypatch.setattr(RankMerge, "update", lambda *_: None)

    def step(paged, tokens):
        paged.step(tokens)
        return paged._runner._metadata.core.token_checksum

    return step


def test_the_ranks_compare_the_earlier_steps_of_a_request(checksum_of_step, tmp_path):
    model = tiny("llama")
    checksums = []
    for rank, saved in enumerate(["first", "first", "second"]):
        with PagedModel(model, max_tokens=64, mapping=exact(rank, 3)) as paged:
            paged.step({"first": TOKENS[:12], "second": TOKENS[12:24]})
            paged.step({"first": [7], "second": [7]})
            paged.save(saved, tmp_path / "share.safetensors")
            paged.load("loaded", tmp_path / "share.safetensors")
            checksums.append(checksum_of_step(paged, {"loaded": [8]}))
    assert checksums[0] == checksums[1] != checksums[2]


def test_the_ranks_compare_their_pictures(checksum_of_step):
    model = tiny_vision_model("llava")
    checksums = []
    for rank, picture in enumerate([1, 1, 2]):
        prompt = prompt_with("llava", [3], picture, [4])
        with PagedModel(model, max_tokens=64, mapping=exact(rank, 3)) as paged:
            paged.admit(0, prompt.tokens, media=prompt.media)
            checksums.append(checksum_of_step(paged, {0: prompt.tokens}))
    assert checksums[0] == checksums[1] != checksums[2]
