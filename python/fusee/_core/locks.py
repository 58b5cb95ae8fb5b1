"""Locks that a forked child can take, whatever the parent's other threads were doing."""

import os
import threading
import time
import weakref
from typing import Any

# How long a fork waits for other threads to leave the locks. One of them may in turn be waiting for the fork.
_PATIENCE_SECONDS = 5.0

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()


def new_lock() -> Any:
    """A reentrant lock that is fork-safe, as `make_fork_safe` says."""
    return make_fork_safe(threading.RLock())


def make_fork_safe(lock: Any) -> Any:
    """Has a fork wait for a reentrant lock, so that the child gets no half-done work.

    If the wait takes too long, the fork goes ahead and the child gets the lock unlocked.
    """
    _locks.add(lock)
    return lock


def _acquire_all() -> None:
    """Waits only while it holds none, since their holders take several in an order of their own."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        # Iterating a WeakSet fails if another thread adds to it, but copying its references is atomic.
        locks = [lock for reference in _locks.data.copy() if (lock := reference()) is not None]  # type: ignore[attr-defined]
        _forking.held, _forking.busy = [], []
        for lock in locks:
            (_forking.held if lock.acquire(blocking=False) else _forking.busy).append(lock)
        left = deadline - time.monotonic()
        if not _forking.busy or left <= 0:
            return
        _release_all()
        if _forking.busy[0].acquire(timeout=left):
            _forking.busy[0].release()


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _release_in_child() -> None:
    _release_all()
    for lock in _forking.busy:
        lock._at_fork_reinit()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_in_child)
