"""A cohort with a confounder that leaves no trace in the chart, and whose strength is known."""

import numpy as np
from scipy.special import expit, logit
from sklearn.utils import Bunch


def make_known_strength(n, steps, strength, *, persistent=False, effect=0.5, binary=False, seed=0):
    """Simulate decisions whose odds a hidden 0/1 confounder multiplies or divides by `strength`.

    The odds are relative to those that the history alone suggests, as in the marginal sensitivity
    model. The confounder is drawn anew at each step or, if `persistent`, once; its pull is then the
    strongest that `strength` allows. It causes nearly all of the outcome's unexplained variance.
    Each treated step adds `effect` / `steps` to the outcome, and a step's chart sways its decision.
    """
    rng = np.random.default_rng(seed)
    X, A, harm = rng.normal(size=(n, steps, 2)), np.zeros((n, steps)), np.zeros(n)
    belief = np.full(n, 0.5)
    hidden = rng.random(n) < belief
    for t in range(steps):
        chance = expit(0.5 * X[:, t, 0] + (2 * A[:, t - 1] - 1 if t else 0))
        up, down = (expit(logit(chance) + sign * np.log(strength)) - chance for sign in (1, -1))
        if not persistent:
            belief = np.divide(down, down - up, out=np.full(n, 0.5), where=up > down)
            hidden = rng.random(n) < belief
        shift = np.minimum(belief * up, -(1 - belief) * down)
        high, low = chance + shift / belief, chance - shift / (1 - belief)
        A[:, t] = rng.random(n) < np.where(hidden, high, low)
        belief = belief * np.where(A[:, t], high / chance, (1 - high) / (1 - chance))
        harm += hidden / steps
    level = harm + effect * A.mean(axis=1)
    if binary:
        return Bunch(
            X=X, A=A, y=1.0 * (rng.random(n) < level / (1 + effect)), ate=effect / (1 + effect)
        )
    y = level + 0.3 * X[:, :, 0].mean(axis=1) + 0.05 * rng.normal(size=n)
    return Bunch(X=X, A=A, y=y, ate=effect)
