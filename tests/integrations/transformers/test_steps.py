"""What `step` takes and gives beyond lists of tokens: graphs for any batch, sampled tokens, twins, trees and states."""

from itertools import pairwise

import pytest
import torch

from attnmux import InvalidInputError, OutOfPagesError, UnsupportedError
from attnmux.integrations.transformers import PagedModel, Sampled
from attnmux.integrations.transformers.graphs import token_sizes
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import VOCAB, assert_logits, eager_logits, on_gpu, random_tokens, tiny

REUSE = {"max_tokens": 512, "tokens_per_block": 4, "enable_block_reuse": True}
PROMPT = random_tokens(14)


def watch_passes(model):
    """Gives a list that gains the number of tokens in each pass that Python runs."""
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_every_step_is_padded_to_a_graphs_size(family, graphs_on_cpu):
    model = tiny(family)
    check_life_cycle(model, max_graph_tokens=256)
    with PagedModel(model, max_tokens=512, max_graph_tokens=40) as paged:
        sizes = watch_passes(model)
        paged.ingest({0: PROMPT[:5]})
        paged.step({0: [1], 1: PROMPT, 2: PROMPT[:2]})
        paged.step({0: [1], 1: [2], 2: [3]})
        paged.step({0: [1] * 41})
        assert sizes == [8, 32, 4, 41]
        assert paged.prefill_eager_reason is None


@pytest.mark.parametrize("num_tokens", [14, 50], ids=["in a graph", "beside the graphs"])
def test_graphs_for_any_batch_give_way_when_memory_runs_out(num_tokens, graphs_on_cpu):
    model = tiny("llama")
    tokens = random_tokens(num_tokens)
    expected = eager_logits(model, [*tokens, 1])
    failures = []

    def run_out(module, inputs):
        if failures:
            raise failures.pop()

    with PagedModel(model, max_graph_tokens=40, **REUSE) as paged:
        model.model.norm.register_forward_pre_hook(run_out)
        paged.step({"first": PROMPT[:3]})
        paged.admit(0, tokens)
        failures.append(torch.OutOfMemoryError())
        assert_logits(paged.step({0: tokens}), expected[-2:-1])
        assert "out of memory" in paged.prefill_eager_reason
        assert paged.eager_reason is None

        failures.append(torch.OutOfMemoryError())  # Nothing is left to give up.
        with pytest.raises(torch.OutOfMemoryError):
            paged.step({0: [1, 2]})
        assert_logits(paged.step({0: [1]}), expected[-1:])
        paged.cache.check_integrity()


def test_graph_sizes_waste_little():
    sizes = token_sizes(5000)
    assert sizes[-1] == 5000
    assert {2048, 4096} < set(sizes)
    assert all(larger <= max(size + 32, size * 1.125) for size, larger in pairwise(sizes))


def test_latent_attention_replays_only_decode_steps(graphs_on_cpu):
    with PagedModel(tiny("deepseek_v3", first_k_dense_replace=2), max_tokens=64) as paged:
        assert paged.eager_reason is None
        assert "latent" in paged.prefill_eager_reason


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["AUTO", "TRITON", "FLASHINFER"])
def test_no_step_runs_python_once_it_is_captured(backend):
    model, reference = on_gpu(tiny("llama", head_dim=64))
    check_life_cycle(model, reference, backend=backend, max_graph_tokens=128)
    with PagedModel(model, backend, 512, max_graph_tokens=32, enable_block_reuse=True) as paged:
        paged.capture_graphs()
        assert (paged.prefill_eager_reason is None) == (backend != "FLASHINFER")
        sizes = watch_passes(model)
        paged.admit(0, PROMPT)
        paged.admit(1, PROMPT[:5])
        chosen = [paged.step({0: PROMPT}).argmax(-1)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            chosen.append(paged.step({0: Sampled(0), 1: PROMPT[:5]}, sampled=chosen[-1]).argmax(-1))
            logits = paged.step({1: Sampled(1), 0: Sampled(0)}, sampled=chosen[-1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert bool(sizes) == (backend == "FLASHINFER")
        history = [*PROMPT, chosen[0].item(), chosen[1][0].item()]
        assert_logits(logits[1], eager_logits(reference, history)[-1])
        assert paged.cache.match_prefix([*history, 1]) == 16


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
def test_sampled_tokens_are_fed_and_named(cuda_graphs, graphs_on_cpu):
    model = tiny("llama")
    tokens = random_tokens(24)
    expected = eager_logits(model, tokens)
    with PagedModel(model, cuda_graphs=cuda_graphs, **REUSE) as paged:
        paged.admit(0, tokens[:6])
        paged.step({0: tokens[:6]})
        for position in range(6, 20):
            sampled = torch.tensor([0, tokens[position]], dtype=torch.int32)
            logits = paged.step({f"new {position}": tokens[:2], 0: Sampled(1)}, sampled=sampled)
            sampled.zero_()  # The caller may use its tensor again.
            assert_logits(logits, expected[[1, position]])
        paged.free(0)
        assert paged.admit(1, tokens) == 20
        assert_logits(paged.step({1: tokens[20:]}), expected[-1:])


@pytest.mark.parametrize("change", ["fork", "rewind", "reorder", "swap", "host token"])
def test_a_late_name_lands_on_its_own_token(change):
    with PagedModel(tiny("llama"), **REUSE) as paged:
        for request in (0, 1):
            paged.admit(request, PROMPT[:2])
        paged.step({0: PROMPT[:2], 1: PROMPT[:2]})
        paged.step({0: Sampled(0), 1: Sampled(1)}, sampled=torch.tensor([7, 8]))
        if change == "fork":
            paged.cache.fork(0, 2)
            paged.step({2: [9]})
        elif change == "rewind":
            paged.cache.rewind(1, 1)
            paged.step({1: [7, 9]})
        elif change == "reorder":
            paged.cache.reorder([0, 1], [1, 0])
            paged.step({1: [9]})
        elif change == "swap":
            paged.swap_out(0)
            paged.step({1: [1]})
            paged.swap_in(0)
            paged.step({0: [9]})
        else:
            paged.step({0: [9]})
        assert paged.cache.match_prefix([*PROMPT[:2], 7, 9, 1]) == 4
        assert paged.cache.match_prefix([*PROMPT[:2], 8, 9, 1]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": {1: Sampled(0)}}, "only with sampled="),
        ({"tokens": {1: Sampled(1)}, "sampled": torch.tensor([3])}, "index of a Sampled"),
        ({"tokens": {1: Sampled(-1)}, "sampled": torch.tensor([3])}, "index of a Sampled"),
        ({"tokens": {1: Sampled(0)}, "sampled": torch.tensor([VOCAB])}, "token ids in sampled"),
        ({"tokens": {1: Sampled(0)}, "sampled": torch.tensor([[3]])}, "flat tensor"),
        ({"tokens": {1: Sampled(0)}, "sampled": torch.tensor([3.0])}, "flat tensor"),
        ({"tokens": {1: Sampled(0)}, "sampled": [3]}, "must be a tensor"),
        ({"tokens": {0: Sampled(0)}, "sampled": torch.tensor(PROMPT)}, "announced"),
        ({"tokens": {1: [1, 2]}, "trees": [-1, 0]}, "trees must be a dict"),
        ({"tokens": {1: [1, 2]}, "trees": {1: [-1]}}, "each of that request's 2 tokens"),
        ({"tokens": {1: [1, 2]}, "trees": {2: [-1]}}, "each of that request's 0 tokens"),
        ({"tokens": {1: [1, 2]}, "trees": {1: [-1, 1]}}, "parent"),
        ({"tokens": {1: [1]}, "hidden_layers": [3]}, "index 3 hidden states"),
        ({"tokens": {1: [1]}, "hidden_layers": -1}, "list of indices"),
    ],
)
def test_a_bad_step_changes_nothing(options, message, graphs_on_cpu):
    with PagedModel(tiny("llama"), **REUSE) as paged:
        paged.admit(0, PROMPT)
        with pytest.raises(InvalidInputError, match=message):
            paged.step(**options)
        assert (paged.cache.stats().used_pages, paged.cache.stats().num_requests) == (0, 1)


@pytest.mark.parametrize("all_logits", [False, True])
def test_requests_admitted_with_one_prompt_compute_it_once(all_logits):
    model = tiny("llama")
    expected = [eager_logits(model, [*PROMPT, token]) for token in range(8)]
    with PagedModel(model, **REUSE) as paged:
        sizes = watch_passes(model)
        for request in range(8):
            paged.admit(request, PROMPT)
        for chunk in (slice(0, 5), slice(5, 14)):
            logits = paged.step(dict.fromkeys(range(8), PROMPT[chunk]), all_logits=all_logits)
            assert_logits(logits, expected[0][chunk][0 if all_logits else -1 :].repeat(8, 1))
        assert_logits(paged.step({token: [token] for token in range(8)}), torch.stack([each[-1] for each in expected]))
        assert sizes == [5, 9, 8]
        assert paged.cache.stats().used_pages == 11
        paged.cache.check_integrity()


def test_only_rows_with_the_same_history_are_twins():
    model = tiny("llama")
    prompts = [PROMPT, PROMPT, [1, 2, *PROMPT[2:]], [*PROMPT[:3], 1, *PROMPT[4:]]]
    expected = torch.stack([eager_logits(model, prompt)[-1] for prompt in prompts])
    with PagedModel(model, **REUSE) as paged:
        paged.admit(0, PROMPT)
        paged.admit(1, PROMPT, namespace="other")
        paged.admit(2, prompts[2])
        paged.admit(3, PROMPT)
        paged.step({request: PROMPT[:4] if request == 3 else prompts[request][:4] for request in range(4)})
        paged.free(3)
        paged.fork(0, 3)  # A fork is not bound to its parent's prompt.
        paged.rewind(3, 1)
        paged.step({3: [1]})
        sizes = watch_passes(model)
        assert_logits(paged.step(dict.fromkeys(range(4), PROMPT[4:])), expected)
        assert sizes == [40]


def test_twins_that_find_no_room_stay_as_they_were():
    with PagedModel(tiny("llama"), **{**REUSE, "max_tokens": 8}) as paged:
        for request in (0, 1):
            paged.admit(request, PROMPT)
        with pytest.raises(OutOfPagesError):
            paged.step({"new": [1], 0: PROMPT, 1: PROMPT})
        assert [paged.cache.num_tokens(request) for request in (0, 1)] == [0, 0]


def test_a_common_beginning_is_computed_once():
    model = tiny("llama")
    prompts = {request: [*PROMPT[:12], request, 5] for request in range(3)}
    expected = torch.stack([eager_logits(model, [*prompt, 6])[-1] for prompt in prompts.values()])
    with PagedModel(model, **REUSE) as paged:
        sizes = watch_passes(model)
        seen = []
        paged.ingest(prompts, progress=lambda *counts: seen.append(counts))
        assert (sizes, seen) == ([14, 4], [(14, 42), (42, 42)])
        assert_logits(paged.step({request: [6] for request in prompts}), expected)

        for request in (3, 4):
            paged.admit(request, prompts[request - 3], namespace="other")
        assert paged.catch_up([3, 4]) == {3: 0}
        paged.step({3: prompts[0]})
        assert paged.catch_up([4]) == {4: 12}
        assert_logits(paged.step({4: [1, 5, 6]}), expected[1:2])


PARENTS = [-1, 0, 0, 1, 2, 2, 5]
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 5], [0, 2, 5, 6]]


def check_tree(model, reference, **options):
    drafts = random_tokens(len(PARENTS), 1)
    by_path = [eager_logits(reference, PROMPT + [drafts[index] for index in path])[-1:] for path in PATHS]
    kept = PROMPT + [drafts[index] for index in PATHS[-1]]
    expected = eager_logits(reference, [*kept, 3])
    with PagedModel(model, **{**REUSE, "max_draft_tokens": len(PARENTS) - 1, **options}) as paged:
        paged.admit("tree", PROMPT)
        paged.admit("chain", kept[:5], namespace="other")
        paged.step({"tree": PROMPT})
        logits = paged.step({"tree": drafts, "chain": kept[:5]}, trees={"tree": PARENTS}, all_logits=True)
        assert_logits(logits, torch.cat([*by_path, expected[:5]]))
        paged.keep_path("tree", len(drafts), PATHS[-1])
        assert_logits(paged.step({"tree": [3], "chain": kept[5:6]}), expected[[-1, 5]])

        # Three equal rows fit a graph, which pads them.
        num_cached = paged.admit(0, PROMPT)
        paged.step({0: PROMPT[num_cached:]})
        for request in (1, 2):
            paged.fork(0, request)
        for _ in range(2):
            sizes = watch_passes(model)
            trees = dict.fromkeys(range(3), PARENTS)
            assert_logits(
                paged.step(dict.fromkeys(trees, drafts), trees=trees, all_logits=True), torch.cat(by_path * 3)
            )
            for request in trees:
                paged.rewind(request, len(drafts))
        if paged.eager_reason is None:
            assert sizes == ([] if model.device.type == "cuda" else [4 * len(drafts)])
        return paged.cache.match_prefix(kept), paged.cache.match_prefix(kept, namespace="other")


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_each_token_of_a_tree_gets_the_logits_of_its_path(family, graphs_on_cpu):
    model = tiny(family, first_k_dense_replace=2)
    assert check_tree(model, model) == (16, 4)


@pytest.mark.parametrize(
    ("family", "options"), [("gpt_oss", {}), ("gemma2", {"max_window_tokens": 128}), ("llama4_text", {})]
)
def test_windows_and_chunks_go_by_a_tokens_depth(family, options, graphs_on_cpu):
    model = tiny(family)
    check_tree(model, model, **options)


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
def test_a_tree_may_follow_a_reused_prefix_beyond_the_window(family, cuda_graphs, graphs_on_cpu):
    model = tiny(family)
    prompt = random_tokens(41)
    expected = [eager_logits(model, [*prompt, *path])[-1] for path in ([], [5], [6], [6, 7])]
    with PagedModel(model, cuda_graphs=cuda_graphs, max_draft_tokens=2, **REUSE) as paged:
        paged.ingest({0: prompt})
        assert paged.admit(1, prompt) == 40
        logits = paged.step({1: [prompt[-1], 5, 6]}, trees={1: [-1, 0, 0]}, all_logits=True)
        paged.keep_path(1, 3, [0, 2])
        assert_logits(torch.cat([logits, paged.step({1: [7]})]), torch.stack(expected))


def test_the_largest_tree_can_be_kept_where_windows_release_their_pages():
    model = tiny("gemma2")
    expected = eager_logits(model, [*PROMPT, 5, 7, 8])
    with PagedModel(model, max_tokens=64, max_window_tokens=64, tokens_per_block=1, max_draft_tokens=2) as paged:
        paged.step({0: PROMPT})
        paged.step({0: [5, 6, 7]}, trees={0: [-1, 0, 0]})
        paged.keep_path(0, 3, [0, 2])
        assert_logits(paged.step({0: [8]}), expected[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_tree_in_bfloat16(family):
    check_tree(*on_gpu(tiny(family, head_dim=64)))


def test_a_request_goes_on_only_along_a_path_of_its_tree(tmp_path):
    model = tiny("llama")
    expected = eager_logits(model, [*PROMPT, 5, 7, 8, 9])[-1:]
    with PagedModel(model, **REUSE) as paged:
        paged.ingest({0: PROMPT})
        paged.step({0: [5, 6, 7, 8]}, trees={0: [-1, 0, 0, 2]})
        for child in ("without the root", "rewound"):
            paged.fork(0, child)
        for num_draft, accepted in [(4, [0, 1, 2]), (4, [0, 3]), (4, [2, 3]), (1, [0])]:
            with pytest.raises(InvalidInputError, match="tree"):
                paged.keep_path(0, num_draft, accepted)
        paged.rewind("rewound", 1)
        for request in (0, "rewound"):
            with pytest.raises(InvalidInputError, match="keep_path"):
                paged.step({request: [9]})
            with pytest.raises(InvalidInputError, match="keep_path"):
                paged.save(request, tmp_path / "tree.safetensors")

        paged.keep_path(0, 4, [0, 2, 3])
        paged.keep_path("without the root", 3, [1, 2])
        paged.rewind("rewound", 2)
        assert_logits(paged.step({0: [9], "without the root": [9], "rewound": [7, 8, 9]}), expected.expand(3, -1))
        paged.save("rewound", tmp_path / "chain.safetensors")


def test_trees_that_cannot_run_are_refused():
    with PagedModel(tiny("mistral"), max_tokens=64) as paged, pytest.raises(InvalidInputError, match="tokens=2"):
        paged.step({0: [1, 2, 3]}, trees={0: [-1, 0, 0]})
    with PagedModel(tiny("t5"), max_tokens=64) as paged:
        paged.encode({0: PROMPT})
        with pytest.raises(UnsupportedError, match="bias"):
            paged.step({0: [1, 2, 3]}, trees={0: [-1, 0, 0]})


def check_hidden_states(model, reference, **options):
    with torch.no_grad():
        whole = reference(torch.tensor([PROMPT]), output_hidden_states=True)
    with PagedModel(model, max_tokens=256, max_graph_tokens=32, **options) as paged:
        done = {0: 0, 1: 0}
        for counts in ({0: 9, 1: 1}, {1: 1, 0: 4}, {0: 1, 1: 1}):
            places = [list(range(done[request], done[request] + count)) for request, count in counts.items()]
            tokens = {request: [PROMPT[place] for place in row] for request, row in zip(counts, places, strict=True)}
            logits, states = paged.step(tokens, hidden_layers=[-1, 1])
            assert_logits(logits, whole.logits[0, [row[-1] for row in places]])
            for layer, actual in zip([-1, 1], states, strict=True):
                expected = whole.hidden_states[layer].squeeze(-3).movedim(-2, 0)
                assert_logits(actual, expected[places[0] + places[1]])
            done = {request: done[request] + counts[request] for request in done}


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize("family", ["llama", "gemma3n_text"])
def test_hidden_states_are_transformers(family, cuda_graphs, graphs_on_cpu):
    model = tiny(family)
    check_hidden_states(model, model, cuda_graphs=cuda_graphs)


@pytest.mark.gpu
def test_hidden_states_under_cuda_graphs():
    check_hidden_states(*on_gpu(tiny("llama", head_dim=64)))
