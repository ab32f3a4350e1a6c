"""Taking exported requests out of a process: into a safetensors file, or to another rank."""

from attnmux.saving.files import open_states, save_states
from attnmux.saving.manifest import SavedStates, StateFileError
from attnmux.saving.ranks import receive_states, send_states

__all__ = ["SavedStates", "StateFileError", "open_states", "receive_states", "save_states", "send_states"]
