"""The likelihood of one block of an observation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.chunks import make_chunks
from twistflow.data.global_random import seed_global_generator
from twistflow.likelihood.encoding import Encoding, Targets
from twistflow.likelihood.entry_mixture import EntryMixture
from twistflow.likelihood.history import MAX_LAG, History, list_lags
from twistflow.likelihood.mean.curves import Curves
from twistflow.likelihood.network import ENTRY_WIDTH, EntryInputs, EntryNetwork


class Entries(NamedTuple):
    """A block of n observations, with its trials and positions as one axis of E entries.

    `targets` are those of the responses, each (R, n, 1, E).
    """

    inputs: EntryInputs
    targets: Targets

    def select(self, rows: slice | Tensor, entries: slice | Tensor = slice(None)) -> "Entries":
        positions, values, history = self.inputs
        positions = positions[entries] if len(positions) > 1 else positions
        inputs = EntryInputs(
            positions, values[:, rows][..., entries], history[:, :, rows][..., entries]
        )
        value, lower, upper, log_width = self.targets
        value, log_width = value[:, rows][..., entries], log_width[:, rows][..., entries]
        if lower is upper:
            return Entries(inputs, Targets(value, value, value, log_width))
        lower, upper = lower[:, rows][..., entries], upper[:, rows][..., entries]
        return Entries(inputs, Targets(value, lower, upper, log_width))


@dataclass(frozen=True, eq=False)
class Factor:
    """p(block | x) = Π over trials Π over entries of p(entry | x, position, earlier entries).

    Values are (n, C, G, T), in the user's units and in the order of `Block.columns`.

    Attributes:
        order: (C,), the channels as they are modelled: the covariates, then the responses.
        is_spectral: Whether the entries are the Hartley coefficients of a field.
        encoding: Of the channels in `order`.
        weights: The network's `state_dict`.
    """

    order: Tensor
    grid: tuple[int, ...]
    is_spectral: bool
    encoding: Encoding
    curves: Curves
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def response_count(self) -> int:
        return len(self.curves.log_sd)

    @property
    def covariate_count(self) -> int:
        return len(self.order) - self.response_count

    @property
    def history(self) -> History:
        lags = [] if self.is_spectral else list_lags(self.grid, len(self.order))
        return History(lags, self.covariate_count if len(self.grid) == 1 else 0)

    @property
    def entry_cost(self) -> float:
        """The relative work for one entry. Trials of one value share a pass of the network."""
        return 0.25 if len(self.order) == 1 and not self.history.lags and self.grid == (1,) else 1.0

    def create_network(self) -> EntryNetwork:
        return EntryNetwork(self.curves, len(self.order), self.grid, self.history)

    @cached_property
    @torch.inference_mode(False)
    def network(self) -> EntryNetwork:
        with seed_global_generator(0):  # leaves the caller's generator as it was
            network = self.create_network()
        network.load_state_dict(self.weights)
        return network.requires_grad_(False)

    def encode(self, values: Tensor) -> Tensor:
        """Return the encoded values (n, C, G, T), with their channels in `order`."""
        return self.encoding.encode(self._arrange_values(values))

    def prepare(self, values: Tensor) -> Entries:
        """Return all that the network needs of `values`, none of which depends on x."""
        positions = self._list_positions(values.shape[3])
        targets = self.encoding.select(slice(None), positions).create_targets(
            self._arrange_values(values)
        )
        encoded = targets.values
        history = (
            self.history.compute_features(encoded)[0] if self.history.lags else encoded[None][:0]
        )
        inputs = self._create_inputs(positions, encoded, history)
        value, lower, upper, log_width = (
            part[:, self.covariate_count :].flatten(2).transpose(0, 1)[:, :, None]
            for part in targets
        )
        if not self.encoding.select(slice(self.covariate_count, None)).has_intervals:
            lower = upper = value
        return Entries(inputs, Targets(value, lower, upper, log_width))

    def log_prob(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return log p(values[i] | inputs[i, k]) in float64, (n, K), for `inputs` (n, K, I)."""
        totals, values_per_pair = [], self.count_values(values[0].numel())
        for rows in make_chunks(len(values), values_per_pair * min(inputs.shape[1], 4)):
            entries = self.prepare(values[rows])
            chunks = make_chunks(inputs.shape[1], values_per_pair * len(values[rows]))
            log_probs = (
                self.network(inputs[rows, chunk], entries.inputs).log_prob(entries.targets)
                for chunk in chunks
            )
            totals.append(torch.cat([part.double().sum(dim=(0, 3)) for part in log_probs], dim=1))
        return torch.cat(totals)

    def count_values(self, entry_count: int) -> int:
        """Return about the size of the largest array for one x and `entry_count` entries."""
        return int(entry_count * self.entry_cost * ENTRY_WIDTH / 2) + 128

    def whiten(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return the responses' normal scores (n, R, G, T), for `inputs` (n, I).

        An interval gets the score of its middle probability.
        """
        parts = []
        for rows in make_chunks(len(values), self.count_values(values[0].numel())):
            entries = self.prepare(values[rows])
            mixture, targets = self.network(inputs[rows, None], entries.inputs), entries.targets
            scores = mixture.compute_normal_scores(targets.values)
            if targets.lower is not targets.upper:
                ends = (mixture.compute_cdf(end.double()) for end in targets[1:3])
                middle = torch.special.ndtri(torch.stack(list(ends)).mean(dim=0)).clamp(-8, 8)
                scores = scores.where(targets.lower == targets.upper, middle.float())
            parts.append(scores[:, :, 0].transpose(0, 1))
        return torch.cat(parts).unflatten(2, values.shape[2:])

    def generate(
        self,
        inputs: Tensor,
        noise: Tensor,
        template: Tensor,
        draw: Callable[[EntryMixture, Tensor], Tensor],
    ) -> Tensor:
        """Return new values in float64, with the covariates and the missing entries of `template`.

        Args:
            inputs: (n, I).
            noise: (n, R, G, T), standard normal.
            draw: Maps the mixture of some entries, and their noise, to encoded values.
        """
        values, length = self._arrange_values(template).double(), template.shape[3]
        all_positions, history, state = self._list_positions(length), self.history, None
        encoded = self.encoding.select(slice(None), all_positions).encode(values)
        trunk = self.network.run_trunk(inputs[:, None])
        # Without lags, all positions are independent and are drawn at once.
        for start in range(length if history.lags else 1):
            span = slice(start, start + 1 if history.lags else length)
            current, positions = encoded[..., span], all_positions[span]
            features = (
                history.compute_features(current, state)[0] if history.lags else current[None][:0]
            )
            for response in range(self.response_count):
                channel = slice(first := self.covariate_count + response, first + 1)
                entries = self._create_inputs(positions, current, features)
                mixture = self.network.predict_entries(trunk, entries)
                mixture = EntryMixture(*(part[:, response, :, 0] for part in mixture))
                drawn = draw(mixture, noise[:, response, :, span].flatten(1))
                encoding = self.encoding.select(channel, positions)
                decoded = encoding.decode(drawn.view_as(current[:, channel]))
                decoded = decoded.masked_fill(current[:, channel].isnan(), math.nan)
                values[:, channel, :, span] = decoded
                current[:, channel] = encoding.encode(decoded)
            state = history.compute_features(current, state)[1] if history.lags else None
        values = values[:, self.order.argsort()]
        return apply_hartley_transform(values, self.grid) if self.is_spectral else values

    def _list_positions(self, length: int) -> Tensor:
        """Return each entry's index in `grid`. A longer series repeats the last one."""
        return torch.arange(length).clamp(max=math.prod(self.grid) - 1)

    def _create_inputs(self, positions: Tensor, encoded: Tensor, history: Tensor) -> EntryInputs:
        """From `positions` (T,), `encoded` (n, C, G, T) and `history` (F, n, C, G, T)."""
        return EntryInputs(
            positions[:1] if self.grid == (1,) else positions.repeat(encoded.shape[2]),
            encoded.flatten(2).transpose(0, 1),
            history.flatten(3).transpose(1, 2),
        )

    def _arrange_values(self, values: Tensor) -> Tensor:
        values = values[:, self.order]
        return apply_hartley_transform(values, self.grid) if self.is_spectral else values


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupFactor(Factor):
    """For groups end to end, with an absent record after each. A record's past is its group's.

    Attributes:
        is_ordered: Whether a group is a series, and not a set.
        regressors: The covariates in `order` that have random slopes.
    """

    is_ordered: bool
    regressors: tuple[int, ...]

    @property
    def history(self) -> History:
        lags = list_lags((MAX_LAG + 1,), len(self.order)) if self.is_ordered else [1]
        return History(lags, self.covariate_count * self.is_ordered, self.regressors)


def apply_hartley_transform(values: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return the real Fourier coefficients of `values` (..., T) on `grid`.

    The transform is orthogonal and its own inverse. It decorrelates a stationary field.
    """
    axes = tuple(range(-len(grid), 0))
    spectrum = torch.fft.fftn(values.double().unflatten(-1, grid), dim=axes, norm="ortho")
    return (spectrum.real - spectrum.imag).flatten(-len(grid))
