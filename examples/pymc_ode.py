"""Bayesian inference for a predator-prey model, with PyMC's NUTS and a likelihood in plain SciPy.

Run it with `make pymc`. It exits with an error unless the posterior holds the true parameters.
"""

import argparse

import numpy as np
import pymc as pm
from scipy.integrate import solve_ivp

import gradsmith as gs

TIMES = np.linspace(0.0, 12.0, 25)
START = [10.0, 5.0]
RATES = {"birth": 1.0, "predation": 0.15, "death": 0.8, "conversion": 0.1}
NOISE = 0.1


def populations(rates):
    birth, predation, death, conversion = rates

    def change(t, y):
        prey, predators = y
        return [prey * (birth - predation * predators), predators * (conversion * prey - death)]

    return solve_ivp(change, (0.0, TIMES[-1]), START, t_eval=TIMES, rtol=1e-6, atol=1e-8).y


def log_likelihood(rates, noise, counts):
    errors = np.log(counts / populations(rates)) / noise
    return -np.sum(errors**2) / 2 - errors.size * np.log(noise)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--draws", type=int, default=500, help="for each chain, and as many to tune"
    )
    draws = parser.parse_args().draws

    exact = populations(list(RATES.values()))
    counts = exact * np.random.default_rng(0).lognormal(0.0, NOISE, exact.shape)

    with pm.Model():
        rates = pm.LogNormal("rates", np.log([0.9, 0.12, 0.9, 0.12]), 0.5)
        noise = pm.HalfNormal("noise", 0.5)
        # Tuning tries wild points, where NUTS itself deals with a gradient that is not finite.
        likelihood = gs.as_pytensor(log_likelihood, backend="native", recheck="never")
        pm.Potential("counts", likelihood(rates, noise, counts))
        # No jitter: a chain that starts a whole cycle out of phase stays there.
        trace = pm.sample(draws, tune=draws, chains=2, cores=2, init="adapt_diag", random_seed=0)

    posterior = trace.posterior
    samples = [*posterior["rates"].values.reshape(-1, len(RATES)).T, posterior["noise"].values]
    missed = []
    for (name, truth), drawn in zip({**RATES, "noise": NOISE}.items(), samples, strict=True):
        print(f"{name:10}  true {truth:.3f}  posterior {drawn.mean():.3f} +- {drawn.std():.3f}")
        if abs(drawn.mean() - truth) > min(4 * drawn.std(), truth / 4):
            missed.append(name)
    if missed:
        raise SystemExit(f"not recovered: {', '.join(missed)}")


if __name__ == "__main__":
    main()
