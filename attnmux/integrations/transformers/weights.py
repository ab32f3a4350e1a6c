"""Noticing that a model's weights have changed, so that neither a cached prefix nor a CUDA graph outlives them.

Two things can change. A graph holds the weights' addresses, so it is stale once a tensor or a module is replaced. A
cached prefix depends on their values, so it is also stale after an edit in place, which raises a tensor's version.
Switching an adapter on or off counts as a replacement.
"""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from attnmux.integrations.transformers.adapters import AdapterSwitches
from attnmux.private_torch import own_buffers, own_children, own_parameters, tensor_version


class BufferName(NamedTuple):
    """A buffer, by the module that has it. The tensor under that name may change."""

    module: nn.Module
    name: str


class WeightWatch:
    """Counts the changes to a model's parameters and buffers, for all the `PagedModel`s that share the model.

    Args:
        model: The model.
        ignored: Buffers that the model updates itself, and that therefore say nothing about its weights.
    """

    def __init__(self, model: nn.Module, ignored: Collection[BufferName]) -> None:
        self._ignored = ignored
        self._snapshot: _Snapshot | None = _Snapshot(model, ignored)
        self._num_moves = 0
        self._num_changes = 0
        _open_watches().add(self)

    def count_moves(self) -> int:
        """A number that rises whenever a tensor or a module has been replaced. It is cheap enough for every step."""
        if self._snapshot is not None and self._snapshot.has_moved():
            self._num_moves += 1
            self._num_changes += 1
            self._retake(self._snapshot)
        return self._num_moves

    def count_changes(self) -> int:
        """A number that rises whenever a weight has been replaced or edited in place."""
        self.count_moves()
        return self.count_changes_in_place()

    def count_changes_in_place(self) -> int:
        """The same number, for a caller who has just called `count_moves`."""
        if self._snapshot is not None and self._snapshot.was_edited():
            self._num_changes += 1
            self._retake(self._snapshot)
        return self._num_changes

    def note_change(self) -> None:
        """Counts a change that left no trace in the tensors."""
        self._num_changes += 1

    def note_optimizer_step(self, optimizer: Optimizer) -> None:
        """Counts a change if the optimizer has any of the model's parameters."""
        if self._snapshot is None:
            return
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in stepped for parameter in self._snapshot.model.parameters()):
            self.note_change()

    def close(self) -> None:
        """Stops watching, and lets go of the model."""
        if self._snapshot is not None:
            self._snapshot.remove_hooks()
        self._snapshot = None
        self._ignored = ()

    def _retake(self, old: "_Snapshot") -> None:
        self._snapshot = _Snapshot(old.model, self._ignored)
        old.remove_hooks()


@contextmanager
def updated_buffers(model: nn.Module) -> Iterator[set[BufferName]]:
    """Gives a set that, after the block, names the buffers which were replaced or edited in it."""
    before = _buffers(model)
    versions = {name: _version(tensor) for name, tensor in before.items()}
    updated: set[BufferName] = set()
    yield updated
    for name, tensor in _buffers(model).items():
        if tensor is not before.get(name) or _version(tensor) != versions[name]:
            updated.add(name)


class _Snapshot:
    """Where a model's tensors were at one moment, and their versions.

    It holds the modules' dicts and not the tensors, so it sees a replacement at once, and keeps no old weights alive.
    """

    def __init__(self, model: nn.Module, ignored: Collection[BufferName]) -> None:
        self.model = model
        self._tensors = _Entries()
        self._versioned = _Entries()
        self._absent = _Entries()  # These are registered as None, as a linear layer's missing bias is.
        self._hooks: list[RemovableHandle] = []
        self._loaded: list[bool] = []
        self._adapters = AdapterSwitches(model)
        for module in model.modules():
            self._add_module(module, ignored)
        self._children = [own_children(module) for module in model.modules() if own_children(module)]

        self._old_children = [dict(children) for children in self._children]
        self._old_addresses = self._addresses()
        self._old_versions = self._versions()
        # A new tensor may get the address and the version of an old one, but only after the old one's memory is freed.
        self._freed: list[object] = []
        self._storages = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in self._tensors.read()]

    def has_moved(self) -> bool:
        if self._freed or self._children != self._old_children or self._adapters.have_changed():
            return True
        for tensor in self._absent.read():
            if tensor is not None:
                return True
        try:
            return self._addresses() != self._old_addresses
        except TypeError:  # A tensor was deleted, or set to None.
            return True

    def was_edited(self) -> bool:
        try:
            return bool(self._loaded) or self._versions() != self._old_versions
        except RuntimeError:  # A tensor without a version has taken the place of one over the same memory.
            return True

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _add_module(self, module: nn.Module, ignored: Collection[BufferName]) -> None:
        lacks_versions = False
        for table in (own_parameters(module), own_buffers(module)):
            for name, tensor in table.items():
                if BufferName(module, name) in ignored:
                    continue
                if tensor is None:
                    self._absent.add(table, name)
                    continue
                if tensor.layout == torch.strided:  # A sparse tensor has no one address.
                    self._tensors.add(table, name)
                if tensor.is_inference():
                    lacks_versions = True
                else:
                    self._versioned.add(table, name)
        if lacks_versions:
            # Tensors made in inference mode have no version, so only a hook can tell that they were loaded again.
            loaded = self._loaded
            self._hooks.append(module.register_load_state_dict_post_hook(lambda *_: loaded.append(True)))

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors.read()))

    def _versions(self) -> list[int]:
        return list(map(tensor_version, self._versioned.read()))


class _Entries:
    """Some entries of modules' dicts. They are read in every step, so that loop is left to `map`."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []

    def add(self, table: dict[str, Any], name: str) -> None:
        self._tables.append(table)
        self._names.append(name)

    def read(self) -> Iterator[Any]:
        """What the entries hold now: a tensor, or None."""
        return map(dict.get, self._tables, self._names)


@cache
def _open_watches() -> weakref.WeakSet[WeightWatch]:
    """The watches to tell of optimizer steps. Fused optimizers, and those that write to `.data`, raise no version."""
    watches: weakref.WeakSet[WeightWatch] = weakref.WeakSet()

    def after_step(optimizer: Optimizer, *arguments: object) -> None:
        for watch in watches:
            watch.note_optimizer_step(optimizer)

    register_optimizer_step_post_hook(after_step)
    return watches


def _buffers(model: nn.Module) -> dict[BufferName, Tensor]:
    return {
        BufferName(module, name): tensor
        for module in model.modules()
        for name, tensor in module.named_buffers(recurse=False)
    }


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor_version(tensor)
