"""Estimate individual effects on a simulated cohort, and hold them against the truth.

Sicker patients are treated more often, and their sickness shows only through noisy measurements.
Adjusting for those measurements leaves a bias, which VTD corrects.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import GridSearchCV, train_test_split

from sktemporal_causal import DSW, VTD, GFormula, compare, make_target
from sktemporal_causal.datasets import make_hidden_state
from sktemporal_causal.diagnostics import crude_difference
from sktemporal_causal.metrics import if_pehe_scorer, pehe
from sktemporal_causal.plotting import ComparisonDisplay, EffectDistributionDisplay

PICTURE = Path("demo.png")

cohort = make_hidden_state(n_patients=4000, n_steps=5, random_state=0)
X, X_new, target, _, _, truth = train_test_split(
    cohort.X, make_target(cohort.A, cohort.y), cohort.effect, random_state=0
)
print(f"{len(X):,} patients to learn from, {len(X_new):,} new ones, 5 decisions each.")

print("\n1. Tune VTD by IF-PEHE, which needs no true effects")
sizes = [1, 2, 4]
search = GridSearchCV(VTD(random_state=0), {"n_latent": sizes}, scoring=if_pehe_scorer, cv=3)
search.fit(X, target)
for size, score in zip(sizes, search.cv_results_["mean_test_score"], strict=True):
    print(f"  n_latent={size}: {-score:.3f}")
print("  Lower is better. Noise that all candidates share can push the scores below 0.")
print(f"\n{search.best_estimator_.summary(X_new)}")

print("\n2. The new patients' effects against the truth")
effects = {
    "VTD": search.predict(X_new),
    "GFormula": GFormula(random_state=0).fit(X, target).effect(X_new),
}
print(f"  {'Truth':<9} average {truth.mean():5.2f}")
for name, effect in effects.items():
    print(f"  {name:<9} average {effect.mean():5.2f}, root PEHE {np.sqrt(pehe(truth, effect)):.2f}")
print(f"  {'Crude':<9} average {crude_difference(X, target):5.2f}")

print("\n3. Three estimators on the same folds")
estimators = {"VTD": search.best_estimator_, "GFormula": GFormula(), "DSW": DSW()}
table = compare(estimators, cohort.X, cohort.A, cohort.y, true_effect=cohort.effect, progress=False)
print(table[["pehe", "if_pehe", "ate", "hidden_bias", "fit_time"]].round(3).to_string())
print("IF-PEHE cannot see hidden confounding, so only the true PEHE tells them apart.")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
EffectDistributionDisplay.from_predictions(effects, true=truth, ax=left)
ComparisonDisplay(table).plot(right)
figure.savefig(PICTURE, dpi=120)
print(f"\nSaved {PICTURE.resolve()}")
