"""Every use that the search makes of Optuna's private API, checked against Optuna 5.1."""

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler, QMCSampler
from optuna.samplers._brute_force import _TreeNode
from optuna.samplers._lazy_random_state import LazyRandomState
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

FIXED = "fixed_params"  # the system attribute that `Study.enqueue_trial` writes
Revision = Callable[[list[FrozenTrial]], list[FrozenTrial]]


def storage_of(study: optuna.Study) -> tuple[BaseStorage, int]:
    return study._storage, study._study_id


def id_of(trial: FrozenTrial) -> int:
    return trial._trial_id


def is_constraint(key: str) -> bool:
    """Whether a system attribute comes from `set_constraint` or from a `constraints_func`."""
    return key.partition(":")[0] == "constraints"


def constraint_attrs(constraints: Mapping[str, float]) -> dict[str, float]:
    return {f"constraints:{name}": value for name, value in constraints.items()}


def generator_in(value: object) -> object:
    return value.rng if isinstance(value, LazyRandomState) else value


def grid_cells(sampler: GridSampler) -> tuple[list[str], Sequence[tuple[Any, ...]]]:
    """The grid's parameter names, and its cells in the sampler's shuffled order."""
    return sampler._param_names, sampler._all_grids


def grid_attrs(sampler: GridSampler, index: int) -> dict[str, Any]:
    """What tells a stock `GridSampler` that continues the study which cell a trial took."""
    return {"grid_id": index, "search_space": sampler._search_space}


def brute_force_has_room(trials: list[FrozenTrial], undecided: Sequence[FrozenTrial]) -> bool:
    """Whether a combination is left over once each of the `undecided` trials has chosen its own."""
    tree = _TreeNode()
    BruteForceSampler._populate_tree(tree, trials, {})
    if tree.children is None:
        return True
    reserved = 0
    for trial in undecided:
        node: Any = tree
        for name, distribution in trial.distributions.items():
            children = getattr(node, "children", None) or {}
            node = children.get(distribution.to_internal_repr(trial.params[name]))
        reserved += bool(getattr(node, "children", None))
    return tree.count_unexpanded(exclude_running=True) > reserved


@contextmanager
def stoppable(study: optuna.Study) -> Iterator[None]:
    """`Study.stop` raises unless the calling thread is inside `Study.optimize`."""
    before = study._thread_local.in_optimize_loop
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = before


def take_stop_request(study: optuna.Study) -> bool:
    requested, study._stop_flag = study._stop_flag, False
    return requested


class _RevisedStorage:
    """Samplers and Hyperband's brackets read `study._storage`, so this is where history is revised."""

    def __init__(self, storage: BaseStorage, revise: Revision) -> None:
        self._storage = storage
        self._revise = revise
        self.draft: list[tuple[Any, ...]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = self._revise(self._storage.get_all_trials(study_id, deepcopy=False))
        if states is not None:
            trials = [trial for trial in trials if trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def get_trial(self, trial_id: int) -> FrozenTrial:
        # `optuna.Trial` writes into what it gets here, and refuses a step that it finds in it.
        trial = copy.copy(self._storage.get_trial(trial_id))
        trial.params, trial.distributions = dict(trial.params), dict(trial.distributions)
        trial.user_attrs, trial.system_attrs = dict(trial.user_attrs), dict(trial.system_attrs)
        trial.intermediate_values = {}
        return trial

    def set_trial_param(self, *arguments: Any) -> None:
        if self.draft is None:
            self._storage.set_trial_param(*arguments)
        else:
            self.draft.append(arguments)


class SamplerView:
    """The study as its sampler sees it: trials pass through `revise`, and `stop()` calls `stop`."""

    def __init__(self, study: optuna.Study, revise: Revision, stop: Callable[[], None]) -> None:
        self._study = study
        self._storage = _RevisedStorage(study._storage, revise)
        self._view = copy.copy(study)
        vars(self._view).update(_storage=self._storage, stop=stop)
        self._number = 0

    def draw(
        self,
        trial_id: int,
        space: Mapping[str, BaseDistribution],
        samplers: Iterable[BaseSampler],
        taken: Container[dict[str, Any]],
    ) -> tuple[optuna.Trial, dict[str, Any]]:
        """Opens a running trial. Samples `space` until a sample is not `taken`, and stores the last one."""
        draft = self._storage.draft = []
        try:
            for sampler in samplers:
                draft.clear()
                self._use(sampler)
                trial = optuna.Trial(self._view, trial_id)
                params = {name: self.suggest(trial, name, space[name]) for name in space}
                if params not in taken:
                    break
        finally:
            self._storage.draft = None
            self._use(self._study.sampler)
        for arguments in draft:
            self._storage.set_trial_param(*arguments)
        return trial, params

    def suggest(self, trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
        self._number = trial._cached_frozen_trial.number
        value = trial._suggest(name, distribution)
        # An enqueued 1 for a float, or a NumPy scalar, becomes what the store reads back.
        return distribution.to_external_repr(distribution.to_internal_repr(value))

    def after_trial(self, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._use(self._study.sampler)
        self._view.sampler.after_trial(optuna.pruners._filter_study(self._view, trial), trial, state, values)

    def _use(self, sampler: BaseSampler) -> None:
        # Read anew each time, since a callback may give the study another sampler or pruner.
        self._view.sampler, self._view.pruner = self._adapted(sampler), self._study.pruner
        self._view._thread_local.cached_all_trials = None
        self._study._thread_local.cached_all_trials = None

    def _adapted(self, sampler: BaseSampler) -> BaseSampler:
        if isinstance(sampler, BruteForceSampler):
            # The search decides when brute force ends, so the sampler need never repeat a running trial.
            sampler = copy.copy(sampler)
            sampler._avoid_premature_stop = False
        elif isinstance(sampler, QMCSampler):
            count = sampler._find_sample_id

            def position(*arguments: Any) -> int:
                # Optuna's counter has no lock, so two jobs would read one position. It is still
                # advanced, for a stock worker that continues the study.
                count(*arguments)
                return max(self._number - 1, 0)

            sampler = copy.copy(sampler)
            sampler._find_sample_id = position  # type: ignore[method-assign, assignment]
        return sampler
