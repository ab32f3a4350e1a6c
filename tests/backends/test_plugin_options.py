"""What a plug-in may have of its own: options, tensors and a route."""

import copy
import inspect
import pickle
from functools import partial
from typing import ClassVar

import pytest
import torch

import attnmux
from attnmux import InvalidInputError
from attnmux.backends.vanilla import VanillaKernel
from attnmux.forward.arguments import SHARED_NAMES
from attnmux.forward.layer import SPEC_ATTRIBUTES
from attnmux.testing import reference_attention
from tests.helpers import Bench, assert_close, make_cache, make_metadata

STAR = attnmux.Mapping(cp_config={"block_size": 64})


class GatedKernel(VanillaKernel):
    def run(self, q, inputs, out, lse):
        super().run(q * self.params.options["sharpness"], inputs, out, lse)
        assert len(inputs) == 9  # A kernel may unpack the fields, so tensors and sinks are not among them.
        if inputs.tensors:
            out.mul_(inputs.tensors["gate"][:, None])


class Gated(attnmux.VanillaAttention):
    kernel = GatedKernel
    option_defaults: ClassVar = {"sharpness": 1.0}
    tensor_names = ("gate",)


class SetsBefore(attnmux.VanillaAttention):
    def __init__(self, *args, setting, **kwargs):
        self.setting = setting
        super().__init__(*args, **kwargs)


class SetsAfter(attnmux.VanillaAttention):
    def __init__(self, *args, setting, **kwargs):
        super().__init__(*args, **kwargs)
        self.setting = setting


class LastFour(attnmux.VanillaAttention):
    """Its route hides all but the last four keys from a decode row."""

    @classmethod
    def route(cls, group, step, params):
        segments = group.segments
        hidden = (segments.k_len - 4).clip(0) * (segments.q_len == 1)
        return [group.cut(segments.keys(hidden, segments.k_len - hidden))]


OVER_STAR = partial(attnmux.StarAttention, inner_backend=Gated)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", [Gated, OVER_STAR])
def test_an_option_and_a_tensor_reach_the_kernel(backend, compiled):
    torch.compiler.reset()
    metadata = make_metadata(make_cache(mapping=STAR))
    (q, k, v), gate = torch.randn(5, 8, 8).split([4, 2, 2], 1), torch.randn(4)

    def run(layer, **tensors):
        return layer(q, k, v, metadata, **tensors)

    if compiled:
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    with metadata.step([0], [5], num_contexts=1):
        assert_close(run(backend(0, 4, 8, 2), gate=None), reference_attention(q, k, v)[0])
        out = run(backend(0, 4, 8, 2, sharpness=3.0), gate=gate)
    assert_close(out, reference_attention(3 * q, k, v)[0] * gate[:, None])
    assert [params.options for params in metadata.plan_counts] == [{"sharpness": 1.0}, {"sharpness": 3.0}]
    assert "sharpness=3.0" in metadata.explain()


@pytest.mark.parametrize("backend", [Gated, OVER_STAR, attnmux.VanillaAttention, attnmux.StarAttention])
def test_unknown_keywords_are_a_type_error(backend):
    metadata = make_metadata(make_cache(mapping=STAR))
    with pytest.raises(TypeError, match="unexpected keyword argument 'sharpnes'"):
        backend(0, 4, 8, 2, sharpnes=2)
    with metadata.step([0], [1]), pytest.raises(TypeError, match="unexpected keyword argument 'gates'"):
        backend(0, 4, 8, 2)(torch.randn(1, 64), None, None, metadata, gates=None)


def test_options_must_be_hashable_and_tensors_tensors():
    metadata = make_metadata()
    with pytest.raises(InvalidInputError, match="sharpness must be hashable"):
        Gated(0, 4, 8, 2, sharpness=[2])
    with metadata.step(None, [1]), pytest.raises(InvalidInputError, match="gate must be a tensor"):
        Gated(0, 4, 8, 2)(torch.randn(1, 64), None, None, metadata, gate=[1, 1, 1, 1])
    for names in ("gate", ("output",), ("my gate",)):
        with pytest.raises(InvalidInputError, match="tensor_names"):
            type("Mistaken", (Gated,), {"tensor_names": names})


def test_a_backward_pass_through_a_backends_tensor_raises():
    metadata, gate = make_metadata(), torch.ones(4, requires_grad=True)
    with metadata.step(None, [3]):
        out = Gated(0, 4, 8, 2)(torch.randn(3, 64), None, None, metadata, gate=gate)
    with pytest.raises(attnmux.UnsupportedError, match="no backward pass"):
        out.sum().backward()


def test_the_table_of_arguments_is_forwards_signature():
    parameters = inspect.signature(attnmux.AttentionBackend.forward).parameters
    assert [name for name in parameters if name not in ("self", "metadata", "tensors")] == list(SHARED_NAMES)


@pytest.mark.parametrize("backend", [SetsBefore, SetsAfter])
@pytest.mark.parametrize(
    ("settings", "plans"), [([2, 2], 1), ([2, 3], 2), ([[2], [3]], 2), ([torch.ones(9999), torch.ones(9999)], 2)]
)
def test_layers_share_a_plan_only_if_their_own_attributes_agree(backend, settings, plans):
    metadata = make_metadata(make_cache(layers=2))
    with metadata.step([0], [3]):
        for index, setting in enumerate(settings):
            backend(index, 4, 8, 2, setting=setting)(torch.randn(3, 64), None, None, metadata)
    assert len(metadata.plan_counts) == plans
    assert next(iter(metadata.plan_counts)).options["setting"] is settings[0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_keeps_its_options(duplicate):
    metadata, qkv, layer = make_metadata(mapping=STAR), torch.randn(3, 64), OVER_STAR(0, 4, 8, 2, sharpness=3.0)
    with metadata.step(None, [3]):
        assert torch.equal(duplicate(layer)(qkv, None, None, metadata), layer(qkv, None, None, metadata))
    assert len(metadata.plan_counts) == 1


def test_the_base_class_takes_no_plain_name_that_a_plugin_may_have_chosen():
    layer = attnmux.VanillaAttention(0, 4, 8, 2)
    assert {name for name in vars(layer) if not name.startswith("_")} == set(SPEC_ATTRIBUTES)
    layer.core = "a plug-in's own"
    metadata, qkv = make_metadata(), torch.randn(3, 64)
    with metadata.step(None, [3]):
        plain = attnmux.VanillaAttention(0, 4, 8, 2)(qkv, None, None, metadata)
        assert torch.equal(layer(qkv, None, None, metadata), plain)


def test_a_plugins_route_is_called_in_every_step():
    bench = Bench("VANILLA")
    bench.layer = LastFour(0, bench.heads, bench.size, bench.kv_heads)
    bench.step([0], [9])
    for _ in range(5):
        q, k, v = bench.draw(1)
        with bench.metadata.step([0], [1]):
            out = bench.layer(q, k, v, bench.metadata)
        assert_close(out, bench.expect([0], [1], q, k, v, window=4))


def test_a_route_is_kept_only_where_its_own_class_promises_that():
    class Mixin:
        route = LastFour.route

    class Promising(attnmux.VanillaAttention):
        keeps_route = True
        routes = 0

        @classmethod
        def route(cls, group, step, params):
            cls.routes += 1
            return [group]

    assert attnmux.FlashInferAttention.keeps_route and attnmux.TritonAttention.keeps_route
    assert type("Renamed", (attnmux.TritonAttention,), {}).keeps_route
    assert not type("Rerouted", (attnmux.TritonAttention,), {"route": LastFour.route}).keeps_route
    assert not type("Mixed", (Mixin, attnmux.TritonAttention), {}).keeps_route
    bench = Bench("VANILLA")
    bench.layer = Promising(0, bench.heads, bench.size, bench.kv_heads)
    for length in (9, 1, 1, 1, 1):
        bench.step([0], [length])
    assert Promising.routes == 2


PROMPT = list(range(13))


def prefill(cache, request, layer, **keywords):
    """Returns how many of the prompt's tokens were reused."""
    metadata, reused = make_metadata(cache), cache.admit(request, PROMPT)
    with metadata.step([request], [len(PROMPT) - reused]):
        layer(torch.randn(len(PROMPT) - reused, 64), None, None, metadata, **keywords)
    return reused


@pytest.mark.parametrize(
    ("writer", "reader", "same"),
    [
        (type("Renamed", (attnmux.VanillaAttention,), {}), attnmux.AutoAttention, True),
        (partial(Gated, sharpness=2.0), partial(Gated, sharpness=2.0), True),
        (partial(Gated, sharpness=2.0), Gated, False),
        (Gated, attnmux.VanillaAttention, False),
        (partial(SetsAfter, setting=1), partial(SetsAfter, setting=2), False),
        (LastFour, LastFour, True),
        (LastFour, attnmux.VanillaAttention, False),
        (attnmux.VanillaAttention, LastFour, False),
        (attnmux.VanillaAttention, partial(attnmux.VanillaAttention, logits_soft_cap=5.0), False),
    ],
)
def test_pages_are_served_only_to_a_backend_that_computes_the_same(writer, reader, same):
    cache = make_cache(enable_block_reuse=True)
    prefill(cache, 0, writer(0, 4, 8, 2))
    if same:
        assert prefill(cache, 1, reader(0, 4, 8, 2)) == 12
    else:
        with pytest.raises(InvalidInputError, match="reused prefix"):
            prefill(cache, 1, reader(0, 4, 8, 2))


def test_pages_computed_with_a_backends_tensor_are_not_published():
    cache = make_cache(enable_block_reuse=True)
    prefill(cache, 0, Gated(0, 4, 8, 2), gate=torch.ones(4))
    assert cache.match_prefix(PROMPT) == 0


@pytest.mark.parametrize(("backend", "inherits"), [(Gated, False), (LastFour, False), (SetsAfter, True)])
def test_a_class_with_its_own_kernel_or_route_must_claim_the_sparse_features(backend, inherits):
    sparse_features = {"key indices", "page mask"}
    assert backend.features | sparse_features == attnmux.VanillaAttention.features
    assert backend.features & sparse_features == (sparse_features if inherits else set())

    class Claiming(backend):
        features = attnmux.VanillaAttention.features

    assert sparse_features <= Claiming.features


def test_key_indices_are_not_given_to_a_kernel_that_may_ignore_them():
    metadata = make_metadata()
    with metadata.step(None, [2]), pytest.raises(attnmux.UnsupportedError, match="no key indices"):
        Gated(0, 1, 4)(*torch.randn(3, 2, 4), metadata, key_indices=torch.zeros(2, 1, dtype=torch.int32))
