"""sbi's neural spline flow (NPE), flow matching (FMPE) and NLE, set up as its guides advise.

Trials get its permutation-invariant embedding, a series its CNN, and a wide y its MLP. Positive
variables are logged, and draws outside a bounded prior are rejected. The rest is at its defaults.
"""

import contextlib
import io
import time

import numpy as np
import torch
from sbi.inference import FMPE, NLE, NPE
from sbi.neural_nets import MAFConfig, NSFConfig, embedding_nets, posterior_flow_nn, posterior_nn
from sbi.utils import BoxUniform

from benchmarks.common import MAX_PEER_SECONDS

torch.set_num_threads(1)

MAX_TRIAL_COUNT = 100_000  # that NLE trains on, so that an epoch is short beside the time limit


class SilentTracker:
    """Keeps sbi from writing TensorBoard logs into the working directory."""

    log_dir = None

    def __getattr__(self, name):
        return lambda *arguments, **keywords: None


QUIET = {"show_progress_bars": False, "tracker": SilentTracker()}


class LogTransform:
    """Takes the logarithm of the variables whose `bounds`, of shape (2, D), are (0, ∞)."""

    def __init__(self, bounds):
        self.is_logged = ([0, np.inf] == bounds.T).all(axis=1)

    def forward(self, x):
        return np.log(x, where=self.is_logged, out=x.copy())

    def inverse(self, z):
        return np.exp(z, where=self.is_logged, out=z.copy())


class TransformedPrior(torch.distributions.Distribution):
    """A NumPy `prior`, with `sample(count, rng)` and `log_prob(x)`, after `transform`."""

    support = torch.distributions.constraints.real_vector

    def __init__(self, prior, transform, seed):
        super().__init__(event_shape=transform.is_logged.shape, validate_args=False)
        self.prior, self.transform, self.rng = prior, transform, np.random.default_rng(seed)

    def sample(self, sample_shape=()):
        x = self.prior.sample(torch.Size(sample_shape).numel(), self.rng)
        return torch.tensor(self.transform.forward(x)).float().reshape(*sample_shape, x.shape[1])

    def log_prob(self, value):
        z = value.detach().double().numpy().reshape(-1, value.shape[-1])
        log_jacobian = z[:, self.transform.is_logged].sum(axis=1)
        log_density = self.prior.log_prob(self.transform.inverse(z)) + log_jacobian
        return torch.tensor(log_density).float().reshape(value.shape[:-1])


def create_embedding(case):
    size = case.y.shape[-1]
    if case.kind == "trials":
        each = embedding_nets.FCEmbedding(size, 20)
        return embedding_nets.PermutationInvariantEmbedding(each, 20, "mean")
    if case.kind == "series":
        return embedding_nets.CNNEmbedding((size,))
    return embedding_nets.FCEmbedding(size) if size > 50 else torch.nn.Identity()


def train_posterior(trainer, x, y, max_seconds):
    """Train until early stopping or the first epoch past `max_seconds`; keep the best weights."""
    if max_seconds is not None:
        deadline, has_converged = time.process_time() + max_seconds, trainer._converged
        trainer._converged = lambda epoch_count: has_converged(
            epoch_count if time.process_time() < deadline else 0
        )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.append_simulations(torch.from_numpy(x), torch.from_numpy(y)).train()
    return trainer.build_posterior()


class Sbi:
    """NPE if `method` is "nsf", and FMPE if it is "fmpe"."""

    def __init__(self, method, case, seed, max_seconds=None):
        torch.manual_seed(seed)
        self.case, self.transform = case, LogTransform(case.bounds)
        # The prior serves only to reject draws, so a vast box stands for the real line.
        box = np.where(self.transform.is_logged, [[-1e3], [1e3]], case.bounds.clip(-1e3, 1e3))
        prior = BoxUniform(*torch.tensor(box, dtype=torch.float32))
        scaling = "independent" if case.kind == "vector" else "structured"
        network = {"embedding_net": create_embedding(case), "z_score_x": scaling}
        if method == "fmpe":
            trainer = FMPE(prior, posterior_flow_nn("mlp", **network), **QUIET)
        else:
            trainer = NPE(prior, posterior_nn("nsf", **network), **QUIET)
        if max_seconds is None and case.is_long:
            max_seconds = MAX_PEER_SECONDS
        x, y = self.transform.forward(case.x), case.transform_y(case.y)
        self.posterior = train_posterior(trainer, x, y, max_seconds)

    def sample(self, y, count):
        y = torch.from_numpy(self.case.transform_y(y))
        draws = self.posterior.sample((count,), x=y[None], show_progress_bars=False)
        return self.transform.inverse(draws.numpy())

    def save(self, path):
        torch.save(self.posterior, path)


class SbiLikelihood:
    """NLE with slice sampling. It learns one trial's likelihood, if y is a set of trials."""

    def __init__(self, prior, case, seed, max_seconds):
        torch.manual_seed(seed)
        self.case, self.transform = case, LogTransform(case.bounds)
        x, y = self.transform.forward(case.x), case.transform_y(case.y)
        if case.kind == "trials":
            y = y[:, : max(MAX_TRIAL_COUNT // len(y), 1)]
            x, y = x.repeat(y.shape[1], axis=0), np.concatenate(y)
        # sbi's default flow is Gaussian in one dimension, and its spline flow is not.
        flow = NSFConfig() if y.shape[1] == 1 else MAFConfig()
        trainer = NLE(TransformedPrior(prior, self.transform, seed), flow, **QUIET)
        self.posterior = train_posterior(trainer, x, y, max_seconds)

    def sample(self, y, count):
        y = torch.from_numpy(np.atleast_2d(self.case.transform_y(y)))
        draws = self.posterior.sample((count,), x=y, show_progress_bars=False)
        return self.transform.inverse(draws.numpy())
