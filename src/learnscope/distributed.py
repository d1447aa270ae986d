"""Collectives and work partitioning for the processes that `torchrun` starts.

Every rank runs the same code. Work is split into units that do not depend on the world size,
each rank computes a strided subset, and only rank 0 writes shared files.
"""

__lazy_modules__ = ["torch"]

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from typing import Any

import torch
from torch import distributed as dist

from learnscope.errors import LearnscopeError

_COLLECTIVE_TIMEOUT = timedelta(days=30)  # a rank may block while another computes all its units
_group: ContextVar[Any] = ContextVar("group", default=None)


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


@contextmanager
def across_ranks() -> Iterator[None]:
    """Distribute the learnscope calls in this block over the ranks that `torchrun` started.

    Every rank must enter the block and make the same calls. Without `torchrun`, it has no effect.

    Raises:
        LearnscopeError: From a call in the block, if another rank exits.
    """
    with _use_group(_init_process_group() if is_launched() else None):
        yield


def run_locally() -> AbstractContextManager[None]:
    """Return a context in which the world size is 1."""
    return _use_group(None)


@cache
def _init_process_group() -> Any:
    """Initialize once per process, because a second rendezvous at the same address can hang."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)


@contextmanager
def _use_group(group: Any) -> Iterator[None]:
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def _run_collective(collective: Callable[..., Any], *args: Any) -> None:
    try:
        collective(*args, group=_group.get())
    except RuntimeError as error:
        raise LearnscopeError("Another rank exited. Its error message has the cause.") from error


def get_rank() -> int:
    return _group.get().rank() if _group.get() else 0


def get_world_size() -> int:
    return _group.get().size() if _group.get() else 1


def get_local_items[T](items: Sequence[T]) -> Sequence[T]:
    return items[get_rank() :: get_world_size()]


def barrier() -> None:
    if get_world_size() > 1:
        _run_collective(dist.barrier)


def all_gather[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if len(values) > 1:
        _run_collective(dist.all_gather_object, values, value)
    return values


def all_reduce_sum(tensors: Iterable[Any]) -> None:
    """Sum each tensor over the ranks, in place."""
    for tensor in tensors if get_world_size() > 1 else ():
        _run_collective(dist.all_reduce, tensor)


def map_across_ranks[T, R](compute: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Compute each item on one rank, and return all results, in order, on every rank."""
    local_items = get_local_items(items)
    with run_locally():
        local_results = [compute(item) for item in local_items]
    results = all_gather(local_results)
    return [results[index % len(results)][index // len(results)] for index in range(len(items))]


def run_on_rank_zero[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that only rank 0 runs it, after a barrier, and broadcasts its result."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        barrier()
        return map_across_ranks(lambda _: function(*args, **kwargs), [None])[0]

    return wrapper
