"""Data-parallel training in Keras 3, with Horovod's names: `import hpsearch.dist.keras as hvd`."""

from hpsearch.dist._basics import *  # noqa: F403
from hpsearch.dist._compression import Compression as Compression
from hpsearch.dist.keras import callbacks as callbacks
from hpsearch.dist.keras import elastic as elastic
from hpsearch.dist.keras._interface import *  # noqa: F403
from hpsearch.dist.tensorflow import SyncBatchNormalization as SyncBatchNormalization
from hpsearch.dist.tensorflow import broadcast_global_variables as broadcast_global_variables
from hpsearch.dist.tensorflow import broadcast_variables as broadcast_variables
from hpsearch.dist.tensorflow import device as device
