"""A mistake raises one of our errors, which names it, and leaves the cache as it was. Odd but valid input works.

No `assert` here: the last test runs the others under `python -O`.
"""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import attnmux
from attnmux import InvalidInputError, KVCacheManager, OutOfPagesError
from attnmux.testing import TOLERANCES, relative_error
from tests.helpers import BACKENDS, Bench, make_cache, make_metadata

IDS, LENS = [0, 1], [1, 2]


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


class Scene(Bench):
    """16 pages of 16. Request 0 has 20 tokens, 1 has 5, `twin` shares those of 0, and `away` is swapped out."""

    def __init__(self, backend):
        super().__init__(backend, 256, max_seq_len=1000, enable_block_reuse=True)
        self.backend = backend
        self.run([0, 1, "away"], [20, 5, 3])
        self.cache.fork(0, "twin")
        self.cache.swap_out("away")
        self.history["twin"] = self.history[0]
        self.q, self.k, self.v = self.draw(3)

    def run(self, ids=IDS, lens=LENS, change=lambda x: x):
        inputs = self.draw(sum(lens))
        with self.metadata.step(ids, lens):
            out = self.layer(*map(change, inputs), self.metadata)
        require(out.shape == (sum(lens), self.heads * self.size) and out.dtype == self.dtype, "wrong kind of output")
        if sum(lens):
            error = relative_error(out.detach(), self.expect(ids, lens, *inputs))
            require(error < TOLERANCES[self.dtype], f"the output is off by {error}")

    def state(self):
        tables = self.cache.get_batch_cache_indices([0, 1, "twin"])
        pool = self.cache.get_buffers(0).view(torch.uint8).cpu().numpy().tobytes() if self.whole_pool else None
        return tables, self.cache.stats(), [self.cache.num_tokens(each) for each in self.history], pool

    whole_pool = False

    def enter(self, ids=IDS, lens=LENS, metadata=None, **fields):
        with (metadata or self.metadata).step(ids, lens, **fields):
            pass

    def forward(self, layer=None, **options):
        inputs = [options.pop(name, getattr(self, name)) for name in "qkv"]
        with self.metadata.step(IDS, LENS):
            (layer or self.layer)(*inputs, self.metadata, **options)

    def call(self, metadata):
        return self.layer(self.q, self.k, self.v, metadata)

    def prepared(self, cached=(0, 0), tables=None, **fields):
        fields = {
            "seq_lens": LENS,
            "request_ids": IDS,
            "kv_cache_params": attnmux.KVCacheParams(True, cached, tables),
        } | fields
        metadata = make_metadata(self.cache, **fields)
        metadata.prepare()
        return metadata

    def stale(self, change):
        self.cache.add_dummy_requests(["x", "y"], LENS)
        try:
            metadata = self.prepared(request_ids=["x", "y"])
            change(metadata)
            self.call(metadata)
        finally:
            for name in ("x", "y", "z"):
                if name in self.cache:
                    self.cache.free(name)

    def inside_step(self, action):
        with self.metadata.step(IDS, LENS):
            action()

    def graph(self, size=2):
        return self.metadata.create_cuda_graph_metadata(size)

    def graphs(self, **changes):
        fields = {"metadata": self.metadata, "run": lambda _, x: x, "inputs": [self.q], "batch_sizes": [2]}
        return attnmux.DecodeGraphs(**fields | changes)

    def other_layer(self, **changes):
        fields = {"layer_idx": 0, "num_heads": self.heads, "head_dim": self.size, "num_kv_heads": self.kv_heads}
        return attnmux.create_attention(self.backend, **fields | changes)

    def ones(self, *shape, dtype=torch.bool):
        return torch.ones(shape, dtype=dtype, device=self.device)


# Each case: what the message must say, and the mistake.
MISTAKES = {
    "negative length": ("seq_lens.*-1", lambda s: s.enter(lens=[1, -1])),
    "fractional length": ("seq_lens.*1.5", lambda s: s.enter(lens=[1, 1.5])),
    "float tensor of lengths": ("seq_lens", lambda s: s.enter(lens=torch.ones(2))),
    "huge length": ("seq_lens", lambda s: s.enter(lens=[1, 2**31])),
    "length past 64 bits": ("seq_lens", lambda s: s.enter(lens=[1, 2**70])),
    "unsigned length that wraps": ("seq_lens", lambda s: s.enter(lens=np.array([1, 2**64 - 1], np.uint64))),
    "nested lengths": ("seq_lens", lambda s: s.enter(lens=[[1, 2]])),
    "no lengths": ("seq_lens", lambda s: s.enter(lens=None)),
    "lengths off the host": ("seq_lens.*host", lambda s: s.enter(lens=torch.ones(2, device="meta").int())),
    "past max_seq_len": ("max_seq_len=1000", lambda s: s.enter(lens=[1, 996])),
    "full pool": ("14 needed, 13 free", lambda s: s.enter(["new", 0], [208, 1])),
    "full pool in extend": ("out of pages", lambda s: s.cache.add_dummy_requests(["new", 1], [16, 500])),
    "too few ids": ("request_ids has 1", lambda s: s.enter([0])),
    "repeated id": ("request_ids repeats 0", lambda s: s.enter([0, 0])),
    "no ids": ("request_ids", lambda s: s.enter(None)),
    "ids as a string": ("request_ids", lambda s: s.enter("ab")),
    "fractional id": ("request id.*0.5", lambda s: s.enter([0.5, 1])),
    "too many contexts": ("num_contexts", lambda s: s.enter(num_contexts=3)),
    "too many queries": ("num_queries", lambda s: s.enter(num_contexts=1, num_queries=2)),
    "short prompt_lens": ("prompt_lens", lambda s: s.enter(prompt_lens=[4])),
    "short position_ids": ("position_ids", lambda s: s.enter(position_ids=[0, 1])),
    "negative position_ids": ("position_ids", lambda s: s.enter(position_ids=[0, 1, -2])),
    "cross lengths on a self cache": ("seq_lens_kv", lambda s: s.enter(seq_lens_kv=[1, 1])),
    "step of a swapped request": ("'away' is swapped out", lambda s: s.enter([0, "away"])),
    "step within a step": ("already inside step", lambda s: s.inside_step(s.enter)),
    "request in two steps": (
        "0 is in a step",
        lambda s: s.inside_step(partial(s.enter, metadata=make_metadata(s.cache))),
    ),
    "free within a step": ("1 is in a step", lambda s: s.inside_step(lambda: s.cache.free(1))),
    "fork within a step": ("1 is in a step", lambda s: s.inside_step(lambda: s.cache.fork(1, 2))),
    "swap within a step": ("1 is in a step", lambda s: s.inside_step(lambda: s.cache.swap_out(1))),
    "assignment within a step": ("seq_lens", lambda s: s.inside_step(lambda: setattr(s.metadata, "seq_lens", [1]))),
    # forward
    "too few queries": (r"q must be \[3, ", lambda s: s.forward(q=s.q[:2])),
    "too many keys": ("k must be", lambda s: s.forward(k=torch.cat([s.k, s.k]))),
    "narrow values": ("v must be", lambda s: s.forward(v=s.v[..., :8])),
    "keys without values": ("v must be", lambda s: s.forward(v=None)),
    "q that is not fused": ("fused", lambda s: s.forward(k=None, v=None)),
    "q as a list": ("tensor q", lambda s: s.forward(q=[1.0])),
    "integer q": ("q has dtype", lambda s: s.forward(q=s.q.int())),
    "k of another dtype": ("k must be.*float16", lambda s: s.forward(k=s.k.half())),
    "all of another dtype": ("dtype", lambda s: s.forward(q=s.q.half(), k=s.k.half(), v=s.v.half())),
    "q on another device": ("q is on meta", lambda s: s.forward(q=s.q.to("meta"))),
    "v on another device": ("v must be.*meta", lambda s: s.forward(v=s.v.to("meta"))),
    "layer past the cache": ("layer_idx", lambda s: s.forward(s.other_layer(layer_idx=1))),
    "layer of other heads": ("num_kv_heads", lambda s: s.forward(s.other_layer(num_kv_heads=4))),
    "window of zero": ("attention_window_size", lambda s: s.forward(attention_window_size=0)),
    "fractional window": ("attention_window_size", lambda s: s.forward(attention_window_size=2.5)),
    "unknown mask": ("attention_mask", lambda s: s.forward(attention_mask="upper")),
    "tensor as the mask's kind": ("attention_mask", lambda s: s.forward(attention_mask=s.ones(3, 3))),
    "custom mask without data": ("attention_mask_data", lambda s: s.forward(attention_mask="custom")),
    "mask data without its kind": ("attention_mask_data", lambda s: s.forward(attention_mask_data=s.ones(35))),
    "short mask": ("35 entries", lambda s: s.forward(attention_mask="custom", attention_mask_data=s.ones(34))),
    "too few sinks": ("attention_sinks", lambda s: s.forward(attention_sinks=s.ones(2, dtype=torch.float32))),
    "short bias": ("qkv_bias", lambda s: s.forward(qkv_bias=s.ones(2, dtype=s.dtype))),
    "NaN out_scale": ("out_scale", lambda s: s.forward(out_scale=float("nan"))),
    "small output": ("output must", lambda s: s.forward(output=s.ones(2, 8 * s.size, dtype=s.dtype))),
    "latents without MLA": ("latent_cache", lambda s: s.forward(latent_cache=s.k)),
    "unknown input type": ("attention_input_type", lambda s: s.forward(attention_input_type="both")),
    # graphs
    "too many rows for a graph": ("takes 2 rows", lambda s: s.enter([0, 1, "twin"], [1] * 3, s.graph())),
    "too many tokens for a graph": ("seq_lens of 1", lambda s: s.enter(metadata=s.graph())),
    "context in a graph": ("context rows", lambda s: s.enter([0], [1], s.graph(), num_contexts=1)),
    "graph past its metadata": ("max_batch_size", lambda s: s.graph(257)),
    "graphs without metadata": ("needs metadata", lambda s: s.graphs(metadata=s.cache)),
    "graphs without a model": ("run must be a function", lambda s: s.graphs(run=None)),
    "negative drafts": ("max_draft_tokens.*-1", lambda s: s.graphs(max_draft_tokens=-1, batch_sizes=None)),
    "fractional drafts": ("max_draft_tokens.*1.5", lambda s: s.graphs(max_draft_tokens=1.5)),
    "huge drafts": ("max_draft_tokens", lambda s: s.graphs(max_draft_tokens=2**70)),
    "one batch size": ("batch_sizes", lambda s: s.graphs(batch_sizes=2)),
    "no batch sizes": ("batch_sizes", lambda s: s.graphs(batch_sizes=[])),
    "one example": ("inputs must be a list", lambda s: s.graphs(inputs=s.q)),
    "list as an example": (r"inputs\[0\] must be a tensor", lambda s: s.graphs(inputs=[[1]])),
    "list as a graph's input": (r"inputs\[0\] must be a tensor", lambda s: s.graphs().step([1], [1.0])),
    "graph step without ids": ("request_ids", lambda s: s.graphs().step(None, s.q[:1])),
    "graph step of one id": ("request_ids", lambda s: s.graphs().step(1, s.q[:1])),
    "dict as a graph's params": ("kv_cache_params", lambda s: s.graphs().step([1], s.q[:1], kv_cache_params={})),
    "model that returns nothing": ("run must return", lambda s: s.graphs(run=lambda *_: None).step([1], s.q[:1])),
    "ids as a count of rows": ("num_rows", lambda s: s.graphs().fits(IDS)),
}

# These copy no shared page first, so not even a free page may change.
EARLY_MISTAKES = {
    "forward before prepare": ("not prepared", lambda s: s.call(make_metadata(s.cache, seq_lens=LENS))),
    "forward after the step": ("step has ended", lambda s: s.call(s.metadata)),
    "prepare without lengths": ("seq_lens", lambda s: s.prepared(seq_lens=None)),
    "prepare without params": ("kv_cache_params", lambda s: s.prepared(kv_cache_params=None)),
    "negative cached": ("num_cached_tokens_per_seq", lambda s: s.prepared([-1, 0])),
    "too few cached": ("num_cached_tokens_per_seq", lambda s: s.prepared([0])),
    "huge cached": ("tokens", lambda s: s.prepared([2**30, 0], [[9], [10]])),
    "unknown request": ("'gone' is not in the cache", lambda s: s.prepared(request_ids=[1, "gone"])),
    "request not extended": ("row 1 has 1 pages.*extend", lambda s: s.prepared([20, 15])),
    "write to a shared page": ("0 would write to a page that is shared", lambda s: s.prepared([20, 5])),
    "prepare of a swapped request": ("swapped out", lambda s: s.prepared(request_ids=[1, "away"])),
    "page id too high": ("block_ids_per_seq.*16", lambda s: s.prepared(tables=[[9], [16]])),
    "negative page id": ("block_ids_per_seq.*-1", lambda s: s.prepared(tables=np.array([[9], [-1]], np.int32))),
    "page id that wraps": ("block_ids_per_seq", lambda s: s.prepared(tables=torch.tensor([[9], [2**32 + 10]]))),
    "fractional page id": ("block_ids_per_seq", lambda s: s.prepared(tables=[[9], [10.5]])),
    "too few pages": ("row 1 has 1 pages.*block_ids_per_seq", lambda s: s.prepared([0, 15], [[9], [10]])),
    "too few tables": ("block_ids_per_seq must have 2 rows", lambda s: s.prepared(tables=[[9]])),
    "flat table": ("block_ids_per_seq", lambda s: s.prepared(tables=[9, 10])),
    "scalar table": ("block_ids_per_seq", lambda s: s.prepared(tables=torch.tensor(9))),
    "two rows write one slot": ("block_ids_per_seq.*one slot", lambda s: s.prepared([1, 0], [[9], [9]])),
    "freed after prepare": ("'y' was freed", lambda s: s.stale(lambda _: s.cache.free("y"))),
    "rewound after prepare": ("'y' was freed or changed", lambda s: s.stale(lambda _: s.cache.rewind("y", 1))),
    "forked after prepare": ("'x' was freed or changed", lambda s: s.stale(lambda _: s.cache.fork("x", "z"))),
    "swapped after prepare": ("'x' was freed or changed", lambda s: s.stale(lambda _: s.cache.swap_out("x"))),
    "assigned after prepare": ("seq_lens was assigned", lambda s: s.stale(lambda m: setattr(m, "seq_lens", [2, 1]))),
    # the manager
    "free of an unknown request": ("9 is not in the cache", lambda s: s.cache.free(9)),
    "negative extend": ("num_tokens", lambda s: s.cache.extend(1, -1)),
    "fractional extend": ("num_tokens", lambda s: s.cache.extend(1, 2.0)),
    "too few token_nums": ("token_nums", lambda s: s.cache.add_dummy_requests([8, 9], [1])),
    "one id for a list": ("request_ids", lambda s: s.cache.get_batch_cache_indices(0)),
    "negative layer": ("layer_idx", lambda s: s.cache.get_buffers(-1)),
    "fork onto a request": ("1 is already", lambda s: s.cache.fork(0, 1)),
    "rewind past the start": ("num_tokens", lambda s: s.cache.rewind(1, 6)),
    "path that falls": ("accepted", lambda s: s.cache.keep_path(1, 3, [2, 1])),
    "path past the tree": ("accepted", lambda s: s.cache.keep_path(1, 3, [3])),
    "parent out of range": ("parents", lambda s: s.cache.reorder(IDS, [0, 2])),
    "reorder by nothing": ("parents or cache_indirection", lambda s: s.cache.reorder(IDS)),
    "unequal beams": ("equally long", lambda s: s.cache.reorder([IDS], cache_indirection=np.zeros((1, 2, 20), int))),
    "beam out of range": ("name beams", lambda s: s.cache.reorder([[1]], cache_indirection=[[[1] * 5]])),
    "transposed beams": ("shape", lambda s: s.cache.reorder([IDS], cache_indirection=np.zeros((2, 1, 20), int))),
    "second swap_out": ("swapped out", lambda s: s.cache.swap_out("away")),
    "swap_in of a resident": ("1 is not swapped out", lambda s: s.cache.swap_in(1)),
    "second admission": ("0 is already", lambda s: s.cache.admit(0, [1])),
    "empty prompt": ("token_ids", lambda s: s.cache.admit(9, [])),
    "text as a prompt": ("token_ids", lambda s: s.cache.admit(9, "hello")),
    "object as a namespace": ("namespace", lambda s: s.cache.admit(9, [1], namespace=object())),
    "ids without a prompt": ("not admitted", lambda s: s.cache.record_tokens(0, [1])),
    # building
    "pool under a page": ("tokens_per_block", lambda s: make_cache(3)),
    "huge pool": ("max_tokens", lambda s: make_cache(2**40)),
    "page of zero": ("tokens_per_block", lambda s: make_cache(page=0)),
    "float64 cache": ("dtype", lambda s: make_cache(dtype=torch.float64)),
    "too few head counts": ("num_kv_heads", lambda s: make_cache(layers=3, kv_heads=[2, 2])),
    "unknown device": ("device", lambda s: make_cache(device="abacus")),
    "misspelt option": ("enable_reuse", lambda s: make_cache(enable_reuse=True)),
    "no buffers": ("k_buffers", lambda s: KVCacheManager.from_buffers(None, None)),
    "flat buffers": (r"k_buffers\[0\]", lambda s: KVCacheManager.from_buffers([s.k], [s.v])),
    "huge Star block": ("block_size", lambda s: attnmux.Mapping(cp_config={"block_size": 2**70})),
    "huge anchor": ("cp_anchor_size", lambda s: attnmux.Mapping(cp_config={"block_size": 4, "cp_anchor_size": 2**70})),
    "huge world": ("world_size", lambda s: attnmux.Mapping(world_size=2**70, tp_size=2**70)),
    "number as a cp_config": ("cp_config", lambda s: attnmux.Mapping(cp_config=4)),
    "cache as cross metadata": ("cross must be", lambda s: setattr(s.metadata, "cross", s.cache)),
    "heads that don't divide": ("num_kv_heads", lambda s: s.other_layer(num_kv_heads=3)),
}


def with_gradients(scene):
    scene.run(change=lambda x: x.clone().requires_grad_())
    require(not scene.cache.get_buffers(0).requires_grad, "the cache has joined the autograd graph")


def in_inference_mode(scene):
    with torch.inference_mode():
        scene.metadata = make_metadata(scene.cache)
        scene.run()
        scene.cache.swap_out(1)
    scene.cache.swap_in(1)


def under_autocast(scene):
    with torch.autocast(scene.device, torch.float16):
        scene.run()


def on_another_stream(scene):
    with torch.cuda.stream(torch.cuda.Stream() if scene.device == "cuda" else None):
        if scene.device == "cuda":
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())  # for the test's own tensors
        scene.run()


def with_the_id_of_a_freed_request(scene):
    scene.cache.free(1)
    del scene.history[1]
    scene.run()


ODDITIES = {
    "empty batch": lambda s: s.run([], []),
    "only empty rows": lambda s: s.run([0, "new"], [0, 0]),
    "some empty rows": lambda s: s.run([0, "new", 1, "twin"], [0, 0, 2, 0]),
    "exactly full pool": lambda s: (s.run(["new"], [208]), s.cache.free("new")),
    "strided inputs": lambda s: s.run(change=lambda x: x.repeat_interleave(2, 2)[..., ::2]),
    "misaligned inputs": lambda s: s.run(change=lambda x: torch.cat([x[..., :1], x], 2)[..., 1:]),
    "gradients": with_gradients,
    "inference mode": in_inference_mode,
    "autocast": under_autocast,
    "another stream": on_another_stream,
    "freed id": with_the_id_of_a_freed_request,
}

AFTER_SHUTDOWN = {
    "step": lambda s: s.enter(),
    "prepare": lambda s: s.prepared(tables=[[9], [10]]),
    "forward": lambda s: s.call(s.earlier),
    "graph": lambda s: s.graph(),
    "extend": lambda s: s.cache.extend(0, 1),
    "admit": lambda s: s.cache.admit(9, [1]),
    "match_prefix": lambda s: s.cache.match_prefix([1]),
    "free": lambda s: s.cache.free(0),
    "swap_in": lambda s: s.cache.swap_in("away"),
    "get_buffers": lambda s: s.cache.get_buffers(0),
    "get_num_free_blocks": lambda s: s.cache.get_num_free_blocks(),
    "stats": lambda s: s.cache.stats(),
    "check_integrity": lambda s: s.cache.check_integrity(),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MISTAKES | EARLY_MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(name, backend):
    scene, (message, mistake) = Scene(backend), (MISTAKES | EARLY_MISTAKES)[name]
    scene.whole_pool = name in EARLY_MISTAKES
    before = scene.state()
    with pytest.raises(OutOfPagesError if "full pool" in name else InvalidInputError, match=message):
        mistake(scene)
    require(scene.state() == before, f"{name} changed the cache")
    scene.cache.check_integrity()
    scene.run([0, 1, "twin"], [1, 1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ODDITIES)
def test_odd_input_works(name, backend):
    scene = Scene(backend)
    ODDITIES[name](scene)
    scene.cache.check_integrity()
    scene.run([0, 1, "twin"], [1, 1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_refuses_everything_after_shutdown(backend):
    scene = Scene(backend)
    scene.earlier = scene.prepared(tables=[[9], [10]])
    scene.call(scene.earlier)
    scene.inside_step(scene.cache.shutdown)
    scene.cache.shutdown()
    for use in AFTER_SHUTDOWN.values():
        with pytest.raises(InvalidInputError, match="shut down"):
            use(scene)


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="window"):
        Scene("VANILLA").forward(window=4)


def test_the_checks_hold_without_assertions():
    command = [sys.executable, "-O", "-m", "tests.forward.test_bad_input"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    require(result.returncode == 0 and re.search("^debug False$", result.stdout, re.M), result.stdout + result.stderr)


if __name__ == "__main__":
    for case in MISTAKES | EARLY_MISTAKES:
        test_a_mistake_is_named_and_changes_nothing(case, "VANILLA")
    for case in ODDITIES:
        test_odd_input_works(case, "VANILLA")
    test_a_cache_refuses_everything_after_shutdown("VANILLA")
    print("debug", __debug__)
