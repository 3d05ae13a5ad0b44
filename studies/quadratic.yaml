objective: ../examples/quadratic.py:objective
n_trials: 30
