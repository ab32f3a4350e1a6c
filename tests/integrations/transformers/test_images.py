"""Prompts with pictures give Transformers' eager logits, and what cannot be right is refused."""

import copy
import gc
import weakref

import pytest
import torch

from attnmux import InvalidInputError, OutOfPagesError, UnsupportedError
from attnmux.integrations.transformers import PagedModel, Sampled, media
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, on_gpu, random_tokens, tiny
from tests.integrations.transformers.vision_models import (
    IMAGE,
    PICTURE_TOKENS,
    VIDEO,
    VISION_END,
    VISION_START,
    prompt_with,
    three_prompts,
    tiny_vision_model,
    vision_logits,
)

FAMILIES = ["gemma3", "qwen3_vl", "llava"]
INSIDE_THE_PICTURE = 6  # of the second of `three_prompts`


class Reader:
    """A model on pages, and its unattached twin that checks every step."""

    def __init__(self, family, **options):
        self.reference = tiny_vision_model(family)
        options = {"max_tokens": 512, "tokens_per_block": 4, "enable_block_reuse": True, **options}
        self.paged = PagedModel(copy.deepcopy(self.reference), **options)

    def admit(self, request, prompt):
        return self.paged.admit(request, prompt.tokens, media=prompt.media)

    def feed(self, request, prompt, start, end=None):
        logits = self.paged.step({request: prompt.tokens[start:end]}, all_logits=True)
        assert_logits(logits, vision_logits(self.reference, prompt.tokens, prompt.media)[start:end])

    def read(self, request, prompt):
        """Gives the number of tokens that were reused."""
        num_cached = self.admit(request, prompt)
        self.feed(request, prompt, num_cached)
        return num_cached


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_5_vl", "qwen3_5", "gemma4"])
def test_life_cycle(family):
    prompts = three_prompts(family)
    check_life_cycle(tiny_vision_model(family), prompts=prompts, logits_of=vision_logits, cut=INSIDE_THE_PICTURE)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_after_a_picture_replays_graphs(family, graphs_on_cpu):
    assert check_life_cycle(tiny_vision_model(family), prompts=three_prompts(family), logits_of=vision_logits) is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_life_cycle_in_bfloat16(family):
    model, reference = on_gpu(tiny_vision_model(family, head_dim=128))
    prompts = three_prompts(family)
    assert check_life_cycle(model, reference, prompts=prompts, logits_of=vision_logits, cut=INSIDE_THE_PICTURE) is None


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chunk_size", [1, 4, 15])
def test_chunks_may_end_anywhere_and_their_pages_are_reused(family, chunk_size):
    reader = Reader(family)
    prompt = three_prompts(family)[0]
    reader.admit("chunked", prompt)
    for start in range(0, len(prompt.tokens), chunk_size):
        reader.feed("chunked", prompt, start, start + chunk_size)
    assert reader.read("again", prompt) == 32
    reader.paged.cache.check_integrity()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fork_and_a_swap_in_the_middle_of_a_picture(family):
    reader = Reader(family)
    prompt = three_prompts(family)[1]
    reader.admit("parent", prompt)
    reader.feed("parent", prompt, 0, INSIDE_THE_PICTURE)
    reader.paged.fork("parent", "child")
    reader.paged.swap_out("child")
    reader.feed("parent", prompt, INSIDE_THE_PICTURE)
    reader.paged.swap_in("child")
    reader.feed("child", prompt, INSIDE_THE_PICTURE)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
@pytest.mark.parametrize("fork_at", [0, 2, INSIDE_THE_PICTURE])
def test_a_fork_that_finishes_the_prompt_never_passes_its_picture_off_as_text(family, fork_at):
    reader = Reader(family)
    prompt = three_prompts(family)[1]
    reader.admit("parent", prompt)
    if fork_at:
        reader.feed("parent", prompt, 0, fork_at)
    reader.paged.fork("parent", "child")
    reader.feed("child", prompt, fork_at)
    assert reader.read("placeholders alone", prompt._replace(media=None)) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_pages_are_reused_up_to_the_first_picture_that_differs(family):
    reader = Reader(family)

    def prompt(first_picture, second_picture):
        return prompt_with(family, random_tokens(4), first_picture, random_tokens(5, 1), second_picture, [7] * 6)

    assert reader.read("original", prompt(1, 2)) == 0
    assert reader.read("same", prompt(1, 2)) == 36
    assert reader.read("other second", prompt(1, 3)) == 20
    assert reader.read("other first", prompt(3, 2)) == 4
    assert reader.read("placeholders alone", prompt(1, 2)._replace(media=None)) == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_may_begin_and_end_with_its_picture(family):
    reader = Reader(family)
    framed = prompt_with(family, 1)
    tensors = {name: value[:, 1:-1] if name.endswith("type_ids") else value for name, value in framed.media.items()}
    prompt = framed._replace(tokens=[IMAGE] * PICTURE_TOKENS, media=tensors)
    reader.admit(0, prompt)
    reader.feed(0, prompt, 0, 2)
    reader.feed(0, prompt, 2)
    reader.feed(0, prompt._replace(tokens=[*prompt.tokens, 5, 6]), PICTURE_TOKENS)


def test_the_processors_whole_output_is_taken_even_for_plain_text():
    reader = Reader("gemma3")
    prompt = three_prompts("gemma3")[2]
    ids = torch.tensor([prompt.tokens])
    tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    reader.paged.admit(0, prompt.tokens, media=tensors)
    reader.feed(0, prompt, 0)
    assert reader.read(1, prompt) == 4


def test_the_frames_of_a_video_keep_their_positions_in_bfloat16():
    model = tiny_vision_model("qwen2_5_vl").bfloat16()
    num_frames = 40
    tokens = [5, VISION_START, *[VIDEO] * num_frames, VISION_END, 6]
    ids = torch.tensor([tokens])
    tensors = {
        "pixel_values_videos": torch.ones(4 * num_frames, 12),
        "video_grid_thw": torch.tensor([[num_frames, 2, 2]]),
        "second_per_grid_ts": torch.tensor([2.3]),
        "mm_token_type_ids": 2 * (ids == VIDEO).long(),
    }
    positions = []
    model.get_decoder().rotary_emb.register_forward_pre_hook(lambda module, args: positions.append(args[1]))
    model(ids, **tensors)
    with PagedModel(model, max_tokens=64) as paged:
        paged.admit(0, tokens, media=tensors)
        paged.step({0: tokens})
    assert positions[-1].tolist() == positions[0].tolist()


def test_a_step_that_fails_inside_a_picture_changes_nothing():
    reader = Reader("gemma3", max_tokens=32)
    prompt = three_prompts("gemma3")[1]
    reader.admit(0, prompt)
    reader.feed(0, prompt, 0, 4)
    with pytest.raises(OutOfPagesError):
        reader.paged.step({0: prompt.tokens[4:6], 1: random_tokens(30)})
    with pytest.raises(InvalidInputError, match=r"prompt|announced"):
        reader.paged.step({0: [1, 2]})
    reader.feed(0, prompt, 4)


@pytest.mark.parametrize("given", [0, INSIDE_THE_PICTURE])
def test_can_step_counts_the_whole_of_a_picture_that_a_chunk_cuts(given):
    reader = Reader("gemma3", max_tokens=16)
    prompt = three_prompts("gemma3")[1]
    reader.admit(0, prompt)
    if given:
        reader.feed(0, prompt, 0, given)
    rows = {0: prompt.tokens[given : given + 4], 1: random_tokens(5)}
    assert not reader.paged.cache.can_step([0, 1], [4, 5])
    with pytest.raises(OutOfPagesError):
        reader.paged.step(rows)
    assert reader.paged.cache.can_step([0, 1], [4, 4])
    reader.paged.step({**rows, 1: random_tokens(4)})


def test_tokens_are_compared_with_the_prompt_without_a_prefix_cache():
    reader = Reader("llava", enable_block_reuse=False)
    prompt = three_prompts("llava")[1]
    reader.admit(0, prompt)
    with pytest.raises(InvalidInputError, match="must go on with the prompt"):
        reader.paged.step({0: prompt.tokens[1:]})
    reader.feed(0, prompt, 0)


def test_a_rewind_stops_at_the_last_picture():
    reader = Reader("qwen3_vl")
    prompt = three_prompts("qwen3_vl")[1]
    reader.read(0, prompt)
    with pytest.raises(InvalidInputError, match="before the end of its media, at token 12"):
        reader.paged.rewind(0, 9)
    reader.paged.rewind(0, 8)
    reader.feed(0, prompt._replace(tokens=prompt.tokens[:12] + random_tokens(8, 9)), 12)


def test_the_cache_itself_is_rewound_between_two_pictures():
    reader = Reader("gemma3")
    prompt = three_prompts("gemma3")[0]  # Its first picture has the tokens from 4 up to 13.
    reader.admit(0, prompt)
    reader.feed(0, prompt, 0, 6)
    reader.feed(0, prompt, 6, 16)
    reader.paged.cache.rewind(0, 8)
    with pytest.raises(InvalidInputError, match="cut the bidirectional span"):
        reader.feed(0, prompt, 8, 16)
    reader.paged.cache.rewind(0, 4)
    reader.feed(0, prompt, 4, 7)
    reader.feed(0, prompt, 7)


def test_a_pool_for_windows_keeps_what_an_unfinished_span_still_sees():
    reader = Reader("gemma3", max_window_tokens=128)
    prompt = three_prompts("gemma3")[0]
    reader.admit(0, prompt)
    for start in range(0, len(prompt.tokens), 6):
        reader.feed(0, prompt, start, start + 6)


def test_the_features_are_let_go_once_they_are_cached(monkeypatch):
    references = []
    read = media.read_media_prompt

    def spy(*arguments):
        prompt = read(*arguments)
        references.append(weakref.ref(prompt))
        return prompt

    monkeypatch.setattr(media, "read_media_prompt", spy)
    reader = Reader("llava")
    for request in ("computed", "reused"):
        reader.read(request, three_prompts("llava")[1])
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors["pixel_values"], "must be a dict"),
        (lambda tensors: {"pixels": tensors["pixel_values"]}, "'pixels'.* changes no token"),
        (lambda tensors: {"pixel_values": tensors["pixel_values"].repeat(2, 1, 1, 1)}, "do not fit the model"),
        (lambda tensors: {**tensors, "input_ids": torch.tensor([[1, 2]])}, "differ from token_ids"),
        (lambda tensors: {**tensors, "attention_mask": torch.tensor([[0, 1]])}, "padding"),
        (lambda tensors: {**tensors, "position_ids": torch.tensor([[0, 1]])}, "must not have position_ids"),
    ],
)
def test_wrong_media_start_no_request(change, message):
    reader = Reader("llava")
    prompt = three_prompts("llava")[1]
    with pytest.raises(InvalidInputError, match=message):
        reader.paged.admit(0, prompt.tokens, media=change(prompt.media))
    assert reader.read(0, prompt) == 0


def test_admitting_a_request_twice_leaves_the_first():
    reader = Reader("llava")
    first, second, _ = three_prompts("llava")
    reader.admit(0, first)
    with pytest.raises(InvalidInputError, match="already"):
        reader.admit(0, second)
    reader.feed(0, first, 0)


def test_a_text_model_takes_no_media():
    with PagedModel(tiny("llama"), max_tokens=64) as paged, pytest.raises(InvalidInputError, match="reads only text"):
        paged.admit(0, [1, 2], media={"pixel_values": torch.zeros(1, 3, 6, 6)})


def test_requests_that_arrive_together_compute_a_picture_once():
    reader = Reader("gemma3")
    prompt = three_prompts("gemma3")[1]
    for request in (0, 1):
        reader.admit(request, prompt)
    assert reader.paged.catch_up([0, 1]) == {0: 0}
    reader.feed(0, prompt, 0, INSIDE_THE_PICTURE)
    assert reader.paged.catch_up([0, 1]) == {0: INSIDE_THE_PICTURE}
    reader.feed(0, prompt, INSIDE_THE_PICTURE)
    assert reader.paged.catch_up([1]) == {1: 16}
    reader.feed(1, prompt, 16)


def test_equal_token_ids_with_different_pictures_in_one_step():
    reader = Reader("llava")
    prompts = [prompt_with("llava", [3], seed, random_tokens(5)) for seed in (1, 2)]
    for request, prompt in enumerate(prompts):
        reader.admit(request, prompt)
    logits = reader.paged.step({request: prompt.tokens for request, prompt in enumerate(prompts)})
    assert_logits(logits, torch.stack([vision_logits(reader.reference, *prompt)[-1] for prompt in prompts]))


def test_sampled_tokens_beside_a_chunk_that_ends_inside_a_picture():
    reader = Reader("gemma3")
    _, picture, text = three_prompts("gemma3")
    reader.read("text", text)
    reader.admit("picture", picture)
    rows = {"picture": picture.tokens[:INSIDE_THE_PICTURE], "text": Sampled(1)}
    logits = reader.paged.step(rows, sampled=torch.tensor([4, 9]))
    assert_logits(logits[0], vision_logits(reader.reference, *picture)[INSIDE_THE_PICTURE - 1])
    assert_logits(logits[1], vision_logits(reader.reference, [*text.tokens, 9], None)[-1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda keywords: {"cross_attention_states": torch.ones(2, 5, 8)}, "takes cross_attention_states"),
        (lambda keywords: {"attention_mask": torch.ones(1, 1, 20, 20)}, "dense attention mask"),
        (lambda keywords: {"attention_mask": keywords["attention_mask"]["sliding_attention"]}, "mask is not that of"),
        (lambda keywords: {"position_ids": 2 * torch.arange(20)[None]}, "consecutive positions"),
    ],
)
def test_media_that_steps_could_not_repeat_are_refused(edit, message):
    model = tiny_vision_model("gemma3")
    prompt = three_prompts("gemma3")[1]
    saw_picture = []

    def hand_down(module, args, keywords):
        return args, (keywords | edit(keywords) if saw_picture else keywords)

    model.model.vision_tower.register_forward_hook(lambda *_: saw_picture.append(True))
    model.get_decoder().register_forward_pre_hook(hand_down, with_kwargs=True)
    with PagedModel(model, max_tokens=64) as paged:
        with pytest.raises(UnsupportedError, match=message):
            paged.admit(0, prompt.tokens, media=prompt.media)
        assert 0 not in paged.cache
