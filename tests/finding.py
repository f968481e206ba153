"""Every public estimator, with settings that make it quick."""

import sktemporal_causal
from sktemporal_causal.base import BaseTemporalEstimator

PUBLIC = {name: getattr(sktemporal_causal, name) for name in sktemporal_causal.__all__}
ESTIMATORS = {
    name: (found, {})
    for name, found in PUBLIC.items()
    if isinstance(found, type) and issubclass(found, BaseTemporalEstimator)
} | {
    "GFormula-parametric": (PUBLIC["GFormula"], {"method": "parametric", "n_simulations": 10}),
    "TSD-msm": (PUBLIC["TSD"], {"outcome_model": "msm"}),
}


def quick(name, **settings):
    kind, variant = ESTIMATORS[name]
    known = kind().get_params()
    cheap = {"max_epochs": 2, "n_bootstrap": 3, "random_state": 0}
    return kind(**{key: cheap[key] for key in cheap if key in known} | variant | settings)
