"""One seeded table with a target for each model. R's figures in the tests are from its CSV file."""

import numpy as np
import pandas as pd


def study(n=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 3, n),
            "g": rng.choice(list("abc"), n),
            "t": rng.random(n) < 0.4,
            "w": rng.uniform(0.5, 2, n),
            "c": rng.integers(0, 30, n),
            "e": rng.uniform(0.5, 2, n),
        }
    )
    eta = 0.3 + 0.5 * frame.x - 0.4 * np.log(frame.z) + 0.5 * (frame.g == "b") * frame.x + 0.3 * frame.t
    chance = 1 / (1 + np.exp(-eta))
    frame["y"] = eta + rng.normal(size=n)
    frame["b"] = (rng.random(n) < chance) * 1
    frame["k"] = rng.poisson(np.exp(eta) * frame.e)
    frame["p"] = rng.gamma(3, np.exp(eta) / 3)
    frame["nb"] = rng.poisson(rng.gamma(2, np.exp(eta + 1) / 2))
    frame["o"] = np.digitize(eta + rng.logistic(size=n), [-0.5, 0.5, 1.5])
    frame["m"] = np.array(list("uvww"))[frame.o]
    frame["cens"] = np.maximum(frame.y, 0)
    life, watch = np.exp(eta) * rng.weibull(1.5, n), rng.exponential(4, n)
    frame["time"], frame["event"] = np.minimum(life, watch), (life < watch) * 1
    frame["zi"] = rng.poisson(np.exp(eta + 1)) * (rng.random(n) > 1 / (1 + np.exp(1 - 0.5 * frame.x)))
    frame["n"] = rng.integers(1, 12, n)
    frame["s"] = rng.binomial(frame.n, chance) / frame.n
    return frame
