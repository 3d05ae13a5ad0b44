"""What open storages do when the process exits or forks."""

import atexit
import os
import threading
import weakref

from hpsearch.study.store.replica import Replica

# Replicas and not storages: one with writes to make lives on in its thread after its storage is dropped.
_open: weakref.WeakSet[Replica] = weakref.WeakSet()
_forking = threading.local()


def watch(replica: Replica) -> None:
    _open.add(replica)
    weakref.finalize(replica, replica.database.disconnect).atexit = False


@atexit.register
def _close_all() -> None:
    for replica in list(_open):
        replica.close()


def _before_fork() -> None:
    # A child forked in the middle of an SQLite transaction would take the file to be locked for ever.
    _forking.locks = [replica.database.lock for replica in list(_open) if replica.database.is_sqlite]
    for lock in _forking.locks:
        lock.acquire()


def _after_fork_in_parent() -> None:
    for lock in _forking.locks:
        lock.release()


def _after_fork_in_child() -> None:
    for replica in _open:
        replica.database.leave_to_parent()
        replica.reset()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
