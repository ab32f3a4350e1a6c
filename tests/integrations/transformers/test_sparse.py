"""`PagedModel(sparse=...)`. The selection itself is tested with the layers."""

import pytest
import torch

from attnmux import InvalidInputError, Mapping, SparseParams, UnsupportedError, keys_read
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, on_gpu, random_tokens, tiny

TOKENS = random_tokens(400)
PAGES = {"max_tokens": 512, "tokens_per_block": 4}
SPARSE = SparseParams(decode_tokens=16, prefill_threshold=0.9, recent_tokens=1, dense_prompt_tokens=8)


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize(("family", "overrides"), [("llama", {}), ("gemma4_text", {"num_kv_shared_layers": 2})])
def test_a_budget_that_covers_the_rows_is_dense(family, overrides, cuda_graphs, graphs_on_cpu):
    covering = SparseParams(decode_tokens=64, prefill_threshold=0)
    check_life_cycle(tiny(family, **overrides), sparse=covering, cuda_graphs=cuda_graphs)


@pytest.mark.gpu
def test_a_covering_budget_under_cuda_graphs():
    covering = SparseParams(decode_tokens=256, prefill_threshold=1e-30, dense_prompt_tokens=0)
    assert check_life_cycle(*on_gpu(tiny("llama", head_dim=64)), sparse=covering, max_graph_tokens=64) is None


def run(model, chunks, sparse=SPARSE, **options):
    """The logits after a prompt in these chunks and after one more token, and the shares of keys that were read."""
    with PagedModel(model, sparse=sparse, **PAGES, **options) as paged:
        paged.admit(0, TOKENS[:-1])
        for start, end in chunks:
            logits = paged.step({0: TOKENS[start:end]})
        return torch.cat([logits, paged.step({0: TOKENS[-1:]})]), keys_read(paged.cache)


def test_both_phases_read_less_and_padding_changes_nothing(graphs_on_cpu):
    model = tiny("llama")
    eager, shares = run(model, [(0, 256), (256, 399)], cuda_graphs=False)
    assert shares.prefill < 1
    assert shares.decode == pytest.approx(4 / 100)
    padded, padded_shares = run(model, [(0, 256), (256, 399)])
    assert_logits(padded, eager)
    assert padded_shares == shares
    assert (eager - eager_logits(model, TOKENS)[-2:]).abs().max() > 1e-2


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
def test_a_prompts_last_token_is_no_decode_step(cuda_graphs, graphs_on_cpu):
    model = tiny("llama")
    only_decode = SparseParams(decode_tokens=16, recent_tokens=1)
    logits, _ = run(model, [(0, 398), (398, 399)], only_decode, cuda_graphs=cuda_graphs)
    assert_logits(logits[0], eager_logits(model, TOKENS)[-2])


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize("method", ["rewind", "keep_path"])
def test_a_rewind_into_the_prompt_ends_it(method, cuda_graphs, graphs_on_cpu):
    with PagedModel(tiny("llama"), sparse=SPARSE, cuda_graphs=cuda_graphs, **PAGES) as paged:
        paged.ingest({0: TOKENS[:200]})
        if method == "rewind":
            paged.rewind(0, 100)
        else:
            paged.keep_path(0, 101, [0])
        keys_read(paged.cache, reset=True)
        paged.step({0: TOKENS[300:305]})
        assert keys_read(paged.cache, reset=True) == (1, None)
        paged.step({0: TOKENS[305:306]})
        assert keys_read(paged.cache) == (None, 4 / 27)


@pytest.mark.parametrize("dropped", [1, 50])
def test_a_token_that_is_fed_again_after_a_rewind_sees_everything(dropped):
    model = tiny("llama")
    with PagedModel(model, sparse=SparseParams(decode_tokens=16, recent_tokens=1), **PAGES) as paged:
        paged.ingest({0: TOKENS[: 99 + dropped]})
        paged.rewind(0, dropped)
        logits = paged.step({0: TOKENS[99:100]})
    assert_logits(logits, eager_logits(model, TOKENS[:100])[-1:])


def test_ingest_computes_what_steps_do():
    model = tiny("llama")
    expected, _ = run(model, [(0, 256), (256, 399)])
    with PagedModel(model, sparse=SPARSE, **PAGES) as paged:
        paged.ingest({0: TOKENS[:-1]}, chunk_size=256)
        assert_logits(paged.step({0: TOKENS[-1:]}), expected[1:])


def test_with_batch_invariant_a_context_is_ingested_as_if_it_were_alone():
    model = tiny("llama")

    def answer(contexts):
        with PagedModel(model, sparse=SPARSE, batch_invariant=True, **PAGES) as paged:
            paged.ingest(contexts, chunk_size=128)
            return paged.step({0: TOKENS[200:202]})

    assert_logits(answer({1: TOKENS[:37], 0: TOKENS[:200], 2: TOKENS[:9]}), answer({0: TOKENS[:200]}))


def test_with_batch_invariant_a_tree_cannot_make_another_row_dense():
    with PagedModel(tiny("llama"), sparse=SPARSE, batch_invariant=True, **PAGES) as paged:
        with pytest.raises(UnsupportedError, match="a step of their own"):
            paged.step({0: [3], 1: [1, 2, 3]}, trees={1: [-1, 0, 0]})
        paged.step({1: [1, 2, 3]}, trees={1: [-1, 0, 0]})


def test_it_combines_with_star():
    model = tiny("llama")
    mapping = Mapping(cp_config={"block_size": 32})

    def answer(sparse):
        with PagedModel(model, "STAR", mapping=mapping, sparse=sparse, **PAGES) as paged:
            paged.ingest({0: TOKENS[:90]})
            return torch.cat([paged.step({0: TOKENS[90:99]}), paged.step({0: TOKENS[99:100]})])

    assert_logits(answer(SparseParams(decode_tokens=128, prefill_threshold=0)), answer(None))
    assert (answer(SPARSE) - answer(None)).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "reason"), [("deepseek_v3", "latents"), ("bart", "encoder-decoder"), ("mistral", "whole context")]
)
def test_models_that_cannot_be_sparse_are_refused(family, reason):
    with pytest.raises(UnsupportedError, match=reason):
        PagedModel(tiny(family), sparse=SPARSE, **PAGES)


def test_sparse_must_be_its_own_class():
    with pytest.raises(InvalidInputError, match="sparse must be"):
        PagedModel(tiny("llama"), sparse={"decode_tokens": 16}, **PAGES)
