"""The names of metadata objects in compiled code."""

from typing import TYPE_CHECKING

from attnmux.handles import Handles

if TYPE_CHECKING:
    from attnmux.metadata.metadata import AttentionMetadata

METADATA_HANDLES: "Handles[AttentionMetadata]" = Handles()
