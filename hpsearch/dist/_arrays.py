"""The collectives on NumPy and CuPy arrays, as functions."""

from hpsearch.collectives.tensors import ARRAYS as _ARRAYS
from hpsearch.dist._basics import *  # noqa: F403
from hpsearch.dist._collectives import Collectives as _Collectives
from hpsearch.dist._compression import Compression as Compression

_collectives = _Collectives(_ARRAYS)
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
