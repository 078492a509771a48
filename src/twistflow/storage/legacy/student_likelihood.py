"""A density p(y | x): heteroscedastic, autoregressive Student-t noise about a regressed mean."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from twistflow.chunks import get_chunk_size, make_chunks
from twistflow.storage.legacy.columns import Columns
from twistflow.tensors import TensorGroup, apply_affine

MIN_NOISE_SD = 1e-4  # as a fraction of a response's sd; float32 resolves no less


def compute_smooth_inputs(x: Tensor, boxed: Tensor, periodic: Tensor) -> Tensor:
    """Return the regressor's coordinates (..., D + angles) for normal scores x (..., D).

    The probit of a `boxed` variable is undone, and a `periodic` one becomes its cosine and sine.
    """
    u = torch.where(boxed, math.sqrt(3) * torch.erf(x / math.sqrt(2)), x)
    return torch.cat([torch.where(periodic, x.cos(), u), x[..., periodic].sin()], -1)


def split_censored_residuals(r: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """Return r split into the uncensored residuals and the distances to detection limits."""
    return (r, 0.0) if sides is None else (r * (sides == 0), r * (sides != 0))


@dataclass(frozen=True)
class Regressor(TensorGroup):
    """Maps x and the covariates, as u (I,), to H outputs: [cos(u Ω + φ), u, 1] A + MLP(u).

    The last row of each layer is its bias.
    """

    boxed: Tensor  # (D,), true where x is the probit of a bounded variable
    periodic: Tensor  # (D,), true where x is an angle
    frequencies: Tensor  # (I + 1, F), Ω and φ
    ridge: Tensor  # (F + I + 1, H), A
    first: Tensor  # (I + 1, W)
    hidden: Tensor  # (layers, W + 1, W)
    last: Tensor  # (W + 1, H)

    def __call__(self, x: Tensor, covariates: Tensor) -> Tensor:
        u = self.build_inputs(x, covariates)
        return self.evaluate_kernel(u) + self.evaluate_network(u)

    def build_inputs(self, x: Tensor, covariates: Tensor) -> Tensor:
        u = compute_smooth_inputs(x, self.boxed, self.periodic)
        return torch.cat([u, covariates.expand(*u.shape[:-1], -1)], -1)

    def evaluate_kernel(self, u: Tensor) -> Tensor:
        return apply_affine(torch.cat([apply_affine(u, self.frequencies).cos(), u], -1), self.ridge)

    def evaluate_network(self, u: Tensor) -> Tensor:
        for layer in (self.first, *self.hidden):
            u = silu(apply_affine(u, layer))
        return apply_affine(u, self.last)

    def linearize(self, x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs (n, H) and their Jacobian (n, D, H) with respect to x (n, D)."""
        u = self.build_inputs(x, covariates)
        slope = torch.where(self.boxed, math.sqrt(6 / math.pi) * (-x * x / 2).exp(), 1)
        slope = torch.where(self.periodic, -x.sin(), slope)
        du = torch.cat([slope.diag_embed(), x.cos().diag_embed()[..., self.periodic]], -1)
        du = pad(du, (0, covariates.shape[-1]))
        dcos = -apply_affine(u, self.frequencies).sin()[:, None] * (du @ self.frequencies[:-1])
        frequency_count = dcos.shape[-1]
        dkernel = dcos @ self.ridge[:frequency_count] + du @ self.ridge[frequency_count:-1]
        h, dh = u, du
        for layer in (self.first, *self.hidden):
            a = apply_affine(h, layer)
            gate = a.sigmoid()
            h = a * gate
            dh = (dh @ layer[:-1]) * (gate + h * (1 - gate))[:, None]
        return self.evaluate_kernel(u) + apply_affine(h, self.last), dkernel + dh @ self.last[:-1]


@dataclass(frozen=True)
class StudentNoise(TensorGroup):
    """The distribution of the R responses z, given the regressor's outputs (a, b, A).

    r = z − a · mean_basis,    e = (r − Σₖ Aₖ r[t − k]) · mixing,
    σ² = exp(2 (log_sd + b · sd_basis)) + MIN_NOISE_SD²,    e / σ ~ Student-t(dof).
    """

    mean_basis: Tensor  # (K, R)
    sd_basis: Tensor  # (J, R)
    log_sd: Tensor  # (R,)
    dof: Tensor  # (R,)
    lags: Tensor  # (P,), the k of the sum, which runs within each series; lag 0 joins its channels
    mixing: Tensor  # (R, R), triangular with a unit diagonal; or (0, 0) for the identity

    def unpack(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean (..., R), b · sd_basis (..., R) and A, all linear in `values`."""
        sizes = [len(self.mean_basis), len(self.sd_basis)]
        a, b, weights = values.split([*sizes, values.shape[-1] - sum(sizes)], -1)
        return a @ self.mean_basis, b @ self.sd_basis, weights

    def compute_variance(self, log_sd_offset: Tensor) -> Tensor:
        return (2 * (self.log_sd + log_sd_offset).clamp(max=15)).exp() + MIN_NOISE_SD**2

    def predict_from_lags(self, columns: Columns, r: Tensor, weights: Tensor) -> Tensor:
        """Return Σₖ Aₖ r[t − k] (..., R) within each series, and 0 elsewhere."""
        lags = self.lags.tolist()
        if not lags:
            return r.new_zeros(())
        series, rest = columns.split(r)
        sizes = [len(lags) * part.shape[-2] ** 2 for part in series]
        forecasts = []
        for part, matrices in zip(series, weights.split(sizes, -1), strict=True):
            channels, length = part.shape[-2:]
            padded, total = pad(part, (lags[-1], 0)), r.new_zeros(())
            matrices = matrices.unflatten(-1, (len(lags), channels, channels))
            for lag, matrix in zip(lags, matrices.unbind(-3), strict=True):
                lagged = padded.narrow(-1, lags[-1] - lag, length)
                gains = (matrix if lag else matrix.tril(-1))[..., None].unbind(-2)
                for gain, source in zip(gains, lagged.split(1, -2), strict=True):
                    total = total.addcmul(gain, source)
            forecasts.append(total.flatten(-2))
        return pad(torch.cat(forecasts, -1), (0, rest.shape[-1]))

    def decorrelate(self, r: Tensor) -> Tensor:
        return r @ self.mixing if len(self.mixing) else r

    def compute_log_density(
        self, e: Tensor, variance: Tensor, present: Tensor, sides: Tensor | None = None
    ) -> Tensor:
        terms = self._compute_log_pdf(e * e / variance) - variance.log() / 2
        if sides is not None:
            terms = terms.where(sides == 0, self._compute_log_cdf(-sides * e * variance.rsqrt()))
        return (terms * present).sum(-1)

    def compute_influence(self, t: Tensor, sides: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the derivative of −log p at t = e / σ, a positive curvature for Newton steps, and
        the expected curvature. A censored value contributes the hazard function of its tail.
        """
        weight, expected = (self.dof + 1) / (self.dof + t * t), (self.dof + 1) / (self.dof + 3)
        if sides is None:
            return weight * t, weight, expected.expand_as(t)
        hazard = (self._compute_log_pdf(t * t) - self._compute_log_cdf(-sides * t)).exp()
        curvature = (hazard * (hazard - weight * sides * t)).clamp(min=0)
        is_uncensored = sides == 0
        return (
            (weight * t).where(is_uncensored, sides * hazard),
            weight.where(is_uncensored, curvature),
            expected.where(is_uncensored, curvature),
        )

    def _compute_log_pdf(self, square: Tensor) -> Tensor:
        """Return the log density of e / σ, given its `square`."""
        half = (self.dof + 1) / 2
        constant = half.lgamma() - (self.dof / 2).lgamma() - (math.pi * self.dof).log() / 2
        return constant - half * (1 + square / self.dof).log()

    def _compute_log_cdf(self, t: Tensor) -> Tensor:
        """Return the log CDF of e / σ at t, by the normal approximation of Wallace (1959)."""
        square = t * t + 1e-6
        ratio = (self.dof - 0.5) * (square / self.dof).log1p() / square
        return torch.special.log_ndtr(t * ratio.sqrt())


@dataclass(frozen=True)
class StudentLikelihood:
    """The density of y's responses, given x and y's covariates."""

    columns: Columns
    regressor: Regressor
    noise: StudentNoise
    prior_root: Tensor  # (D, D), the Cholesky factor of x's covariance

    def log_prob(self, x: Tensor, y: Tensor) -> Tensor:
        """Return log p(y | x) for y (n, M): (n,) from x (n, D), or (n, K) from x (n, K, D)."""
        if x.ndim == 2:
            return self.log_prob(x[:, None], y)[:, 0]
        results = []
        for chunk in make_chunks(len(y), x.shape[1] * self.row_size, x.device):
            log_prob = self.compute_encoded_log_prob(
                x[chunk].float(), *self.columns.encode(y[chunk])
            )
            results.append(log_prob + self.columns.compute_log_jacobian(y[chunk])[:, None])
        return torch.cat(results)

    def compute_encoded_log_prob(self, x: Tensor, z: Tensor, covariates: Tensor) -> Tensor:
        """Return log p(z | x) (n, K), for x (n, K, D) and the results of `columns.encode`."""
        chunks = x.split(get_chunk_size(len(x) * self.row_size, x.device), dim=1)
        outputs = (self.regressor(chunk, covariates[:, None]) for chunk in chunks)
        return torch.cat([self.log_density(output, z[:, None]) for output in outputs], dim=1)

    def log_density(self, outputs: Tensor, z: Tensor) -> Tensor:
        """Return log p(z) for responses z (..., R), given the regressor's `outputs` (..., H)."""
        mean, log_sd_offset, lag_weights = self.noise.unpack(outputs)
        present = 1 - z.isnan().float()
        sides = self.columns.get_censoring_sides(z)
        r, limit_distances = split_censored_residuals((z.nan_to_num() - mean) * present, sides)
        e = self.noise.decorrelate(r - self.noise.predict_from_lags(self.columns, r, lag_weights))
        if sides is not None:
            e = e + limit_distances
        variance = self.noise.compute_variance(log_sd_offset)
        return self.noise.compute_log_density(e, variance, present, sides)

    @property
    def row_size(self) -> int:
        """The length of the longest temporary array for one x."""
        return max(len(self.columns.responses), *self.regressor.ridge.shape, 128)
