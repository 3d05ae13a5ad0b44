# A TensorFlow convnet on the digits that scikit-learn ships. For MNIST: --set args.data=FOLDER
# The objective asks for its own parameters, so there is no `space`.
objective: ../examples/tensorflow_search.py:objective
args: {steps: 200, batch_size: 128}
direction: minimize
n_trials: 10
seed: 0
