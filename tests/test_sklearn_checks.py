"""scikit-learn's own checks, through an adapter that supplies the treatments that they lack."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.metaestimators import available_if

from .finding import ESTIMATORS, quick


def alternately(y):
    return None if y is None else np.arange(len(np.asarray(y))) % 2


class AlternatelyTreated:
    def fit(self, X, y):
        return super().fit(X, alternately(y), y)

    def score(self, X, y):
        return super().score(X, alternately(y), y)

    @available_if(lambda self: hasattr(self, "transform"))
    def fit_transform(self, X, y):
        return self.fit(X, y).transform(X)


def adapted(name):
    model = quick(name)
    # Defined in this module by name, so that the checks can pickle it.
    label = f"Adapted{type(model).__name__}"
    kind = type(label, (AlternatelyTreated, type(model)), {"__module__": __name__})
    return globals().setdefault(label, kind)(**clone(model).get_params(deep=False))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name in ESTIMATORS if "-" not in name])
def test_scikit_learn_checks(name):
    results = check_estimator(adapted(name), on_fail=None, on_skip=None)
    failed = {
        r["check_name"]: repr(r["exception"])[:300] for r in results if r["status"] == "failed"
    }
    assert not failed, "\n".join(map(str, failed.items()))
    assert sum(r["status"] == "passed" for r in results) >= 38
