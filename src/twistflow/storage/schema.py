"""The stored name of every type and field in a model file.

An object is a JSON record with a "type", and its tensors are stored under their path in that
record. Renaming a field of a class changes only the right side of `stored=attribute` here. Changing
a stored name, or the name of a network's layer, needs a new version and a migration.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from twistflow.conditioning.conditioner import Conditioner
from twistflow.conditioning.direct import DirectConditioner
from twistflow.conditioning.effects import EffectConditioner, GroupEncoder
from twistflow.conditioning.estimator import EstimatingConditioner
from twistflow.conditioning.gaps import Completion, Imputation, Masking, SetPooling
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.sets import Edges, SetStatistics
from twistflow.conditioning.summaries import Standardization
from twistflow.conditioning.unrolled import UnrolledConditioner
from twistflow.data.pair_hashes import PairHashes
from twistflow.flow.gaussian import LinearGaussian
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.schedule import TimeSchedule
from twistflow.flow.solvers import Solver
from twistflow.flow.spectral import CosineBasis, SpectralGaussian, Spectrum
from twistflow.likelihood.bias import BiasModel
from twistflow.likelihood.encoding import Encoding
from twistflow.likelihood.factor import Factor, GroupFactor
from twistflow.likelihood.learned import LearnedLikelihood
from twistflow.likelihood.mean.curves import Curves
from twistflow.likelihood.mean.network import MeanNetwork
from twistflow.nn.architecture import Architecture, NetworkSize
from twistflow.nn.direct_density import DirectDensity
from twistflow.operators.fourier import KSpace
from twistflow.operators.imaging import ImageOperator
from twistflow.operators.noise import PoissonGaussian, SimulatedNoise
from twistflow.operators.physics import Misfit
from twistflow.operators.tomography import Radon
from twistflow.spaces.field import ComplexField, Field
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.masked import MaskedVector, Series, Trials
from twistflow.spaces.normal_scores import NormalScores, SkewedScores
from twistflow.spaces.parts import Parts, SeparateParts
from twistflow.spaces.transforms import Asinh, Dequantizer, Polytope, SoftLogit, Standardize
from twistflow.spaces.vector import Vector
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.ood import OODDetector
from twistflow.storage.legacy.columns import CensoredColumns, Columns
from twistflow.storage.legacy.estimator import Estimator
from twistflow.storage.legacy.observation_model import LikelihoodErrors, ObservationModel
from twistflow.storage.legacy.student_likelihood import Regressor, StudentLikelihood, StudentNoise
from twistflow.storage.legacy.summaries import Summaries
from twistflow.storage.state import Decision, History, Settings

# Beside these the file holds "operator", "problem", "others", the tensors "network.*" and,
# if it has one, "density".
MODEL = "x embedding=conditioner settings x_fit y_fit ood history"
SPACE = "label shape axes names units named dtype limits constant transforms"
COLUMNS = "responses covariates unrelated series origin unit power centre scale"
VECTOR = f"{SPACE} periodic categorical"
# These fields are also stored, with no "type", in the "problem" of pairs files and model files.
IMAGE_OPERATOR = "kind keep kernel sd factor hole"
TYPES: dict[str, tuple[type, str]] = {
    "vector": (Vector, VECTOR),
    "field": (Field, SPACE),
    "complex field": (ComplexField, SPACE),
    "gapped": (MaskedVector, f"{SPACE} missing observed_counts"),
    "trials": (Trials, f"{SPACE} missing sizes_vary"),
    "series": (Series, f"{SPACE} missing sizes_vary"),
    "groups": (Groups, f"{SPACE} missing sizes_vary max_group_count group_sizes_vary"),
    "group values": (GroupValues, f"{SPACE} missing sizes_vary"),
    "parts": (Parts, f"{VECTOR} members"),
    "separate parts": (SeparateParts, f"{SPACE} members"),
    "atoms": (Dequantizer, "whole continuous values widths below"),
    "polytope": (Polytope, "columns weights intercepts is_lower is_determined tolerance mean sd"),
    "soft logit": (SoftLogit, "limits softness margin snap"),
    "asinh": (Asinh, "centre scale"),
    "standardise": (Standardize, "centre scale"),
    "embedding": (Conditioner, "space likelihood"),
    "masking": (Masking, "space likelihood"),
    "estimator": (
        Estimator,
        "space likelihood x summaries statistics edges local regression centre scale",
    ),
    "estimating conditioner": (
        EstimatingConditioner,
        "space likelihood max_context_count x statistics edges summary_scale regression "
        "laplace_scale",
    ),
    "effect conditioner": (EffectConditioner, "space encoder scores scale regression"),
    "group encoder": (GroupEncoder, "population scores conditioner"),
    "standardization": (Standardization, "center scale"),
    "learned likelihood": (
        LearnedLikelihood,
        "x_space space scores prior factors ignored_columns context_indices context_moments bias",
    ),
    "factor": (Factor, "order grid is_spectral encoding curves weights"),
    "group factor": (
        GroupFactor,
        "order grid is_spectral encoding curves weights is_ordered regressors",
    ),
    "encoding": (Encoding, "shift center scale step origin minimum maximum"),
    "mean network": (MeanNetwork, "first hidden last center curves scale"),
    "curves": (Curves, "linear network log_sd mean_basis scale_basis"),
    "bias model": (BiasModel, "dispersion frequencies weights hidden_variance entry_count"),
    "unrolled": (
        UnrolledConditioner,
        "space x tile unet stages floor affine stationary weights bfloat16 tolerance "
        "has_slope_features",
    ),
    "direct": (DirectConditioner, "space x unet weights bfloat16"),
    "observation model": (ObservationModel, "space scores prior fixed trials sizes errors"),
    "likelihood errors": (
        LikelihoodErrors,
        "dispersion frequencies weights unmapped leverage usual_rows",
    ),
    "normal scores": (NormalScores, "limits boxed periodic centre scale"),
    "skewed scores": (SkewedScores, "limits boxed periodic centre scale skew reach"),
    "gaussian mixture": (GaussianMixture, "log_weights means roots"),
    "likelihood": (StudentLikelihood, "columns regressor noise prior_root"),
    "columns": (Columns, COLUMNS),
    "censored columns": (CensoredColumns, f"{COLUMNS} limits readings"),
    "regressor": (Regressor, "boxed periodic frequencies ridge first hidden last"),
    "noise": (StudentNoise, "mean_basis sd_basis log_sd dof lags mixing"),
    "summaries": (Summaries, "analysis synthesis spreads centre whitening"),
    "set statistics": (SetStatistics, "frequencies bounding centre projection"),
    "edges": (Edges, "links"),
    "gaussian regression": (GaussianRegression, "linear root first hidden last"),
    "direct density": (DirectDensity, "first inner outer last"),
    "imputation": (Imputation, "space likelihood completion"),
    "set pooling": (SetPooling, "space likelihood completion"),
    "completion": (Completion, "between within"),
    "linear gaussian": (
        LinearGaussian,
        "context_mean context_basis context_variance mean gain basis variance tail",
    ),
    "spectral gaussian": (
        SpectralGaussian,
        "basis context_basis spectrum block indices context_indices",
    ),
    "cosine basis": (CosineBasis, "layout channel_axes"),
    "spectrum": (Spectrum, "noise_sd mean variance context_mean context_variance gain"),
    "ood": (OODDetector, "centre axes axis_sd coefficients threshold"),
    "settings": (
        Settings,
        "method latent_scale architecture sampling preconditioned x_schedule y_schedule noise "
        "misfit bfloat16 distilled",
    ),
    "architecture": (Architecture, "kind x y own_summary"),
    "size": (NetworkSize, "width blocks multipliers patch marginals truncated"),
    "schedule": (TimeSchedule, "widths power"),
    "sampling": (SamplerConfig, "twist solver inflation consistent freedom restart? guidance?"),
    "solver": (Solver, "name steps"),
    "misfit": (Misfit, "rms largest=max_rms noiseless linear signature"),
    "image operator": (ImageOperator, IMAGE_OPERATOR),
    "radon": (Radon, "angles detectors center detector_center"),
    "poisson-gaussian": (PoissonGaussian, "gain sd"),
    "simulated noise": (SimulatedNoise, "is_operator_noise slopes intercepts"),
    "k-space": (KSpace, "dimensions"),
    "history": (
        History,
        "pairs=pair_count held_out=validation_count dropped=dropped_count steps "
        "kept_step=selected_step curve=loss_curve decisions coverage seen validation_hashes",
    ),
    "seen pairs": (PairHashes, "hashes chance"),
    "decision": (Decision, "name candidates losses selected"),
}
NAMES = {kind: name for name, (kind, _) in TYPES.items()}


def pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON. Its tensors are added to `tensors`, under names that begin `path`."""
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, tuple | list):
        return [pack(item, f"{path}.{i}", tensors) for i, item in enumerate(value)]
    if isinstance(value, dict):
        items = {key: pack(item, f"{path}.{key}", tensors) for key, item in value.items()}
        return {"type": "dict", "items": items}
    if name := NAMES.get(type(value)):
        return {"type": name} | pack_fields(value, TYPES[name][1], tensors, f"{path}.")
    return value


def unpack(record: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the value that `pack` made `record` from. Lists become tuples."""
    if isinstance(record, list | tuple):
        return tuple(unpack(item, tensors) for item in record)
    if not isinstance(record, dict):
        return record
    if "tensor" in record:
        return tensors[record["tensor"]]
    if record["type"] == "dict":
        return {key: unpack(item, tensors) for key, item in record["items"].items()}
    kind, names = TYPES[record["type"]]
    return kind(**unpack_fields(record, names, tensors))


def pack_fields(
    value: Any, names: str, tensors: dict[str, Tensor], prefix: str = ""
) -> dict[str, Any]:
    """Return the JSON of the attributes of `value` that `names` lists, keyed by stored name."""
    return {
        key: pack(getattr(value, attribute), prefix + key, tensors)
        for key, attribute in _parse_names(names)
    }


def unpack_fields(
    record: Mapping[str, Any], names: str, tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Return the values of the fields that `names` lists, keyed by attribute.

    A name that ends in "?" may be absent from `record`, and the class's default then applies.
    """
    return {
        attribute: unpack(record[key], tensors)
        for key, attribute in _parse_names(names)
        if key in record or f"{key}?" not in names.split()
    }


def _parse_names(names: str) -> Iterator[tuple[str, str]]:
    """Yield (stored name, attribute) for each word `stored=attribute` or `name`."""
    for name in names.replace("?", "").split():
        yield name.partition("=")[0], name.rpartition("=")[2]
