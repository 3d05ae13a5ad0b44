"""The smallest objective: no framework, and nothing to exchange."""


def objective(trial):
    return (trial.suggest_float("x", -10, 10) - 2) ** 2
