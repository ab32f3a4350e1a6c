"""The options of a `PagedModel`, and which of them go with each other and with a model."""

from typing import Any, NamedTuple

from attnmux import AttentionBackend, KvCacheConfig, Mapping, QuantConfig, StarAttention
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment


class Options(NamedTuple):
    """The arguments of a `PagedModel`, each checked by itself."""

    backend: type[AttentionBackend]
    layer_options: dict[str, Any]
    cache_config: KvCacheConfig
    tokens_per_block: int
    max_encoder_tokens: int
    mapping: Mapping | None
    cuda_graphs: bool
    max_graph_tokens: int

    @property
    def is_star(self) -> bool:
        """Whether contexts follow Star's rule."""
        return issubclass(self.backend, StarAttention)

    @property
    def is_sparse(self) -> bool:
        """Whether the layers choose which pages to read."""
        return "sparse" in self.layer_options

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a request's results must not depend on the other requests."""
        return bool(self.layer_options.get("batch_invariant"))

    @property
    def spans_ranks(self) -> bool:
        """Whether several ranks share each context, under Star's rule or exactly."""
        return self.mapping is not None and self.mapping.cp_size > 1


def check_options(options: Options, model: Any, attachment: Attachment) -> None:
    """Raises `UnsupportedError` or `InvalidInputError` unless the options go together, and with this model."""
    name = type(model).__name__
    config = options.cache_config
    _check_mapping(options, model, attachment)
    _check_quant_config(options.layer_options.get("quant_config"), model, attachment)
    if model.config.is_encoder_decoder and (options.is_star or config.enable_block_reuse):
        raise UnsupportedError(f"{name} is an encoder-decoder, which takes neither STAR nor enable_block_reuse")
    if config.enable_block_reuse and attachment.rope_follows_length:
        raise UnsupportedError(f"enable_block_reuse: {name} rotates a prefix according to the whole prompt's length")
    if config.max_window_tokens is not None and not any(site.mask.window for site in attachment.sites.decoder):
        raise InvalidInputError(f"max_window_tokens needs windowed layers, and {name} has none")
    if options.is_sparse:
        _check_sparse(options, model, attachment)


def check_takes_trees(options: Options, model: Any, attachment: Attachment, largest: int) -> None:
    """Raises `UnsupportedError` or `InvalidInputError` unless a step can have a tree of `largest` tokens."""
    name = type(model).__name__
    if options.spans_ranks:
        raise UnsupportedError("trees: a context that is split across ranks takes no custom mask")
    if attachment.mixers:
        raise UnsupportedError(f"trees: {name} has a recurrent state, which follows one chain of tokens")
    if attachment.sites.is_indexed:
        raise UnsupportedError(f"trees: the indexer of {name} would pick keys of other branches")
    if any(hasattr(site.module, "has_relative_attention_bias") for site in attachment.sites.decoder):
        raise UnsupportedError(f"trees: the attention bias of {name} goes by a token's index, not by its depth")
    if attachment.sites.has_local_layers and largest > 1 + options.cache_config.max_rewind_tokens:
        raise InvalidInputError(
            f"with windows or chunks, a tree of {largest} tokens needs max_draft_tokens={largest - 1} or more"
        )


def check_takes_rows_beside_trees(options: Options) -> None:
    """Raises `UnsupportedError` unless a step with trees can also have rows that are none."""
    if options.is_sparse and options.is_batch_invariant:
        raise UnsupportedError(
            "trees: their mask makes the step's other rows dense, which batch_invariant rules out for sparse layers; "
            "give those rows a step of their own"
        )


def _check_mapping(options: Options, model: Any, attachment: Attachment) -> None:
    name = type(model).__name__
    mapping = options.mapping or Mapping()
    if mapping.tp_size > 1:
        raise UnsupportedError(f"PagedModel does not shard weights, got mapping.tp_size={mapping.tp_size}")
    if options.is_star != (mapping.star is not None):
        raise InvalidInputError(
            f'backend="STAR" and a mapping with Star\'s cp_config need each other, got {options.mapping!r}'
        )
    if options.is_star and attachment.mixers:
        raise UnsupportedError(f"STAR cannot cut the contexts of {name}: its recurrent layers see every token")
    if (options.is_star or options.spans_ranks) and attachment.sites.is_indexed:
        raise UnsupportedError(f"the contexts of {name} cannot be cut or split: its indexer scores every key")
    if not mapping.is_exact or not options.spans_ranks:
        return
    if attachment.mixers or model.config.is_encoder_decoder:
        raise UnsupportedError(f"exact context parallelism takes no recurrent layers and no encoder, which {name} has")
    if options.cache_config.enable_block_reuse:
        raise UnsupportedError("enable_block_reuse: a context that is split across ranks is not reused")


def _check_sparse(options: Options, model: Any, attachment: Attachment) -> None:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise UnsupportedError(f"sparse: {name} is an encoder-decoder, whose attention stays dense")
    if attachment.sites.is_indexed:
        raise UnsupportedError(f"sparse: the indexer of {name} picks its keys already")
    if attachment.sites.is_latent:
        raise UnsupportedError(f"sparse: {name} caches latents, and a page's summary is made from its keys")
    if all(site.mask.window or site.mask.chunk for site in attachment.sites.decoder):
        raise UnsupportedError(f"sparse: only layers that see the whole context choose pages, and {name} has none")
    if options.spans_ranks and not options.is_star:
        raise UnsupportedError("sparse: across ranks it goes with STAR, and not with exact context parallelism")


def _check_quant_config(given: object, model: Any, attachment: Attachment) -> None:
    if given is None or isinstance(given, QuantConfig):
        return
    if not isinstance(given, list | tuple) or not all(isinstance(each, QuantConfig) for each in given):
        raise InvalidInputError(
            f"quant_config must be a QuantConfig, or a list with one for each layer; got {given!r:.80}"
        )
    if model.config.is_encoder_decoder:
        raise UnsupportedError("quant_config: an encoder-decoder takes one for all its layers")
    num_layers = len(attachment.sites.decoder)
    if len(given) != num_layers or len({each.kv_cache_quant_algo for each in given}) != 1:
        raise InvalidInputError(
            f"quant_config must list {num_layers} configurations of one algorithm, got {given!r:.200}"
        )
