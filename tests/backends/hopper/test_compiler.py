"""HOPPER's CUDA source compiles well, without a GPU, and agrees with the host about the data between them."""

import ctypes
import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")

import attnmux
from attnmux.backends import hopper
from attnmux.backends.hopper import compiler, layout
from attnmux.backends.hopper.variant import HEAD_SIZES, Scheduler, Variant

PLAIN = Variant(torch.bfloat16, 64, 64)
VARIANTS = [
    Variant(dtype, *sizes, fp8_cache, custom_mask, soft_cap, page_mask)
    for dtype, sizes in itertools.product((torch.bfloat16, torch.float16), HEAD_SIZES)
    for fp8_cache, custom_mask, soft_cap, page_mask in itertools.product((False, True), repeat=4)
    if not (fp8_cache and sizes == (192, 128))  # HOPPER refuses that,
    if not (custom_mask and page_mask)  # and a call with a custom mask is dense.
]


def log_of_a_timely_compilation(program):
    """Fails unless the program can be compiled within 5 s.

    Busy neighbours on a shared machine stretch even a thread's own CPU time, and nothing shortens it. So the fastest
    of a few tries is what the compilation costs.
    """
    seconds = []
    for _ in range(5):
        began = time.thread_time()
        log = compiler.compile_program(program).log
        seconds.append(time.thread_time() - began)
        if seconds[-1] < 5:
            return log
    pytest.fail(f"every compilation of {program} took over 5 s: {seconds}")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, vars(variant).values())))
def test_a_variant_compiles_soon_with_no_spill_and_no_serialised_product(variant):
    log = log_of_a_timely_compilation(variant)
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log
    assert not re.search("serializ|Performance Loss|setmaxnreg|warning", log), log


def test_the_scheduler_compiles_soon_and_fits_the_shared_memory_that_needs_no_request():
    log = log_of_a_timely_compilation(Scheduler())
    assert int(re.search(r"(\d+) bytes smem", log)[1]) <= 48 * 1024 and "warning" not in log, log


@pytest.fixture
def appended(monkeypatch):
    """Compiles the kernel with more source after it."""

    def compile_with(text, program=PLAIN):
        sources = dict(compiler._sources())
        sources[f"{program.name}.cu".encode()] += text.encode()
        monkeypatch.setattr(compiler, "_sources", lambda: tuple(sources.items()))
        return compiler.compile_program(program)

    return compile_with


@pytest.mark.parametrize(
    ("program", "structures", "classes"),
    [
        (PLAIN, {"Item": layout.ITEM, "Query": layout.QUERY}, [layout.Source, layout.QuerySource, layout.Arguments]),
        (Scheduler(), {"Segment": layout.SEGMENT}, [layout.WorkList, layout.Job]),
    ],
)
def test_the_host_and_the_kernels_lay_the_structures_out_alike(appended, program, structures, classes):
    offsets = {name: {field: offset for field, (_, offset) in each.fields.items()} for name, each in structures.items()}
    sizes = {name: each.itemsize for name, each in structures.items()}
    for each in classes:
        offsets[each.__name__] = {field: getattr(each, field).offset for field, _ in each._fields_}
        sizes[each.__name__] = ctypes.sizeof(each)
    claims = [f"sizeof({name}) == {size}" for name, size in sizes.items()]
    claims += [f"__INTADDR__(&(({name} *)0)->{f}) == {at}" for name in offsets for f, at in offsets[name].items()]
    assert appended("".join(f"static_assert({claim});\n" for claim in claims), program).cubin


def test_a_compiler_error_is_reported_with_its_log(appended):
    with pytest.raises(attnmux.BackendUnavailableError, match="the moon is square"):
        appended('static_assert(false, "the moon is square");')


def test_an_nvrtc_that_cannot_compile_counts_as_missing(monkeypatch):
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, 99_000))
    assert not hopper._missing_software.__wrapped__()
    monkeypatch.setattr(compiler, "_ARCHITECTURE", "--gpu-architecture=sm_1")
    (reason,) = hopper._missing_software.__wrapped__()
    assert "could not compile an empty kernel" in reason


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def compilations(self, monkeypatch, tmp_path):
        self.compiled = []
        monkeypatch.setenv("ATTNMUX_CACHE_DIR", str(tmp_path / "kernels"))
        monkeypatch.setattr(compiler, "compile_program", self.compile)

    def compile(self, variant):
        self.compiled.append(variant)
        return compiler.Compiled(repr(variant).encode() * 10_000, "")

    def test_each_variant_is_compiled_once(self):
        cubins = [compiler.cubin_of(variant) for variant in VARIANTS * 2]
        assert self.compiled == VARIANTS and len(set(cubins)) == len(VARIANTS)

    def test_a_changed_source_is_compiled_again(self, monkeypatch):
        compiler.cubin_of(PLAIN)
        monkeypatch.setattr(compiler, "_sources", lambda: ((b"attend.cu", b""),))
        compiler.cubin_of(PLAIN)
        assert len(self.compiled) == 2

    @pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
    def test_a_damaged_file_is_replaced(self, damage):
        cubin, path = compiler.cubin_of(PLAIN), compiler.cache_path(PLAIN)
        path.write_bytes(damage(path.read_bytes()))
        assert [compiler.cubin_of(PLAIN) for _ in range(2)] == [cubin] * 2 and len(self.compiled) == 2

    def test_ranks_that_start_together_each_get_the_whole_kernel(self):
        with ThreadPoolExecutor(8) as ranks:
            cubins = set(ranks.map(compiler.cubin_of, [PLAIN] * 64))
        path = compiler.cache_path(PLAIN)
        assert cubins == {self.compile(PLAIN).cubin} and list(path.parent.iterdir()) == [path]

    def test_a_folder_that_cannot_be_written_costs_only_a_warning(self, tmp_path, caplog):
        (tmp_path / "kernels").touch()
        assert compiler.cubin_of(PLAIN) and "ATTNMUX_CACHE_DIR" in caplog.text
