"""Functions of further packages, listed after the work on `chosen` and before any was tried."""
# The lambdas stay, since the call itself is what gets traced.
# ruff: noqa: E501, PLW0108

import control
import galpy.potential
import gstools
import iapws
import numpy as np
import ot
import prysm.polynomials
import prysm.psf
import psychrolib
import pytransform3d.rotations
import pytransform3d.transformations
import pywt
import thermofeel
import windpowerlib.power_output
import windpowerlib.wind_speed
from geographiclib.geodesic import Geodesic

from benchmarks.corpus.case import Case

psychrolib.SetUnitSystem(psychrolib.SI)
rng = np.random.default_rng(2)
GRID = np.linspace(0.1, 0.9, 8)
SAMPLE, OTHER = rng.uniform(0.5, 2.0, (2, 8))
CLOUD, TARGET = rng.normal(size=(2, 4, 2))
QUARTERS = np.full(4, 0.25)


def oscillator(x):
    return np.array([[0.0, 1.0], [-x[0], -x[1]]])


# fmt: off
CASES = [
    # Control
    Case("control.TransferFunction", lambda x: np.abs(control.tf([x[0]], [1, x[1], x[2]])(1j * GRID)), [2.0, 0.6, 1.5]),
    Case("control.lyap", lambda x: control.lyap(oscillator(x), np.eye(2)), [2.0, 0.6]),
    Case("control.ctrb", lambda x: control.ctrb(oscillator(x), np.array([[1.0], [0.5]])), [2.0, 0.6]),
    # Galactic dynamics
    Case("galpy.MiyamotoNagaiPotential", lambda x: galpy.potential.MiyamotoNagaiPotential(*x)(GRID, 0.1), [1.2, 0.5, 0.04]),
    Case("galpy.NFWPotential.vcirc", lambda x: galpy.potential.NFWPotential(*x).vcirc(GRID), [1.2, 2.0]),
    Case("galpy.evaluateRforces", lambda x: galpy.potential.evaluateRforces(galpy.potential.MWPotential2014, *x), [1.1, 0.1]),
    # Geodesics
    Case("geographiclib.Geodesic.Inverse", lambda x: Geodesic.WGS84.Inverse(*x)["s12"], [42.0, -82.0, 51.0, 7.0]),
    Case("geographiclib.Geodesic.Direct", lambda x: Geodesic.WGS84.Direct(*x)["lat2"], [42.0, -82.0, 30.0, 2e6]),
    # Geostatistics
    Case("gstools.Exponential.variogram", lambda x: gstools.Exponential(dim=2, var=x[0], len_scale=x[1], nugget=x[2]).variogram(GRID), [1.5, 0.4, 0.1]),
    Case("gstools.Matern.covariance", lambda x: gstools.Matern(dim=2, var=x[0], len_scale=x[1], nu=1.5).covariance(GRID), [1.5, 0.4]),
    # Steam
    Case("iapws.IAPWS97", lambda x: iapws.IAPWS97(T=x[0], P=x[1]).h, [350.0, 3.0]),
    Case("iapws._Viscosity", lambda x: iapws._Viscosity(*x), [998.0, 298.15]),
    # Optimal transport
    Case("ot.dist", lambda x: ot.dist(x.reshape(4, 2), TARGET), CLOUD),
    Case("ot.sinkhorn2", lambda x: ot.sinkhorn2(QUARTERS, QUARTERS, x.reshape(4, 4), 0.5), np.outer(SAMPLE[:4], OTHER[:4])),
    Case("ot.wasserstein_1d", lambda x: ot.wasserstein_1d(x, OTHER, p=2), SAMPLE),
    # Optics
    Case("prysm.polynomials.zernike_nm", lambda x: prysm.polynomials.zernike_nm(5, 1, x[:4], x[4:]), GRID),
    Case("prysm.psf.airydisk", lambda x: prysm.psf.airydisk(5 * GRID, *x), [4.0, 0.55]),
    # Air conditioning
    Case("psychrolib.GetHumRatioFromRelHum", lambda x: psychrolib.GetHumRatioFromRelHum(*x), [25.0, 0.6, 101325.0]),
    Case("psychrolib.GetTDewPointFromRelHum", lambda x: psychrolib.GetTDewPointFromRelHum(*x), [25.0, 0.6]),
    Case("psychrolib.GetMoistAirDensity", lambda x: psychrolib.GetMoistAirDensity(*x), [25.0, 0.012, 101325.0]),
    # Rigid bodies
    Case("pytransform3d.matrix_from_compact_axis_angle", lambda x: pytransform3d.rotations.matrix_from_compact_axis_angle(x), [0.3, -0.6, 1.1]),
    Case("pytransform3d.quaternion_slerp", lambda x: pytransform3d.rotations.quaternion_slerp(x[:4], [0.5, 0.5, 0.5, 0.5], x[4]), [0.8, 0.2, -0.4, 0.3, 0.4]),
    Case("pytransform3d.transform_from_exponential_coordinates", lambda x: pytransform3d.transformations.transform_from_exponential_coordinates(x), [0.3, -0.6, 1.1, 1.0, 2.0, -0.5]),
    # Wavelets
    Case("pywt.dwt", lambda x: pywt.dwt(x, "db2"), SAMPLE),
    Case("pywt.threshold", lambda x: pywt.threshold(SAMPLE, x[0], "soft"), [1.0]),
    # Heat stress
    Case("thermofeel.calculate_utci", lambda x: thermofeel.calculate_utci(x[:1], x[1:2], x[2:3], ehPa=x[3:]), [300.0, 3.0, 310.0, 12.0]),
    Case("thermofeel.calculate_wind_chill", lambda x: thermofeel.calculate_wind_chill(x[:1], x[1:]), [265.0, 6.0]),
    Case("thermofeel.calculate_wbt", lambda x: thermofeel.calculate_wbt(x[:1], x[1:]), [300.0, 60.0]),
    # Wind power
    Case("windpowerlib.logarithmic_profile", lambda x: windpowerlib.wind_speed.logarithmic_profile(5 * SAMPLE, 10, *x), [100.0, 0.15]),
    Case("windpowerlib.power_curve", lambda x: windpowerlib.power_output.power_curve(5 * SAMPLE, 15 * GRID, x), 1e6 * GRID**2),
]
# fmt: on
