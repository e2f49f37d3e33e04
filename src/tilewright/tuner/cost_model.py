"""Boosted trees that predict a config's time, as a multiple of the default's, from its features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import missing_extra
from tilewright.runtime.memory import Array
from tilewright.tuner.study import Study

_LEAST_SAMPLES, _MOST_SAMPLES = 8, 3000
_TREES = 60
_PARAMETERS = {
    "max_depth": 5,
    "eta": 0.2,
    "subsample": 0.8,
    "colsample_bynode": 0.4,
    "min_child_weight": 1,
    "max_bin": 32,
    "verbosity": 0,
    # Its threads would go on spinning into the next measurement.
    "nthread": 1,
}
# How much slower than the best a bad config is does not matter.
_WORST_RATIO = 1.6


class CostModel:
    def __init__(self) -> None:
        try:
            import xgboost
        except (ImportError, OSError, ValueError) as error:  # its own errors are ValueErrors
            cause = str(error).strip().partition("\n")[0]
            raise missing_extra("The guided search", "tune", f"xgboost: {cause}") from None
        self._xgboost = xgboost
        self._booster: Any = None
        self._names: list[str] = []

    def fit(self, studies: Sequence[Study], seed: int) -> None:
        known = [(study, study.measured) for study in studies if study.trials]
        if sum(len(measured) for _, measured in known) < _LEAST_SAMPLES:
            return
        self._names = sorted({name for study, _ in known for name in study.space.features})
        rows = np.concatenate([self._rows(study, list(measured)) for study, measured in known])
        costs = np.concatenate([_costs(list(measured.values())) for _, measured in known])
        kept = np.random.default_rng(seed).permutation(len(rows))[:_MOST_SAMPLES]
        data = self._xgboost.DMatrix(rows[kept], costs[kept], nthread=1)
        self._booster = self._xgboost.train(_PARAMETERS | {"seed": seed}, data, _TREES)

    def predict(self, study: Study) -> Array | None:
        """The logarithm of each config's ratio. None until there is enough to learn from."""
        if self._booster is None:
            return None
        return self._booster.inplace_predict(self._rows(study, range(len(study.space))))

    def _rows(self, study: Study, numbers: Sequence[int]) -> Array:
        features, positions = study.space.features, np.asarray(numbers)
        rows = np.full((len(numbers), len(self._names)), np.nan, np.float32)
        for column, name in enumerate(self._names):
            if name in features:
                rows[:, column] = features[name][positions]
        return rows


def _costs(ratios: Sequence[float]) -> Array:
    return np.log(np.minimum(ratios, _WORST_RATIO * min(ratios)))
