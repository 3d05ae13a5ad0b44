"""Writes to one trial that the database does not have yet, in the form in which they are stored."""

import copy
import json
from dataclasses import dataclass, field
from functools import lru_cache

from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial


@lru_cache(maxsize=4096)
def parse_distribution(text: str) -> BaseDistribution:
    """Trials share one object for each distribution: parsing them is most of the cost of loading."""
    return json_to_distribution(text)


@dataclass
class Changes:
    params: dict[str, tuple[float, str]] = field(default_factory=dict)  # internal value, distribution
    steps: dict[int, float] = field(default_factory=dict)
    user_attrs: dict[str, str] = field(default_factory=dict)  # as JSON
    system_attrs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, trial: FrozenTrial) -> "Changes":
        """What turns an empty trial into this one."""
        kinds = trial.distributions
        return cls(
            {
                name: (float(kinds[name].to_internal_repr(value)), distribution_to_json(kinds[name]))
                for name, value in trial.params.items()
            },
            {int(step): float(value) for step, value in trial.intermediate_values.items()},
            {key: json.dumps(value) for key, value in trial.user_attrs.items()},
            {key: json.dumps(value) for key, value in trial.system_attrs.items()},
        )

    def update(self, later: "Changes") -> None:
        self.params |= later.params
        self.steps |= later.steps
        self.user_attrs |= later.user_attrs
        self.system_attrs |= later.system_attrs

    def applied_to(self, trial: FrozenTrial) -> FrozenTrial:
        """A new trial, as it will be read back. Samplers may still hold the old one."""
        trial = copy.copy(trial)
        if self.params:
            trial.params, trial.distributions = dict(trial.params), dict(trial.distributions)
            for name, (value, text) in self.params.items():
                trial.distributions[name] = distribution = parse_distribution(text)
                trial.params[name] = distribution.to_external_repr(value)
        if self.steps:
            trial.intermediate_values = trial.intermediate_values | self.steps
        if self.user_attrs:
            trial.user_attrs = trial.user_attrs | {k: json.loads(v) for k, v in self.user_attrs.items()}
        if self.system_attrs:
            trial.system_attrs = trial.system_attrs | {k: json.loads(v) for k, v in self.system_attrs.items()}
        return trial
