"""Trains a convnet on handwritten digits with MXNet's Module API.

hpsearch run -np 2 python examples/mxnet_module.py --data MNIST_FOLDER

MXNet needs an environment of its own: see docs/tensorflow.md.
"""

import argparse

import mxnet as mx
import numpy as np
from digit_images import load

import hpsearch.dist.mxnet as hvd


def convnet():
    net = mx.sym.var("data")
    for filters in (10, 20):
        net = mx.sym.Convolution(net, kernel=(5, 5), num_filter=filters)
        net = mx.sym.Pooling(mx.sym.relu(net), kernel=(2, 2), stride=(2, 2), pool_type="max")
    net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=50))
    net = mx.sym.FullyConnected(net, num_hidden=10)
    return mx.sym.SoftmaxOutput(net, name="softmax")


def batches(images, labels, batch_size, shuffle=False):
    return mx.io.NDArrayIter((images[:, None] / 255 - 0.13) / 0.31, labels, batch_size, shuffle)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of MNIST's IDX files; by default scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=64, help="of each rank")
    args = parser.parse_args()

    hvd.init()
    mx.random.seed(hvd.rank())
    np.random.seed(hvd.rank())  # MXNet shuffles with it
    (images, labels), test = load(args.data)
    # Shards of equal length, so that every rank takes the same number of steps.
    mine = slice(hvd.rank(), len(labels) - len(labels) % hvd.size(), hvd.size())
    train = batches(images[mine], labels[mine], args.batch_size, shuffle=True)

    module = mx.mod.Module(convnet(), context=hvd.device())
    module.bind(train.provide_data, train.provide_label)
    module.init_params(mx.init.Xavier(magnitude=2))
    weights, statistics = module.get_params()
    hvd.broadcast_parameters(weights, root_rank=0)
    hvd.broadcast_parameters(statistics, root_rank=0)
    module.set_params(weights, statistics)

    optimizer = mx.optimizer.SGD(
        learning_rate=0.01 * hvd.size(), momentum=0.9, rescale_grad=1 / args.batch_size
    )
    module.fit(train, optimizer=hvd.DistributedOptimizer(optimizer), kvstore=None, num_epoch=args.epochs)

    if hvd.rank() == 0:
        predictions = module.predict(batches(*test, args.batch_size)).asnumpy().argmax(1)
        print(f"test accuracy {(predictions == test[1]).mean():.4f}")


if __name__ == "__main__":
    main()
