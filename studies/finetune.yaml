# Fine-tunes distilgpt2 on a text file, or a folder of them. The value is the validation loss a token.
#
#   hpsearch optimize studies/finetune.yaml -np 8 --set args.text=PATH
objective: ../examples/finetune.py:objective
args: {rounds: 9}
n_trials: 30
ranks_per_trial: 2
seed: 0
pruner: {name: hyperband, min_resource: 1, max_resource: 9, reduction_factor: 3}  # max_resource is args.rounds
max_consecutive_failures: 3
space:
  lr: {low: 1e-5, high: 1e-3, log: true}
  weight_decay: {low: 1e-3, high: 0.3, log: true}
  warmup: {low: 0.0, high: 0.2}  # the share of the steps
  batch_size: [8, 16, 32]
