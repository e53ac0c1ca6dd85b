"""Objectives that call SciPy's root finders, minimisers and quadratures, as their users do.

Each takes the three parameters of `POINT`, and is smooth near there.
"""

import numpy as np
from scipy import integrate, optimize, special, stats

POINT = np.array([0.7, 1.3, 0.4])
TIMES = np.linspace(0.1, 3, 12)
NOISE = 0.05 * np.sin(7 * np.arange(12.0))
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
FINE = {"epsabs": 1e-12, "epsrel": 1e-12}


def kepler(anomaly, eccentricity, mean):
    return anomaly - eccentricity * np.sin(anomaly) - mean


def bracketing(p):
    solvers = optimize.brentq, optimize.brenth, optimize.ridder, optimize.bisect, optimize.toms748
    return sum(solve(kepler, 0, 3 * p[1], (p[0], p[1]), xtol=1e-14) for solve in solvers) * p[2]


def bracketing_in_full(p):
    root, result = optimize.brentq(
        lambda x: np.exp(p[0] * x) - p[1] - 2, b=5, a=0, full_output=True, disp=False
    )
    if not result.converged or result.flag != "converged":
        raise RuntimeError(f"no root: {result.flag}")
    return root * result.root


def implied_volatility(p):
    def price(volatility, strike):
        d = (np.log(p[1] / strike) + volatility**2 / 2) / volatility
        return p[1] * stats.norm.cdf(d) - strike * stats.norm.cdf(d - volatility)

    strikes, quotes = np.linspace(1.1, 1.5, 6), p[2] * np.linspace(1.0, 0.6, 6)
    smile = [
        optimize.brentq(lambda s: price(s, k) - quote, 0.01, 5) for k, quote in zip(strikes, quotes)
    ]
    return np.var(smile) + smile[2]


def rate_of_return(p):
    flows = np.concatenate([[-3 * p[1]], p[0] + p[2] * TIMES])
    return optimize.newton(lambda r: np.sum(flows / (1 + r) ** np.arange(13)), 0.2, tol=1e-14)


def halley(p):
    slope, bend = lambda x, e, m: 1 - e * np.cos(x), lambda x, e, m: e * np.sin(x)
    root, result = optimize.newton(kepler, 1, slope, p[:2], fprime2=bend, full_output=True)
    return root**2 if result.converged else 0.0


def newton_on_arrays(p):
    means = p[1] * np.linspace(0.1, 3, 40)
    anomalies = optimize.newton(kepler, means, args=(p[2], means), tol=1e-13)
    found = optimize.newton(lambda x: x**3 + x - p, np.ones(3), tol=1e-13, full_output=True)
    return np.sum(np.cos(anomalies)) + np.sum(found.root[found.converged])


def complex_root(p):
    root = optimize.newton(lambda z: z * z + p[0] * z + p[1], 1j, tol=1e-14)
    return root.real * root.imag


def scalar_roots(p):
    def both(x, a):
        return x**3 - a, 3 * x**2

    first = optimize.root_scalar(kepler, (p[0], p[1]), bracket=[0, 4], xtol=1e-14)
    second = optimize.root_scalar(both, args=p[1], x0=1, fprime=True, method="newton", xtol=1e-14)
    third = optimize.root_scalar(lambda x: np.cos(x) - p[2] * x, x0=p[0], x1=1.0, xtol=1e-14)
    return first.root * second.root + third.root


def equilibrium(x, p):
    a, b = x
    return [a + p[2] * a * b - p[0], b + np.sin(a) * p[2] - p[1]]


def system_in_full(p):
    x, info, status, message = optimize.fsolve(equilibrium, [1, 1], p, None, True, xtol=1e-13)
    if status != 1:
        raise RuntimeError("failed: " + message)
    return x[0] * x[1] + np.sum(info["fvec"])


def friction_factor(p):
    def colebrook(f):
        return 1 / np.sqrt(f) + 2 * np.log10(1e-3 * p[0] + 2.51 / (1e5 * p[1] * np.sqrt(f)))

    return 50 * optimize.fsolve(colebrook, 0.02, xtol=1e-12)[0]


def root_methods(p):
    def slopes(x, p):
        return [[1 + p[2] * x[1], p[2] * x[0]], [np.cos(x[0]) * p[2], 1]]

    solutions = [
        optimize.root(equilibrium, [1.0, 1.0], args=(p,), jac=slopes, tol=1e-13),
        optimize.root(lambda x: (equilibrium(x, p), slopes(x, p)), [1, 1], (), "lm", True, 1e-14),
        optimize.root(equilibrium, np.ones(2), (p,), "broyden1", options={"fatol": 1e-13}),
    ]
    assert solutions[0].success, solutions[0].message
    return sum(s.x[0] * s["x"][1] for s in solutions)


def root_on_a_grid(p):
    def balance(u):
        return p[1] * u + u**3 - p[2] * np.roll(u, 1, axis=0) - p[0] * TIMES.reshape(3, 4)

    return np.sum(optimize.root(balance, np.ones((3, 4)), method="krylov", tol=1e-12).x[0] ** 2)


def fixed_points(p):
    vector = optimize.fixed_point(lambda x, c: np.sqrt(c / (x + 3)), 1.2, args=[p], xtol=1e-12)
    rates = optimize.fixed_point(
        lambda x: p[2] * np.tanh(x[::-1]) + p[:2], [1, 1], method="iteration", xtol=1e-14
    )
    return np.sum(vector) * rates[0]


def implicit_steps(p):
    state = p[:2]
    for _ in range(40):
        state = optimize.fsolve(
            lambda y, old: y - old + 0.05 * np.array([p[2] * y[1] ** 3, -y[0]]), state, (state,)
        )
    return state[0]


def nested_roots(p):
    def excess(price):
        return optimize.brentq(lambda q: q**3 + q - price * p[0], 0, 9, xtol=1e-15) - p[1] / price

    return optimize.brentq(excess, 0.1, 9, xtol=1e-14) if p[2] > 0 else p[0]


def on_selected_data(p):
    kept = (p[0] * TIMES)[TIMES > 1.2 * p[2]]
    location = optimize.brentq(lambda m: np.sum(np.tanh(kept - m * p[1])), 0, 9, xtol=1e-14)
    return location + integrate.quad(lambda x: np.sum(np.exp(-kept * x * x)), 0, 1)[0]


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def decay_slopes(t, height, rate):
    return np.stack([np.exp(-rate * t), -height * t * np.exp(-rate * t)], axis=1)


def observed(p):
    return decay(TIMES, p[1], p[0]) + p[2] * NOISE


def fit_with_errors(p):
    best, covariance = optimize.curve_fit(
        decay, TIMES, observed(p), sigma=0.1 + p[2] * TIMES, jac=decay_slopes, **TIGHT
    )
    return best[1] + 30 * np.sqrt(covariance[0, 0])


def fit_with_correlated_errors(p):
    sigma = 0.01 * np.exp(-np.abs(TIMES[:, None] - TIMES) / p[2])
    best, covariance, report, _, status = optimize.curve_fit(
        decay, p[1] * TIMES, observed(p), [1, 1], sigma, True, jac=decay_slopes, full_output=True,
        **TIGHT,
    )  # fmt: skip
    return best[0] + covariance[0, 1] + np.sum(report["fvec"] ** 2) * (status > 0)


def fit_within_bounds(p):
    bounds = [0, 0], [np.inf, 0.8 * p[0]]
    return np.prod(optimize.curve_fit(decay, TIMES, observed(p), bounds=bounds, **TIGHT)[0])


def misfit(x, data, times=TIMES):
    return decay(times, *x) - data


def robust_fits(p):
    total = 0.0
    for loss in ("soft_l1", "huber", "cauchy", "arctan"):
        fit = optimize.least_squares(
            misfit, [1.3, 0.7], "cs", loss=loss, f_scale=0.03 * p[2], args=[observed(p)], **TIGHT
        )
        total += fit.x[1] + 100 * fit.cost
    return total


def fit_and_its_jacobian(p):
    fit = optimize.least_squares(
        misfit, [1.0, 0.3], lambda x, data, times: decay_slopes(times, *x),
        optimize.Bounds(0, [0.9 * p[1], 5]), "dogbox", args=(observed(p),),
        kwargs={"times": TIMES}, **TIGHT,
    )  # fmt: skip
    return np.sum(fit.x) + np.sum(fit.jac**2) + fit.fun[3] + fit.active_mask[0] * p[0]


def minpack_fits(p):
    slopes = lambda x, data: decay_slopes(TIMES, *x)
    first, _ = optimize.leastsq(misfit, [1, 1], (observed(p),), slopes, **TIGHT)
    second, covariance, *_ = optimize.leastsq(misfit, [1, 1], (observed(p),), slopes, 1, **TIGHT)
    third = optimize.root(misfit, [1, 1], (observed(p),), "lm", slopes, 1e-15).x
    return first[0] * second[1] + covariance[1, 1] + third[0]


def energy(x, p):
    return np.sum(np.cosh(x - p[:2])) + p[2] * x[0] * x[1]


def force(x, p):
    return np.sinh(x - p[:2]) + p[2] * x[::-1]


def stiffness(x, p):
    return np.diag(np.cosh(x - p[:2])) + p[2] * (1 - np.eye(2))


def unconstrained_minima(p):
    results = [
        optimize.minimize(energy, [0, 0], (p,), jac=force, tol=1e-12),
        optimize.minimize(energy, [0, 0], (p,), "trust-exact", force, stiffness, tol=1e-12),
        optimize.minimize(lambda x: (energy(x, p), force(x, p)), [0, 0], jac=True, tol=1e-12),
        optimize.minimize(energy, [0, 0], (p,), "Nelder-Mead", tol=1e-12),
    ]
    return sum(result.x[0] + result.fun for result in results)


def minima_within_bounds(p):
    results = [
        optimize.minimize(energy, [1, 1], p, jac=force, bounds=[(p[0], None), (0, 9)], tol=1e-15),
        optimize.minimize(
            energy, [0, 0], p, "SLSQP", force, bounds=optimize.Bounds(-1, [1, p[2]]), tol=1e-15
        ),
    ]
    return sum(result.x[0] * result.x[1] + result.fun for result in results)


def portfolio(p):
    risks, returns = np.diag([1, 2, p[1], 9]) + 0.2, np.array([p[0], 1, 1.5, 0.1])
    constraints = [
        {"type": "eq", "fun": lambda w: np.sum(w) - 1, "jac": np.ones_like},
        {"type": "ineq", "fun": lambda w, least: returns @ w - least, "args": (0.9 + p[2],)},
        {"type": "ineq", "fun": lambda w: 2 - w @ w},
    ]
    best = optimize.minimize(
        lambda w: w @ risks @ w, np.full(4, 0.25), jac=lambda w: 2 * risks @ w,
        bounds=[(0, None)] * 4, constraints=constraints, tol=1e-15,
    )  # fmt: skip
    return best.fun + best.x[0] + best.x[3]


def constraint_objects(p):
    disc = optimize.NonlinearConstraint(lambda x: p[0] * x @ x, -np.inf, p[2])
    line = optimize.LinearConstraint([1, p[2], 0], 0.5, 0.5)
    f = lambda x: np.sum((x - p) ** 2)
    slopes = lambda x: 2 * (x - p)
    return optimize.minimize(f, np.ones(3), jac=slopes, constraints=(disc, line), tol=1e-14).x[2]


def scalar_minima(p):
    f = lambda x, a: np.cosh(x - a) + p[2] * x
    free = optimize.minimize_scalar(f, bracket=(0, 1), args=(p[0],), tol=1e-12)
    held = optimize.minimize_scalar(f, bounds=(p[1], 4), args=(p[0],), options={"xatol": 1e-12})
    return free.x * held.x + free.fun + held.fun


def infinite_ranges(p):
    whole = integrate.quad(lambda x: np.exp(-p[0] * (x - p[2]) ** 2) * x * x, -np.inf, np.inf)[0]
    upper = integrate.quad(lambda x, k: x**k * np.exp(-x), p[0], np.inf, args=p[1], **FINE)[0]
    return whole + upper + integrate.quad(stats.norm.pdf, -np.inf, p[2], (p[0], p[1]), **FINE)[0]


def luminosity_distance(p):
    inverse_rate = lambda z: 1 / np.sqrt(p[2] * (1 + z) ** 3 + 1 - p[2])
    distances = [(1 + z) * integrate.quad(inverse_rate, 0, z)[0] for z in p[1] * TIMES]
    return np.mean(np.log(distances)) / p[0]


def reversed_limits(p):
    return integrate.quad(special.erf, p[1], p[2])[0] * integrate.quad(np.sinc, p[0], 0)[0]


def pendulum_period(p):
    speed = lambda angle: np.sqrt(2 * p[1] * (np.cos(angle) - np.cos(p[0])))
    return 4 * integrate.quad(lambda angle: 1 / speed(angle), 0, p[0], epsrel=1e-10)[0]


def singular_end(p):
    return integrate.quad(lambda x: x ** (p[2] - 1) * np.cos(p[1] * x), 0, 1, **FINE)[0]


def fixed_jumps(p):
    def tariff(x):
        if x < 1:
            return p[0] * x
        return p[1] ** 2 if x < 2.5 else np.floor(x) * np.exp(-p[2] * x)

    return integrate.quad(tariff, 0, 3.3 * p[1], points=[1, 2.5, 3, 4])[0]


def vanishing_integrand(p):
    """At `POINT` it is 0 everywhere, so its nodes would not do for the derivative."""
    return integrate.quad(lambda x: (p[0] - 0.7) * np.cos(40 * x * p[1]) ** 2, 0, 2, **FINE)[0]


def weighted(p):
    f = lambda x: np.exp(-p[0] * x)
    return (
        integrate.quad(f, 0, p[1], weight="sin", wvar=9 * p[2])[0]
        + integrate.quad(f, 0, np.inf, weight="cos", wvar=p[1], epsabs=1e-12)[0]
        + integrate.quad(f, -1, p[1], weight="cauchy", wvar=p[2])[0]
    )


def algebraic_weights(p):
    f = lambda x: np.exp(-p[0] * x)
    fixed = integrate.quad(f, 0, 1, weight="alg-loga", wvar=(-0.5, 0.5))[0]
    return fixed + integrate.quad(f, 0, p[1], weight="alg", wvar=(-p[2], 0.5))[0]


def fourier_coefficient(p):
    wave = lambda t: np.exp((1j * p[1] - p[2]) * t)
    return abs(integrate.quad(wave, 0, p[0], complex_func=True)[0])


def integral_in_full(p):
    value, error, report, *trouble = integrate.quad(np.tanh, 0, p[0], full_output=1)
    return value if report["neval"] > 0 and error < 1e-6 and not trouble else 0.0


def vector_integrals(p):
    small = integrate.quad_vec(lambda x: np.sin(p * x)[:, None] * p[:2], p[2], 2)[0]
    rates = p[0] * np.linspace(1, 2, 70)
    large = integrate.quad_vec(lambda x: np.exp(-rates * x * x), 0, np.inf, epsrel=1e-10)[0]
    return np.sum(small**2) + np.mean(large**2)


def fixed_rules(p):
    gauss, _ = integrate.fixed_quad(lambda x, k: np.exp(k * x * p[1]), 0, p[0], (p[2],), n=7)
    closure, _ = integrate.fixed_quad(lambda x: np.cos(p[:, None] * x), 0, 1)
    odd = integrate.simpson(np.sin(p[0] * TIMES[1:]), dx=p[2])
    return gauss + closure[1] + odd + integrate.simpson(np.exp(p[2] * TIMES), x=TIMES ** p[1])


def double_integrals(p):
    f = lambda y, x, k: np.exp(-k * x * y)
    region = integrate.dblquad(f, 0, p[1], lambda x: -p[2] * x, 1, args=(p[0],))[0]
    return region + integrate.nquad(f, [lambda x, k: (0, x), (p[2], 1)], args=(p[0],))[0]


def quantile_by_quadrature(p):
    mass = lambda end: integrate.quad(lambda x: np.exp(-(x ** p[1]) / p[0]), 0, end, **FINE)[0]
    return optimize.brentq(lambda end: mass(end) - p[2] * mass(np.inf), 0.01, 9, xtol=1e-13)


ROOTS = [
    bracketing, bracketing_in_full, implied_volatility, rate_of_return, halley, newton_on_arrays,
    complex_root, scalar_roots, system_in_full, friction_factor, root_methods, root_on_a_grid,
    fixed_points, implicit_steps, nested_roots, on_selected_data,
]  # fmt: skip
MINIMA = [
    fit_with_errors, fit_with_correlated_errors, fit_within_bounds, robust_fits,
    fit_and_its_jacobian, minpack_fits, unconstrained_minima, minima_within_bounds, scalar_minima,
    portfolio, constraint_objects,
]  # fmt: skip
INTEGRALS = [
    infinite_ranges, luminosity_distance, reversed_limits, pendulum_period, singular_end,
    fixed_jumps, vanishing_integrand, weighted, algebraic_weights, fourier_coefficient,
    integral_in_full, vector_integrals, fixed_rules, double_integrals, quantile_by_quadrature,
]  # fmt: skip
OBJECTIVES = ROOTS + MINIMA + INTEGRALS


def differences(f, p, h=1e-3):
    """Central differences of fourth order, along the last axis of the result."""
    steps = h * np.eye(len(p))
    slopes = [8 * (f(p + e) - f(p - e)) - (f(p + 2 * e) - f(p - 2 * e)) for e in steps]
    return np.stack(slopes, axis=-1) / (12 * h)
