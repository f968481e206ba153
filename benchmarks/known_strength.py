"""Sensitivity bounds against a confounder that leaves no trace, and whose strength is known.

    python -m benchmarks.known_strength [--seeds 50] [--patients 4000]

The treatment does nothing, so the whole estimate is bias. The strength that explains it away
should be the true one or less, and the interval at the true strength should hold 0.
"""

import argparse

import numpy as np
from scipy.special import expit, logit
from sklearn.utils import Bunch

from sktemporal_causal import SequentialDR
from sktemporal_causal.diagnostics import sensitivity

# Steps, whether one confounder acts at all of them, whether the outcome is binary, and strength.
CASES = [
    (1, False, False, 1.5),
    (1, False, False, 3),
    (3, False, False, 2),
    (3, True, False, 1.5),
    (3, True, False, 2),
    (3, True, True, 2),
    (5, True, False, 1.5),
]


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


def analyse(n, steps, persistent, binary, strength, seed):
    """Return the false effect, the strength that explains it away, and which intervals hold 0."""
    data = make_known_strength(
        n, steps, strength, persistent=persistent, effect=0, binary=binary, seed=seed
    )
    model = SequentialDR(random_state=seed).fit(data.X, data.A, data.y)
    result = sensitivity(model, data.X, data.A, data.y, strength=[1, strength])
    holds = (result.bounds.ci_lower <= 0) & (result.bounds.ci_upper >= 0)
    return result.effect, result.explains_away, *holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--patients", type=int, default=4000)
    options = parser.parse_args()
    print(
        "| Steps | Confounder | Outcome | True strength | False effect | Explained away at "
        "| Plain interval holds 0 | Interval at the true strength holds 0 |\n" + "|---" * 8 + "|"
    )
    for case in CASES:
        runs = [analyse(options.patients, *case, seed) for seed in range(options.seeds)]
        effect, away, plain, bounded = np.transpose(runs)
        steps, persistent, binary, strength = case
        cells = [
            steps,
            "lasting" if persistent else "new at each step",
            "binary" if binary else "continuous",
            strength,
            f"{effect.mean():.2f}",
            f"{away.mean():.2f} ± {away.std(ddof=1):.2f}",
            *(f"{holds.sum():.0f} of {options.seeds}" for holds in (plain, bounded)),
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
