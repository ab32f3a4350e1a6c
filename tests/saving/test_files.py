"""State files: what goes in comes out, whatever is wrong with one is named, and a save is all or nothing."""

import json
import os
import pickle
import resource
import signal
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.multiprocessing as mp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import attnmux
from attnmux import InvalidInputError, RequestState, StateFileError, open_states, save_states
from attnmux.kvcache import request_state
from attnmux.saving.manifest import MAX_MANIFEST_BYTES
from tests.helpers import make_cache
from tests.saving.requests import LENGTH, check_continues, computed_cache, new_cache, run

VERSION_1 = Path(__file__).parent.parent / "data" / "state-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "state.safetensors"
    save_states(path, {"request": computed_cache().export(0)}, {"answer": 42})
    return path


def rewrite(path, manifest=None, tensors=None, **metadata):
    """Edits a file through the library. A new manifest gets the checksum that fits it."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    if manifest is not None:
        metadata["manifest"] = manifest(metadata["manifest"])
        checksum = f"{zlib.crc32(metadata['manifest'].encode()):08x}"
        metadata["checksums"] = json.dumps(json.loads(metadata["checksums"]) | {"manifest": checksum})
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored if tensors is None else tensors(stored), path, metadata)


def contents(state):
    return {name: state.read(name, 0, spec.shape[0]).view(torch.uint8).tolist() for name, spec in state.specs.items()}


def assert_refused(path, message):
    with pytest.raises(StateFileError, match=message), open_states(path):
        pytest.fail("the file was opened")


def test_a_file_of_version_1_opens():
    """Never write this file again: it stands for those that users have kept."""
    with open_states(VERSION_1) as saved:
        assert saved.notes == {"answer": 42}
        check_continues(saved.states["request"])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_request_goes_on_from_its_file(path, lazy, monkeypatch):
    monkeypatch.setattr(request_state, "_PIECE_BYTES", 100)
    save_states(path, {"request": computed_cache().export(0, lazy=lazy)})
    with open_states(path) as saved:
        check_continues(saved.states["request"])
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8])
def test_several_states_of_any_dtype_keep_their_bits_and_the_library_reads_them(path, dtype):
    narrow = make_cache(size=3, kv_heads=1, dtype=dtype)
    narrow.add_dummy_requests([0], [5])
    narrow.get_buffers(0).view(torch.uint8).random_()
    narrow.admit(1, [1, 2])
    states = {"narrow": narrow.export(0), "empty": narrow.export(1), "wide": computed_cache().export(0)}
    save_states(path, states)
    with open_states(path) as saved:
        for name, state in states.items():
            assert saved.states[name].description == state.description
            assert contents(saved.states[name]) == contents(state)
    by_library = {name: tensor.view(torch.uint8).tolist() for name, tensor in load_file(path).items()}
    assert by_library == {f"{name}/{key}": rows for name in states for key, rows in contents(states[name]).items()}


def test_a_file_that_the_library_has_rewritten_opens(path):
    rewrite(path)
    with open_states(path) as saved:
        check_continues(saved.states["request"])


def test_a_file_that_is_cut_short_or_grows_is_refused(path):
    whole = path.read_bytes()
    for damaged in [whole[:length] for length in range(0, len(whole), 37)] + [whole[:-1], whole + b"\0"]:
        path.write_bytes(damaged)
        assert_refused(path, "truncated")


def test_a_flipped_bit_anywhere_is_refused(path):
    whole = path.read_bytes()
    for place in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 5
        path.write_bytes(damaged)
        assert_refused(path, "damaged|no attnmux states|format version")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": "2", "checksums": "of a new kind"}, "format version 2.*upgrade attnmux"),
        ({"version": "2", "tensors": lambda _: {"new": torch.zeros(1, dtype=torch.uint16)}}, "format version 2"),
        ({"tensors": lambda _: {"new": torch.zeros(1, dtype=torch.uint16)}}, "U16, which no state has"),
        ({"version": "one"}, "damaged: its format version"),
        ({"format": "pt"}, "holds no attnmux states"),
        ({"tensors": lambda tensors: tensors | {"more": torch.zeros(1)}}, "damaged: .* for more"),
        ({"tensors": lambda tensors: {name: -tensor for name, tensor in tensors.items()}}, "checksum of request/"),
        ({"manifest": lambda text: text.replace('"head_dim": 4', f'"head_dim": {2**30}')}, "but claims"),
        ({"manifest": lambda text: text.replace('"num_stored": 11', f'"num_stored": {10**30}')}, "num_stored"),
        ({"manifest": lambda text: text.replace("float32", "load")}, "no such dtype"),
        ({"manifest": lambda text: "[" * 100_000}, "does not describe valid states"),
        ({"manifest": lambda text: '{"states": [], "notes": 3}'}, "does not describe valid states"),
    ],
)
def test_a_newer_foreign_or_absurd_file_is_refused_with_its_cause(path, edit, message):
    rewrite(path, **edit)
    assert_refused(path, message)


@pytest.mark.parametrize("data", [(2**60).to_bytes(8, "little") + b"{}", pickle.dumps({"keys.0": [1.0]}), b"text"])
def test_other_files_are_refused(path, data):
    path.write_bytes(data)
    assert_refused(path, "no safetensors file")


def test_a_file_for_another_cache_changes_no_page(path):
    cache = new_cache(size=8)
    with open_states(path) as saved, pytest.raises(InvalidInputError, match="head_dim"):
        cache.load(0, saved.states["request"])
    assert 0 not in cache
    assert cache.stats().used_pages == 0


def test_an_open_file_outlives_its_name_but_not_its_block(path):
    with open_states(path) as saved:
        path.unlink()
        path.write_bytes(b"another file")
        check_continues(saved.states["request"])
    with pytest.raises(StateFileError, match="is closed"):
        new_cache().load(0, saved.states["request"])


def test_a_file_that_is_overwritten_after_its_check_changes_no_page(path):
    os.utime(path, (0, 0))  # File times are too coarse to tell two writes within one test apart.
    cache = new_cache()
    with open_states(path) as saved:
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
        with pytest.raises(StateFileError, match="overwritten while it was open"):
            cache.load(0, saved.states["request"])
    assert cache.stats().used_pages == 0


@pytest.mark.slow
def test_the_largest_notes_that_can_be_saved_can_be_opened(path):
    states = {"request": computed_cache().export(0)}
    notes = {"text": '"' * (MAX_MANIFEST_BYTES // 2 - 2000)}  # Each quote takes four bytes of the header.
    save_states(path, states, notes)
    with pytest.raises(InvalidInputError, match="bytes as JSON"):
        save_states(path, states, {"text": notes["text"] + " " * 4000})
    with open_states(path) as saved:
        assert saved.notes == notes


def test_a_save_that_fails_leaves_the_old_file(path):
    before = path.read_bytes()
    cache = computed_cache()
    stale = cache.export(0, lazy=True)
    run(cache, 0, LENGTH, LENGTH + 1)
    good = {"request": cache.export(0)}
    bad_states = [({"request": stale}, None), ({}, None), ({"a/b": stale}, None)]
    for states, notes in [*bad_states, (good, {"set": {1}}), (good, {"loss": float("nan")})]:
        with pytest.raises(InvalidInputError):
            save_states(path, states, notes)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.state\.safetensors, since its folder"):
        save_states(tmp_path / "absent" / "state.safetensors", {"request": computed_cache().export(0)})


def test_a_save_keeps_a_link_and_the_files_permissions(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    save_states(link, {"new": computed_cache().export(0)})
    assert path.stat().st_mode & 0o777 == 0o600
    with open_states(path) as saved:
        assert list(saved.states) == ["new"]


def _die_in_mid_save(_, path):
    state = computed_cache().export(0)

    def read(name, start, stop):
        if name == "values.1":
            os.kill(os.getpid(), signal.SIGKILL)
        return state.read(name, start, stop)

    save_states(path, {"other": RequestState(state.description, read)})


@pytest.mark.slow
def test_a_writer_that_is_killed_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    with pytest.raises(mp.ProcessExitedException, match="SIGKILL"):
        mp.spawn(_die_in_mid_save, (path,))
    assert path.read_bytes() == before


def _save_and_open_a_gib(_, path):
    cache = make_cache(size=128)
    cache.add_dummy_requests([0], [1])
    description = cache.export(0).description.model_copy(update={"num_tokens": 2**19, "num_stored": 2**19})
    state = attnmux.RequestState(description, lambda name, start, stop: torch.ones(stop - start, 2, 128))
    assert state.num_bytes == 2**30
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    save_states(path, {"large": state})
    with open_states(path):
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    path.unlink()
    assert grown * (1 if sys.platform == "darwin" else 1024) < 2**28


@pytest.mark.slow
def test_memory_stays_bounded(path):
    mp.spawn(_save_and_open_a_gib, (path,))
