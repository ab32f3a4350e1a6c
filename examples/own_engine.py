"""attnmux inside an engine that keeps its own block manager, block table and CUDA graphs.

The engine warms up before it has a cache, captures a graph for each of a few numbers of tokens, and then describes each
batch to attnmux in one call. On a CPU the padded steps run eagerly.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from attnmux import AttentionMetadata, KVCacheManager, KVCacheParams, create_attention
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE = 8, 2, 128
PAGES, PAGE_SIZE, PAGES_PER_REQUEST = 32, 16, 8
MAX_REQUESTS = 4
GRAPH_SIZES = (4, 64)  # in tokens


@dataclass
class Request:
    table_row: int
    num_cached: int = 0
    pages: list[int] = field(default_factory=list)


class BlockManager:
    """The engine's own allocator. Each request has a row in one block table on the device."""

    def __init__(self) -> None:
        self.table = torch.zeros(MAX_REQUESTS, PAGES_PER_REQUEST, dtype=torch.int32, device=DEVICE)
        self._free_rows = list(range(MAX_REQUESTS))
        self._free_pages = list(range(PAGES))

    def admit(self) -> Request:
        return Request(table_row=self._free_rows.pop())

    def make_room(self, request: Request, new_tokens: int) -> None:
        while len(request.pages) * PAGE_SIZE < request.num_cached + new_tokens:
            page = self._free_pages.pop()
            self.table[request.table_row, len(request.pages)].fill_(page)
            request.pages.append(page)

    def free(self, request: Request) -> None:
        self._free_rows.append(request.table_row)
        self._free_pages += request.pages


@dataclass
class Graph:
    metadata: AttentionMetadata
    replay: Callable[[], object]


class Engine:
    """Its model is one attention layer, which reads `qkv` and fills `out`."""

    def __init__(self) -> None:
        most_tokens = GRAPH_SIZES[-1]
        self.blocks = BlockManager()
        self.layer = create_attention("AUTO", 0, HEADS, SIZE, KV_HEADS)
        self.qkv = torch.zeros(most_tokens, HEADS + 2 * KV_HEADS, SIZE, device=DEVICE, dtype=DTYPE)
        self.out = self.qkv.new_zeros(most_tokens, HEADS * SIZE)

        # An engine sizes its cache by the memory that its largest step leaves free, so that step runs without one.
        metadata = AttentionMetadata(max_num_requests=MAX_REQUESTS, max_num_tokens=most_tokens)
        metadata.prepare([most_tokens])
        self.run_model(metadata)

        keys, values = torch.zeros(2, PAGES, PAGE_SIZE, KV_HEADS, SIZE, device=DEVICE, dtype=DTYPE)
        metadata.kv_cache_manager = KVCacheManager.from_buffers([keys], [values])  # Nothing is copied.
        self.graphs = {size: self.capture(metadata, size) for size in GRAPH_SIZES}

    def run_model(self, metadata: AttentionMetadata) -> None:
        num_tokens = metadata.max_num_tokens
        self.layer.forward(self.qkv[:num_tokens], None, None, metadata, output=self.out[:num_tokens])

    def capture(self, metadata: AttentionMetadata, num_tokens: int) -> Graph:
        graph_metadata = metadata.create_cuda_graph_metadata(MAX_REQUESTS, max_num_tokens=num_tokens)
        self.run_model(graph_metadata)  # This plans and compiles. The step is all padding, so nothing is written.
        if DEVICE == "cpu":
            return Graph(graph_metadata, lambda: self.run_model(graph_metadata))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run_model(graph_metadata)
        return Graph(graph_metadata, graph.replay)

    def step(self, requests: list[Request], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Runs any mix of prompts, chunks and decode rows, and returns each row's output."""
        seq_lens = [len(each) for each in inputs]
        num_tokens = sum(seq_lens)
        for request, new_tokens in zip(requests, seq_lens, strict=True):
            self.blocks.make_room(request, new_tokens)

        graph = self.graphs[min(size for size in GRAPH_SIZES if size >= num_tokens)]
        params = KVCacheParams(
            num_cached_tokens_per_seq=[request.num_cached for request in requests],
            block_ids_per_seq=self.blocks.table,
            table_rows=[request.table_row for request in requests],
        )
        graph.metadata.prepare(seq_lens, kv_cache_params=params)  # It gets the real rows, and pads them itself.
        self.qkv[:num_tokens] = torch.cat(inputs)
        graph.replay()

        for request, new_tokens in zip(requests, seq_lens, strict=True):
            request.num_cached += new_tokens
        return list(self.out[:num_tokens].clone().split(seq_lens))


def main() -> None:
    engine = Engine()
    schedule = [{"a": 40, "b": 9}, {"a": 30, "b": 1}, {"a": 1, "b": 1}, {"c": 50, "a": 1}, {"a": 1, "c": 1}]
    requests: dict[str, Request] = {}
    history: dict[str, torch.Tensor] = {}  # only for the check
    worst = 0.0
    for batch in schedule:
        for name in requests.keys() - batch.keys():
            engine.blocks.free(requests.pop(name))
        for name in batch.keys() - requests.keys():
            requests[name] = engine.blocks.admit()
            history[name] = engine.qkv[:0]
        inputs = [torch.randn_like(engine.qkv[:count]) for count in batch.values()]
        outputs = engine.step([requests[name] for name in batch], inputs)

        for name, new, out in zip(batch, inputs, outputs, strict=True):
            history[name] = torch.cat([history[name], new])
            q, k, v = history[name].split([HEADS, KV_HEADS, KV_HEADS], 1)
            expected, _ = reference_attention(q[-len(new) :], k, v)
            worst = max(worst, relative_error(out, expected))
    print(f"error against the oracle: {worst:.1e}")
    assert worst < TOLERANCES[DTYPE]


if __name__ == "__main__":
    main()
