"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import threading


def fork_safe() -> "threading.RLock":
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# Held while a device is tried or timed, and while a binary is compiled, loaded or checked.
first_use = fork_safe()
