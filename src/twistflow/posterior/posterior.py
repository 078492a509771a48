"""The posterior: x given y."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, convert_to_input_type
from twistflow.devices import create_generator, with_standard_defaults
from twistflow.errors import (
    LIBRARY_PATH_PREFIXES,
    InputError,
    UnfamiliarObservationWarning,
    require_count,
)
from twistflow.posterior.conditional import ConditionalDistribution
from twistflow.posterior.density import MAX_EXACT_DIVERGENCE_SIZE, compute_log_prob
from twistflow.posterior.mode import MODE_SAMPLE_COUNT, find_mode
from twistflow.posterior.refinement import Refined, refine_posterior
from twistflow.posterior.samplers.sampler import Sampler
from twistflow.posterior.summary import FieldSummary, Summary, SummaryList
from twistflow.posterior.transport import broadcast_rows
from twistflow.spaces.masked import Trials
from twistflow.storage.state import ModelState

SUMMARY_DRAW_COUNT, FIELD_SUMMARY_DRAW_COUNT = 4000, 200
MAX_LISTED_ROW_COUNT = 8


@with_standard_defaults
class Posterior(ConditionalDistribution):
    """p(x | y) for one observation or a batch of B."""

    def __init__(self, model: ModelState, sampler: Sampler, y: Any) -> None:
        super().__init__(sampler.flow, model.x, y, *model.y.to_batch_rows(y))
        self.model, self.sampler = model, sampler
        with torch.inference_mode(False):  # log_prob and refine differentiate through it
            self.context = model.conditioner.compute_context(self.rows)

    def log_prob(self, x: Any, *, seed: int = 0) -> Any:
        """Return the log density of what `sample` draws, in x's own units; −inf outside the bounds.

        In a variable that is on an atom, such as an integer, it is a log probability.

        For one observation x is (..., *shape). For a batch it is (B, ..., *shape). The divergence
        is exact for up to 64 values. Beyond that it is Hutchinson's unbiased estimate from
        random sign vectors, which `seed` fixes.
        """
        self._require_density("log_prob")
        rows, shape = self.space.to_valid_rows(x)
        if self.batch_shape and shape[:1] != self.batch_shape:
            expected = ", ".join(map(str, [*self.batch_shape, "...", *self.space.shape]))
            raise InputError(
                f"x has shape {(*shape, *self.space.shape)}, but a posterior for a batch of "
                f"observations needs ({expected})."
            )
        observation_shape = (*self.batch_shape, *[1] * (len(shape) - len(self.batch_shape)))
        _, (_, index) = broadcast_rows(shape, observation_shape)
        with self.reporter.show_progress("Evaluating the density"):
            result = self.compute_row_log_prob(rows, index.numpy(), create_generator(seed))
        return convert_to_input_type(result.numpy().reshape(shape), x)

    def compute_row_log_prob(self, rows: Array, index: Array, generator: Generator) -> Tensor:
        """Return the log density (n,) of flat `rows` (n, D), each given observation `index[i]`."""
        return compute_log_prob(self.sampler, rows, self.context, index, generator)

    def mode(self, *, seed: int | None = 0) -> Any:
        """Return the x at which `log_prob` is highest, shaped as one x or as (B, *shape).

        Labels and point masses take their most probable values, and the rest are optimised there.
        """
        self._require_density("mode")
        if self.space.size > MAX_EXACT_DIVERGENCE_SIZE:
            raise InputError(
                f"mode takes an x of at most {MAX_EXACT_DIVERGENCE_SIZE} values, not "
                f"{self.space.size:,}. Use the mean of the draws."
            )
        rng, generator = np.random.default_rng(seed), create_generator(seed)

        def compute_log_density(index: int, rows: Array) -> Array:
            return self.compute_row_log_prob(rows, np.full(len(rows), index), generator).numpy()

        modes = [
            find_mode(self.space, draws, partial(compute_log_density, index), rng)
            for index, draws in enumerate(self._iter_observation_draws(MODE_SAMPLE_COUNT, seed))
        ]
        values = self.space.unflatten(np.reshape(modes, (*self.batch_shape, -1)))
        return convert_to_input_type(values, self.given)

    def refine(
        self,
        log_joint: Callable[[Any], Any],
        n: int,
        *,
        proposals: int | None = None,
        seed: int | None = None,
    ) -> Refined:
        """Return n draws for one observation, corrected by importance resampling.

        `log_joint` maps a batch of x to log p(x) + log p(y | x). If it is normalised, so is the log
        evidence. There are 4 × n `proposals` by default, from the plain twist-0 route.
        """
        self.flow.require_ode("refine")
        self.flow.method.require_clean_y("refine")
        if self.batch_shape or self.flow.solver.name == "adaptive":
            raise InputError("refine takes one observation, and a fixed-step solver.")
        n = require_count("n", n)
        proposals = require_count("proposals", 4 * n if proposals is None else proposals)
        with torch.inference_mode(False), self.reporter.show_progress("Refining"):
            return refine_posterior(
                self.flow, self.context, self.given, log_joint, n, proposals, create_generator(seed)
            )

    def summary(self, n: int | None = None, *, seed: int | None = 0) -> Any:
        """Return each variable's mean, sd and quantiles: a `Summary`, or a list for a batch.

        A field's also has `mean` and `sd` maps. n is by default 4,000 draws, or 200 of a field.
        """
        summaries: list[Summary]
        if self.space.grid:
            n = FIELD_SUMMARY_DRAW_COUNT if n is None else n
            streams = self._iter_observation_chunks(n, seed)
            summaries = [FieldSummary.from_chunks(self.space, chunks) for chunks in streams]
        else:
            draws = self._iter_observation_draws(SUMMARY_DRAW_COUNT if n is None else n, seed)
            summaries = [Summary.from_draws(self.space, rows) for rows in draws]
        return SummaryList(summaries) if self.batch_shape else summaries[0]

    def to_arviz(self, n: int = 4000, *, seed: int = 0) -> Any:
        """Return n draws as an `xarray.DataTree` for ArviZ, laid out as a .nc file of draws is."""
        import xarray

        from twistflow.io.draws.netcdf import write_netcdf
        from twistflow.io.draws.stream import Draws

        n, buffer = require_count("n", n), BytesIO()
        write_netcdf(
            buffer, Draws(self.space, self.batch_shape, n, self.iter_chunks(n, seed), seed)
        )
        buffer.seek(0)
        return xarray.load_datatree(buffer, engine="h5netcdf")

    @property
    def unfamiliar(self) -> Any:
        """For each observation, whether it is out of the training distribution."""
        detector, features = (
            self.model.ood,
            self.model.conditioner.compute_ood_features(self.context),
        )
        is_outlier = (detector.score(features) > detector.threshold).numpy()
        flags = is_outlier | self.model.y.is_unseen(self.rows)
        return convert_to_input_type(
            flags.reshape(self.batch_shape if len(flags) == 1 else -1), self.given
        )

    def warn_if_unfamiliar(self, labels: Array | None = None) -> None:
        """Warn of out-of-distribution observations, named by their `labels` or else by index."""
        indices = np.flatnonzero(np.asarray(self.unfamiliar.tolist()))
        if not len(indices):
            return
        subject = "This observation is"
        if len(self.rows) > 1:
            names = [str(name) for name in (indices if labels is None else labels[indices])]
            if len(names) > MAX_LISTED_ROW_COUNT:
                names[MAX_LISTED_ROW_COUNT:] = ["..."]
            subject = (
                f"{len(indices)} of {len(self.rows)} observations (rows {', '.join(names)}) are"
            )
        warnings.warn(
            f"{subject} unlike those in training, so the posterior may be wrong. "
            + self._explain_unfamiliar(self.rows[indices]),
            UnfamiliarObservationWarning,
            skip_file_prefixes=LIBRARY_PATH_PREFIXES,
        )

    def sample_rows(self, n: int, seed: int | None, caller: str) -> Array:
        """Return flat draws (n, D), or for a batch raise an `InputError` that names `caller`."""
        if self.batch_size != 1:
            raise InputError(f"{caller} takes one observation, not a batch of {self.batch_size}.")
        return next(self._iter_observation_draws(n, seed))

    def _explain_unfamiliar(self, rows: Array) -> str:
        """Return the likely cause of flags on the observations `rows`, and its remedy."""
        for part, part_rows in self.model.y.split_by_part(rows):
            if isinstance(part, Trials) and part.count_trials(part_rows).max() > part.max_size:
                size, items = part.count_trials(part_rows).max(), f"{part.item_name}s"
                return (
                    f"It has {size:,} {items}, and the largest in training had {part.max_size:,}. "
                    f"Train on observations that large. If the {items} are independent and their "
                    "number does not depend on x, you can instead split them and use model.pool."
                )
        return (
            "About 1 in 200 ordinary ones looks so by chance; otherwise check the units and the "
            "simulator, or train on a wider prior."
        )

    def _iter_observation_draws(self, n: int, seed: int | None) -> Iterator[Array]:
        """Yield flat draws (n, D) for each observation in turn."""
        return (np.concatenate(list(chunks)) for chunks in self._iter_observation_chunks(n, seed))

    def _iter_observation_chunks(self, n: int, seed: int | None) -> Iterator[Iterator[Array]]:
        """Yield, for each observation in turn, an iterator over chunks of its n flat draws."""
        n = require_count("n", n)

        def iter_indexed_parts() -> Iterator[tuple[int, Array]]:
            for chunk, rows in self.iter_chunks(n, seed):
                boundaries = range(n - chunk.start % n, len(rows), n)
                yield from enumerate(np.split(rows, boundaries), chunk.start // n)

        for _, parts in itertools.groupby(iter_indexed_parts(), key=itemgetter(0)):
            yield (rows for _, rows in parts)

    def _require_density(self, caller: str) -> None:
        self.sampler.require_density(caller)

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        return self.sampler.sample(self.context, index, generator)
