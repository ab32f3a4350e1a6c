"""The attention layer of an LLM inference engine, without the engine."""

from attnmux.backends.auto import AutoAttention
from attnmux.backends.flashinfer import FlashInferAttention
from attnmux.backends.hopper import HopperAttention
from attnmux.backends.registry import available_backends, create_attention, get_attention_backend, register_backend
from attnmux.backends.star import StarAttention
from attnmux.backends.triton import TritonAttention
from attnmux.backends.vanilla import VanillaAttention
from attnmux.configs.layer import (
    AttentionInputType,
    CustomAttentionMask,
    MLAParams,
    PositionalEmbeddingParams,
    PositionEmbeddingType,
    PredefinedAttentionMask,
    QuantAlgo,
    QuantConfig,
)
from attnmux.configs.rope import RopeParams, RotaryScalingType
from attnmux.configs.sparse import SparseParams
from attnmux.errors import (
    AttnmuxError,
    BackendUnavailableError,
    InvalidInputError,
    OutOfPagesError,
    UnknownBackendError,
    UnsupportedError,
)
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.indexer import select_keys
from attnmux.forward.sparse_stats import KeysRead, keys_read
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.request_state import RequestState
from attnmux.kvcache.states import Checkpoint
from attnmux.kvcache.stats import CacheStats
from attnmux.metadata.batch import KVCacheParams
from attnmux.metadata.graphs import DecodeGraphs, StepGraphs
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import PlanParams
from attnmux.metadata.state_slots import StateSlots
from attnmux.ops.batches import pack_padded, tree_mask, tree_positions, unpack_padded
from attnmux.ops.merge import merge_states
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import star_partition
from attnmux.saving import SavedStates, StateFileError, open_states, receive_states, save_states, send_states

__version__ = "0.1.0"

StarAttentionMetadata = AttentionMetadata

__all__ = [
    "AttentionBackend",
    "AttentionInputType",
    "AttentionMetadata",
    "AttnmuxError",
    "AutoAttention",
    "BackendUnavailableError",
    "CacheStats",
    "CacheType",
    "Checkpoint",
    "CustomAttentionMask",
    "DecodeGraphs",
    "FlashInferAttention",
    "HopperAttention",
    "InvalidInputError",
    "KVCacheManager",
    "KVCacheParams",
    "KeysRead",
    "KvCacheConfig",
    "MLAParams",
    "Mapping",
    "OutOfPagesError",
    "PlanParams",
    "PositionEmbeddingType",
    "PositionalEmbeddingParams",
    "PredefinedAttentionMask",
    "QuantAlgo",
    "QuantConfig",
    "RequestState",
    "RopeParams",
    "RotaryScalingType",
    "SavedStates",
    "SparseParams",
    "StarAttention",
    "StarAttentionMetadata",
    "StateFileError",
    "StateSlots",
    "StepGraphs",
    "TritonAttention",
    "UnknownBackendError",
    "UnsupportedError",
    "VanillaAttention",
    "available_backends",
    "create_attention",
    "get_attention_backend",
    "keys_read",
    "merge_states",
    "open_states",
    "pack_padded",
    "receive_states",
    "register_backend",
    "save_states",
    "select_keys",
    "send_states",
    "star_partition",
    "tree_mask",
    "tree_positions",
    "unpack_padded",
]
