# The public names. `lazy_loader.attach_stub` reads this file at run time.
from .data.simulator import Simulator
from .diagnostics.check import check
from .diagnostics.observation import ObservationReport, check_observation
from .diagnostics.plot import plot
from .diagnostics.report import Report
from .errors import (
    DistillationError,
    DivergedError,
    InputError,
    UnfamiliarObservationWarning,
)
from .operators.fourier import KSpace
from .operators.imaging import ImageOperator
from .operators.noise import PoissonGaussian
from .operators.tomography import Radon
from .posterior.loading import load
from .posterior.model import Model
from .posterior.posterior import Posterior
from .workflows.config import Config
from .workflows.distill import distill
from .workflows.fit import fit
from .workflows.focus import focus

__version__: str
__all__ = [
    "Config",
    "DistillationError",
    "DivergedError",
    "ImageOperator",
    "InputError",
    "KSpace",
    "Model",
    "ObservationReport",
    "PoissonGaussian",
    "Posterior",
    "Radon",
    "Report",
    "Simulator",
    "UnfamiliarObservationWarning",
    "check",
    "check_observation",
    "distill",
    "fit",
    "focus",
    "load",
    "plot",
]
