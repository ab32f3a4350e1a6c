"""Star attention through PagedModel, in one process and in several, against a dense mask in eager attention."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from attnmux import InvalidInputError, Mapping
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.models import assert_logits, eager_logits, on_gpu, random_tokens, tiny

# With blocks of 10: five blocks with a short last one, fewer blocks than ranks, and less than one block.
CONTEXTS = {"long": 47, "two": 20, "short": 6}
LAYOUTS = [(10, 10), (10, 3), (10, 0), (64, 64)]  # block and anchor; the last is dense attention
TOKENS = {name: random_tokens(length + 12, length) for name, length in CONTEXTS.items()}
SECOND_QUESTION = random_tokens(4, 1)


def converse(model, block, anchor, rank=0, size=1, group=None, **options):
    """The logits of every step, each with its request and the tokens that it had seen."""
    star = {"cp_type": "star_attention", "block_size": block, "cp_anchor_size": anchor}
    mapping = Mapping(world_size=size, rank=rank, cp_size=size, cp_config=star, cp_group=group)
    seen, results = {name: TOKENS[name][:length] for name, length in CONTEXTS.items()}, []

    def step(**tokens):
        for name, logits in zip(tokens, paged.step(tokens), strict=True):
            seen[name] = seen[name] + tokens[name]
            results.append((name, seen[name], logits.cpu()))

    def follow(**counts):
        step(**{name: TOKENS[name][len(seen[name]) :][:count] for name, count in counts.items()})

    with PagedModel(model, "STAR", 512, mapping, **options) as paged:
        paged.ingest({"long": seen["long"]}, chunk_size=7)
        follow(long=5)
        paged.ingest({name: seen[name] for name in ("two", "short")})
        follow(long=1, two=6)
        follow(two=1, short=1, long=1)
        follow(short=3, long=1)
        paged.rewind("long", len(seen["long"]) - CONTEXTS["long"])
        seen["long"] = seen["long"][: CONTEXTS["long"]]
        step(two=[3], long=SECOND_QUESTION)
        step(long=[5])
        for name in CONTEXTS:
            paged.free(name)
        assert paged.cache.stats().used_pages == 0
    return results


def assert_star(results, reference, block, anchor):
    for name, tokens, logits in results:
        keys = torch.arange(len(tokens))
        queries = keys[:, None]
        visible = (keys <= queries) & (
            (queries >= CONTEXTS[name]) | (keys < anchor) | (keys // block == queries // block)
        )
        mask = None if block >= CONTEXTS[name] else torch.where(visible, 0.0, -torch.inf)[None, None]
        assert_logits(logits, eager_logits(reference, tokens, attention_mask=mask)[-1])


def disagree_on_tokens(model, rank, size):
    """As ranks do that each sample a token, or read a document, for themselves."""
    mapping = Mapping(world_size=size, rank=rank, cp_size=size, cp_config={"block_size": 10})
    context, odd = TOKENS["long"], int(rank == 1)
    with PagedModel(model, "STAR", 512, mapping) as paged:
        paged.ingest({"a": context, "b": context[::-1], "different": [*context[:30], odd]})
        paged.fork("different", "child")
        paged.fork("a", "beam")
        paged.reorder(["different", "beam"], [0, 0])
        for batch in {"a": [7, odd]}, {"ab"[odd]: [7]}, {"different": [7]}, {"child": [7]}, {"beam": [7]}:
            with pytest.raises(InvalidInputError, match="the ranks disagree"):
                paged.step(batch)
        paged.free("different")
        paged.ingest({"different": context})
        assert paged.step({"a": [7, 8], "different": [7]}).isfinite().all()
        assert paged.cache.num_tokens("a") == len(context) + 2


def worker(rank, world, folder, gpu):
    """Starting a process is the slow part, so the same ones form groups of each size in turn."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world, timeout=timeout)
    model = on_gpu(tiny("llama", head_dim=64))[0] if gpu else tiny("llama")
    options = {"inner_backend": "FLASHINFER"} if gpu else {"tokens_per_block": 4}
    for size in range(1, world + 1):
        group = dist.new_group(list(range(size)), timeout=timeout) if size < world else None
        if rank < size:
            results = [converse(model, *layout, rank, size, group, **options) for layout in LAYOUTS]
            torch.save(results, folder / f"{size}-{rank}.pt")
    if not gpu:
        disagree_on_tokens(model, rank, world)
        assert_star(converse(tiny("deepseek_v3"), 10, 3, rank, world), tiny("deepseek_v3"), 10, 3)
    dist.destroy_process_group()


def assert_ranks(folder, size, reference):
    ranks = [torch.load(folder / f"{size}-{rank}.pt") for rank in range(size)]
    for index, layout in enumerate(LAYOUTS):
        assert_star(ranks[0][index], reference, *layout)
        for other in ranks[1:]:
            assert all(torch.equal(a[2], b[2]) for a, b in zip(other[index], ranks[0][index], strict=True))


def test_one_to_four_processes(tmp_path):
    mp.set_forkserver_preload(["attnmux.integrations.transformers"])  # imported once, not four times
    mp.start_processes(worker, (4, tmp_path, False), nprocs=4, start_method="forkserver")
    for size in (1, 2, 3, 4):
        assert_ranks(tmp_path, size, tiny("llama"))


def test_padded_decode_steps(graphs_on_cpu):
    assert_star(converse(tiny("llama"), 10, 3), tiny("llama"), 10, 3)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_latent_attention(gpu):
    model, reference = on_gpu(tiny("deepseek_v3", head_dim=64)) if gpu else (tiny("deepseek_v3"), tiny("deepseek_v3"))
    assert_star(converse(model, 10, 3), reference, 10, 3)


def test_the_reference_tells_star_from_dense():
    with pytest.raises(AssertionError):
        assert_star(converse(tiny("llama"), 10, 10), tiny("llama"), 64, 64)


@pytest.mark.gpu
def test_two_processes_share_a_gpu(tmp_path):
    mp.spawn(worker, (2, tmp_path, True), nprocs=2)
    for size in (1, 2):
        assert_ranks(tmp_path, size, on_gpu(tiny("llama", head_dim=64))[1])
