"""Functions that a scientist would fit or optimise through, listed before any was tried.

None is dropped or reworded because gradsmith fails on it.
"""
# The lambdas stay, since the call itself is what gets traced.
# ruff: noqa: E501, PLW0108

import ase
import ase.calculators.lj
import ase.eos
import ase.geometry
import astropy.modeling.models
import astropy.stats
import bruges
import chemicals
import colour
import empyrical
import filterpy.kalman
import filterpy.stats
import fluids
import ht
import hydroeval
import lmfit.lineshapes
import modern_robotics
import numpy as np
import numpy_financial
import pvlib
import pymap3d
import pymap3d.vincenty
import rmsd
import seawater
import skimage.color
import skimage.metrics
import skimage.transform
import sklearn.gaussian_process.kernels
import sklearn.metrics
import sklearn.preprocessing
import statsmodels.api as sm
import tensorly
import tmm
import transforms3d
from scipy import integrate, interpolate, optimize, signal, spatial, stats

from benchmarks.corpus.case import Case

rng = np.random.default_rng(1)
GRID = np.linspace(0.1, 2.0, 8)
SAMPLE, OTHER = rng.uniform(0.5, 2.0, (2, 8))
CHANCES = rng.uniform(0.15, 0.85, 8)
LABELS = np.array([0, 1, 1, 0, 1, 0, 0, 1])
COUNTS = np.array([1, 0, 3, 2, 5, 1, 0, 2])
DESIGN = np.column_stack([np.ones(8), rng.normal(size=(8, 2))])
CLOUD, TARGET = rng.normal(size=(2, 4, 3))
IMAGE, PHOTO = rng.uniform(0.2, 0.8, (2, 8, 8))
RETURNS, MARKET = rng.normal(0.002, 0.02, (2, 12))
ANGLES = np.array([5.0, 15.0, 25.0, 35.0])
TETRAHEDRON = np.array([[0.1, 0.1, 0.1], [1.3, 0.2, 0.1], [0.6, 1.2, 0.2], [0.7, 0.5, 1.2]])
SCREWS = np.array([[0, 0, 1, 0, 0, 0], [0, 1, 0, -0.4, 0, 0], [0, 1, 0, -0.4, 0, 0.5]]).T
HOME = np.array([[1, 0, 0, 0.9], [0, 1, 0, 0], [0, 0, 1, 0.4], [0, 0, 0, 1]])
LINKS = np.array([HOME] * 4)
INERTIAS = np.array([np.diag([0.1, 0.2, 0.1, mass, mass, mass]) for mass in (3.0, 2.0, 1.0)])
LOGIT = sm.Logit(LABELS, DESIGN)
POISSON = sm.Poisson(COUNTS, DESIGN)
GAMMA_GLM = sm.GLM(SAMPLE, DESIGN, family=sm.families.Gamma(sm.families.links.Log()))


def decay(x):
    return integrate.solve_ivp(lambda t, y: -x[0] * y, (0, 1), x[1:], rtol=1e-10, atol=1e-12).y[
        :, -1
    ]


def energy(x, calculator):
    return ase.Atoms("Ar4", positions=x.reshape(4, 3), calculator=calculator).get_potential_energy()


def filtered_track(x):
    tracker = filterpy.kalman.KalmanFilter(dim_x=2, dim_z=1)
    tracker.F = np.array([[1.0, 1.0], [0.0, 1.0]])
    tracker.H = np.array([[1.0, 0.0]])
    tracker.Q = x[0] * np.eye(2)
    tracker.R = x[1] * np.eye(1)
    for reading in SAMPLE:
        tracker.predict()
        tracker.update(reading)
    return tracker.x


def coating(x):
    return [1, x[0], x[1], 1.5], [np.inf, x[2], x[3], np.inf]


def factors(x):
    return [x[:6].reshape(3, 2), x[6:10].reshape(2, 2), x[10:].reshape(2, 2)]


# fmt: off
CASES = [
    # General numerics
    Case("scipy.optimize.rosen", lambda x: optimize.rosen(x), SAMPLE),
    Case("scipy.optimize.brentq", lambda x: optimize.brentq(lambda r: r**3 + x[0] * r - x[1], 0, 5), [1.2, 3.0]),
    Case("scipy.integrate.simpson", lambda x: integrate.simpson(x**2, x=GRID), SAMPLE),
    Case("scipy.integrate.solve_ivp", decay, [0.8, 1.0, 2.0]),
    Case("scipy.interpolate.CubicSpline", lambda x: interpolate.CubicSpline(GRID, x)([0.5, 1.1]), SAMPLE),
    Case("scipy.stats.kurtosis", lambda x: stats.kurtosis(x), SAMPLE),
    Case("scipy.stats.entropy", lambda x: stats.entropy(x, OTHER), SAMPLE),
    Case("scipy.stats.weibull_min.logpdf", lambda x: stats.weibull_min.logpdf(SAMPLE, x[0], scale=x[1]), [1.5, 1.2]),
    Case("scipy.stats.boxcox_llf", lambda x: stats.boxcox_llf(x[0], SAMPLE), [0.4]),
    Case("scipy.spatial.distance.mahalanobis", lambda x: spatial.distance.mahalanobis(x, OTHER, np.diag(GRID)), SAMPLE),
    Case("scipy.spatial.distance.jensenshannon", lambda x: spatial.distance.jensenshannon(x, OTHER), SAMPLE),
    Case("scipy.signal.fftconvolve", lambda x: signal.fftconvolve(x, GRID[:3], mode="same"), SAMPLE),
    # Machine learning
    Case("sklearn.metrics.mean_squared_error", lambda x: sklearn.metrics.mean_squared_error(OTHER, x), SAMPLE),
    Case("sklearn.metrics.r2_score", lambda x: sklearn.metrics.r2_score(OTHER, x), SAMPLE),
    Case("sklearn.metrics.log_loss", lambda x: sklearn.metrics.log_loss(LABELS, x), CHANCES),
    Case("sklearn.metrics.mean_poisson_deviance", lambda x: sklearn.metrics.mean_poisson_deviance(COUNTS, x), SAMPLE),
    Case("sklearn.metrics.pairwise.rbf_kernel", lambda x: sklearn.metrics.pairwise.rbf_kernel(x.reshape(4, 3), TARGET), CLOUD),
    Case("sklearn.metrics.pairwise.cosine_similarity", lambda x: sklearn.metrics.pairwise.cosine_similarity(x.reshape(4, 3), TARGET), CLOUD),
    Case("sklearn.preprocessing.scale", lambda x: sklearn.preprocessing.scale(x.reshape(4, 3)), CLOUD),
    Case("sklearn.gaussian_process.kernels.Matern", lambda x: sklearn.gaussian_process.kernels.Matern(x, nu=2.5)(CLOUD, TARGET), [0.8, 1.3, 2.0]),
    # Econometrics
    Case("statsmodels.Logit.loglike", lambda x: LOGIT.loglike(x), [0.2, -0.5, 0.7]),
    Case("statsmodels.Poisson.loglike", lambda x: POISSON.loglike(x), [0.2, -0.5, 0.7]),
    Case("statsmodels.GLM.loglike", lambda x: GAMMA_GLM.loglike(x, scale=0.5), [0.2, -0.5, 0.7]),
    Case("statsmodels.robust.norms.HuberT.rho", lambda x: sm.robust.norms.HuberT().rho(x), SAMPLE),
    Case("statsmodels.tsa.acf", lambda x: sm.tsa.acf(x, nlags=3), SAMPLE),
    # Images
    Case("skimage.color.rgb2lab", lambda x: skimage.color.rgb2lab(x.reshape(2, 2, 3)), IMAGE.ravel()[:12]),
    Case("skimage.metrics.peak_signal_noise_ratio", lambda x: skimage.metrics.peak_signal_noise_ratio(PHOTO, x.reshape(8, 8), data_range=1), IMAGE),
    Case("skimage.metrics.structural_similarity", lambda x: skimage.metrics.structural_similarity(PHOTO, x.reshape(8, 8), data_range=1), IMAGE),
    Case("skimage.transform.EuclideanTransform", lambda x: skimage.transform.EuclideanTransform(rotation=x[0], translation=x[1:])(CLOUD[:, :2]), [0.3, 1.0, -2.0]),
    # Astronomy
    Case("astropy.modeling.Gaussian2D.evaluate", lambda x: astropy.modeling.models.Gaussian2D.evaluate(GRID, OTHER, *x), [2.0, 1.0, 1.2, 0.5, 0.8, 0.3]),
    Case("astropy.modeling.Moffat1D.evaluate", lambda x: astropy.modeling.models.Moffat1D.evaluate(GRID, *x), [2.0, 1.0, 0.6, 2.5]),
    Case("astropy.modeling.SmoothlyBrokenPowerLaw1D.evaluate", lambda x: astropy.modeling.models.SmoothlyBrokenPowerLaw1D.evaluate(GRID, *x), [2.0, 1.0, -1.5, 2.0, 0.3]),
    Case("astropy.stats.biweight_location", lambda x: astropy.stats.biweight_location(x), SAMPLE),
    Case("astropy.stats.circmean", lambda x: astropy.stats.circmean(x), SAMPLE),
    # Solar power
    Case("pvlib.temperature.sapm_cell", lambda x: pvlib.temperature.sapm_cell(500 * GRID, 20, 3, *x), [-3.47, -0.0594, 3.0]),
    Case("pvlib.iam.physical", lambda x: pvlib.iam.physical(ANGLES, *x), [1.526, 4.0, 0.002]),
    Case("pvlib.irradiance.get_total_irradiance", lambda x: pvlib.irradiance.get_total_irradiance(x[0], x[1], ANGLES, 170, 800, 700, 100)["poa_global"], [30.0, 190.0]),
    Case("pvlib.pvsystem.calcparams_desoto", lambda x: pvlib.pvsystem.calcparams_desoto(500 * GRID, 40, *x), [0.004, 1.6, 6.0, 1e-9, 300.0, 0.4]),
    Case("pvlib.pvsystem.i_from_v", lambda x: pvlib.pvsystem.i_from_v(ANGLES, *x), [6.0, 1e-9, 0.4, 300.0, 1.6]),
    Case("pvlib.inverter.pvwatts", lambda x: pvlib.inverter.pvwatts(100 * GRID, *x), [170.0, 0.9]),
    # Fluid mechanics
    Case("fluids.friction_factor", lambda x: fluids.friction_factor(Re=x[0], eD=x[1]), [1e5, 1e-4]),
    Case("fluids.drag_sphere", lambda x: fluids.drag_sphere(x[0]), [200.0]),
    Case("fluids.Ergun", lambda x: fluids.Ergun(*x), [8e-4, 0.4, 1e-3, 1e3, 1e-3]),
    Case("fluids.Friedel", lambda x: fluids.Friedel(*x), [0.6, 0.1, 915.0, 2.67, 180e-6, 14e-6, 0.0487, 0.05]),
    Case("fluids.ATMOSPHERE_1976", lambda x: fluids.ATMOSPHERE_1976(x[0]).rho, [5000.0]),
    # Heat transfer
    Case("ht.LMTD", lambda x: ht.LMTD(*x), [100.0, 60.0, 30.0, 40.2]),
    Case("ht.effectiveness_from_NTU", lambda x: ht.effectiveness_from_NTU(x[0], x[1], "counterflow"), [2.0, 0.7]),
    Case("ht.Nu_conv_internal", lambda x: ht.Nu_conv_internal(x[0], x[1]), [1e5, 1.2]),
    Case("ht.fin_efficiency_Kern_Kraus", lambda x: ht.fin_efficiency_Kern_Kraus(*x), [0.0254, 0.05715, 3.8e-4, 200.0, 58.0]),
    Case("ht.blackbody_spectral_radiance", lambda x: ht.blackbody_spectral_radiance(*x), [800.0, 4e-6]),
    # Thermodynamics
    Case("chemicals.Antoine", lambda x: chemicals.Antoine(*x), [100.0, 8.7687, 395.744, -6.469]),
    Case("chemicals.Wagner", lambda x: chemicals.Wagner(*x), [100.0, 190.551, 4599200, -6.02242, 1.26652, -0.5707, -1.366]),
    Case("chemicals.Rackett", lambda x: chemicals.Rackett(*x), [272.0, 369.83, 4248000.0, 0.2763]),
    Case("chemicals.Wilke", lambda x: chemicals.Wilke([x[0], 1 - x[0]], [x[1], x[2]], [64.06, 46.07]), [0.05, 1.34e-5, 9.5e-6]),
    Case("chemicals.Rachford_Rice_solution", lambda x: chemicals.Rachford_Rice_solution([0.5, 0.3, 0.2], list(x))[0], [1.685, 0.742, 0.532]),
    # Colour science
    Case("colour.XYZ_to_Lab", lambda x: colour.XYZ_to_Lab(x), [0.21, 0.12, 0.05]),
    Case("colour.sRGB_to_XYZ", lambda x: colour.sRGB_to_XYZ(x), [0.7, 0.2, 0.3]),
    Case("colour.delta_E", lambda x: colour.delta_E(x, [50.0, 20.0, -10.0]), [55.0, 30.0, 8.0]),
    Case("colour.XYZ_to_Oklab", lambda x: colour.XYZ_to_Oklab(x), [0.21, 0.12, 0.05]),
    # Rotations
    Case("transforms3d.euler.euler2mat", lambda x: transforms3d.euler.euler2mat(*x), [0.3, -0.6, 1.1]),
    Case("transforms3d.quaternions.quat2mat", lambda x: transforms3d.quaternions.quat2mat(x), [0.8, 0.2, -0.4, 0.3]),
    Case("transforms3d.quaternions.rotate_vector", lambda x: transforms3d.quaternions.rotate_vector(CLOUD[0], x), [0.8, 0.2, -0.4, 0.3]),
    Case("transforms3d.axangles.axangle2mat", lambda x: transforms3d.axangles.axangle2mat(x[:3], x[3]), [0.8, 0.2, -0.4, 0.9]),
    Case("transforms3d.euler.quat2euler", lambda x: transforms3d.euler.quat2euler(x), [0.8, 0.2, -0.4, 0.3]),
    # Geodesy
    Case("pymap3d.geodetic2ecef", lambda x: pymap3d.geodetic2ecef(*x), [42.0, -82.0, 200.0]),
    Case("pymap3d.ecef2geodetic", lambda x: pymap3d.ecef2geodetic(*x), [660e3, -4700e3, 4247e3]),
    Case("pymap3d.geodetic2aer", lambda x: pymap3d.geodetic2aer(*x, 42.0, -82.0, 200.0), [43.0, -80.0, 9000.0]),
    Case("pymap3d.vincenty.vdist", lambda x: pymap3d.vincenty.vdist(*x), [42.0, -82.0, 51.0, 7.0]),
    # Thin-film optics
    Case("tmm.coh_tmm", lambda x: tmm.coh_tmm("s", *coating(x), 0.3, 550)["R"], [1.38, 2.1, 100.0, 60.0]),
    Case("tmm.ellips", lambda x: tmm.ellips(*coating(x), 1.1, 550)["psi"], [1.38, 2.1, 100.0, 60.0]),
    Case("tmm.interface_R", lambda x: tmm.interface_R("p", *x), [1.1, 1.5, 0.4, 0.29]),
    # Atomistic simulation
    Case("ase.calculators.lj.LennardJones", lambda x: energy(x, ase.calculators.lj.LennardJones()), TETRAHEDRON),
    Case("ase.eos.birchmurnaghan", lambda x: ase.eos.birchmurnaghan(10 + GRID, *x), [-3.0, 0.6, 4.5, 11.0]),
    Case("ase.geometry.get_angles", lambda x: ase.geometry.get_angles(x.reshape(4, 3), TARGET), CLOUD),
    Case("ase.geometry.get_dihedrals", lambda x: ase.geometry.get_dihedrals(x.reshape(4, 3), TARGET, TETRAHEDRON), CLOUD),
    Case("ase.geometry.cellpar_to_cell", lambda x: ase.geometry.cellpar_to_cell(x), [3.0, 4.0, 5.0, 80.0, 100.0, 70.0]),
    # Spectroscopy
    Case("lmfit.lineshapes.voigt", lambda x: lmfit.lineshapes.voigt(GRID, *x), [2.0, 1.0, 0.3, 0.2]),
    Case("lmfit.lineshapes.pvoigt", lambda x: lmfit.lineshapes.pvoigt(GRID, *x), [2.0, 1.0, 0.3, 0.4]),
    Case("lmfit.lineshapes.pearson7", lambda x: lmfit.lineshapes.pearson7(GRID, *x), [2.0, 1.0, 0.3, 1.5]),
    Case("lmfit.lineshapes.expgaussian", lambda x: lmfit.lineshapes.expgaussian(GRID, *x), [2.0, 1.0, 0.3, 1.5]),
    Case("lmfit.lineshapes.doniach", lambda x: lmfit.lineshapes.doniach(GRID, *x), [2.0, 1.0, 0.3, 0.2]),
    # Finance
    Case("numpy_financial.pmt", lambda x: numpy_financial.pmt(x[0], 120, x[1]), [0.005, 2e5]),
    Case("numpy_financial.fv", lambda x: numpy_financial.fv(x[0], 120, x[1], x[2]), [0.005, -100.0, -1000.0]),
    Case("numpy_financial.npv", lambda x: numpy_financial.npv(x[0], x[1:]), [0.08, -100.0, 39.0, 59.0, 55.0]),
    Case("numpy_financial.irr", lambda x: numpy_financial.irr(x), [-100.0, 39.0, 59.0, 55.0]),
    Case("empyrical.sharpe_ratio", lambda x: empyrical.sharpe_ratio(x), RETURNS),
    Case("empyrical.sortino_ratio", lambda x: empyrical.sortino_ratio(x), RETURNS),
    Case("empyrical.max_drawdown", lambda x: empyrical.max_drawdown(x), RETURNS),
    Case("empyrical.beta", lambda x: empyrical.beta(x, MARKET), RETURNS),
    Case("empyrical.conditional_value_at_risk", lambda x: empyrical.conditional_value_at_risk(x, 0.25), RETURNS),
    # Hydrology
    Case("hydroeval.nse", lambda x: hydroeval.evaluator(hydroeval.nse, x, OTHER), SAMPLE),
    Case("hydroeval.kge", lambda x: hydroeval.evaluator(hydroeval.kge, x, OTHER), SAMPLE),
    # Tracking
    Case("filterpy.kalman.KalmanFilter", filtered_track, [0.1, 0.5]),
    Case("filterpy.kalman.update", lambda x: filterpy.kalman.update(x[:2], np.diag(x[2:4]), 1.3, x[4], np.array([[1.0, 0.5]])), [1.0, 0.4, 2.0, 1.0, 0.5]),
    Case("filterpy.kalman.unscented_transform", lambda x: filterpy.kalman.unscented_transform(x.reshape(4, 3), CHANCES[:4], CHANCES[4:]), CLOUD),
    Case("filterpy.stats.logpdf", lambda x: filterpy.stats.logpdf(SAMPLE[:2], x[:2], np.diag(x[2:])), [1.0, 0.4, 2.0, 1.0]),
    # Robotics
    Case("modern_robotics.FKinSpace", lambda x: modern_robotics.FKinSpace(HOME, SCREWS, x), [0.3, -0.6, 1.1]),
    Case("modern_robotics.JacobianSpace", lambda x: modern_robotics.JacobianSpace(SCREWS, x), [0.3, -0.6, 1.1]),
    Case("modern_robotics.MatrixLog3", lambda x: modern_robotics.MatrixLog3(modern_robotics.MatrixExp3(modern_robotics.VecToso3(x))), [0.3, -0.6, 1.1]),
    Case("modern_robotics.InverseDynamics", lambda x: modern_robotics.InverseDynamics(x[:3], x[3:6], x[6:], [0, 0, -9.8], np.zeros(6), LINKS, INERTIAS, SCREWS), [0.3, -0.6, 1.1, 0.1, 0.2, 0.3, 2.0, 1.5, 1.0]),
    # Seismology
    Case("bruges.reflection.zoeppritz_rpp", lambda x: np.real(bruges.reflection.zoeppritz_rpp(*x, ANGLES)), [2400.0, 1100.0, 2200.0, 2900.0, 1600.0, 2350.0]),
    Case("bruges.reflection.akirichards", lambda x: np.real(bruges.reflection.akirichards(*x, ANGLES)), [2400.0, 1100.0, 2200.0, 2900.0, 1600.0, 2350.0]),
    Case("bruges.filters.ricker", lambda x: bruges.filters.ricker(0.064, 0.004, x[0])[0], [25.0]),
    Case("bruges.rockphysics.smith_gassmann", lambda x: bruges.rockphysics.smith_gassmann(*x), [12e9, 37e9, 2.2e9, 0.25]),
    # Oceanography
    Case("seawater.dens", lambda x: seawater.dens(*x), [35.0, 12.0, 1000.0]),
    Case("seawater.svel", lambda x: seawater.svel(*x), [35.0, 12.0, 1000.0]),
    Case("seawater.ptmp", lambda x: seawater.ptmp(*x), [35.0, 12.0, 1000.0]),
    Case("seawater.salt", lambda x: seawater.salt(*x), [1.1, 12.0, 1000.0]),
    # Tensor decompositions
    Case("tensorly.cp_to_tensor", lambda x: tensorly.cp_to_tensor((None, factors(x))), IMAGE.ravel()[:14]),
    Case("tensorly.tucker_to_tensor", lambda x: tensorly.tucker_to_tensor((SAMPLE.reshape(2, 2, 2), factors(x))), IMAGE.ravel()[:14]),
    Case("tensorly.cp_norm", lambda x: tensorly.cp_norm((None, factors(x))), IMAGE.ravel()[:14]),
    # Molecular structure
    Case("rmsd.kabsch_rmsd", lambda x: rmsd.kabsch_rmsd(x.reshape(4, 3), TARGET, translate=True), CLOUD),
    Case("rmsd.quaternion_rmsd", lambda x: rmsd.quaternion_rmsd(x.reshape(4, 3), TARGET), CLOUD),
]
# fmt: on
