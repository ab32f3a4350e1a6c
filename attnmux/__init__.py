"""The attention layer of an LLM inference engine, without the engine."""

from attnmux.errors import (
    AttnmuxError,
    BackendUnavailableError,
    InvalidInputError,
    OutOfPagesError,
    UnknownBackendError,
    UnsupportedError,
)
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.mapping import Mapping, star_partition
from attnmux.metadata.config import (
    AttentionInputType,
    CustomAttentionMask,
    MLAParams,
    PositionalEmbeddingParams,
    PositionEmbeddingType,
    PredefinedAttentionMask,
    QuantAlgo,
    QuantConfig,
)
from attnmux.metadata.rope import RopeParams, RotaryScalingType

__version__ = "0.1.0"
