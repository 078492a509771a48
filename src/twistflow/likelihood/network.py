"""The network that gives each entry's distribution, given x, its position and its past.

x passes once through a trunk, whatever the number of entries. The trunk modulates (FiLM) a narrow
network that runs on each entry, and gives the coefficients of two linear paths:

    mean     = the curves · coefficients + the earlier residuals and their sum · coefficients
    variance = the curves' scale² + the moving mean squares about the mean · coefficients²

The narrow network turns these into the components of a mixture.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.likelihood.entry_mixture import COMPONENT_COUNT, EntryMixture
from twistflow.likelihood.history import DECAYS, History
from twistflow.likelihood.mean.curves import MIN_SD, Curves
from twistflow.likelihood.random_effects import count_weights, predict_effects
from twistflow.nn.layers import initialize_to_zero, saturate

ENTRY_WIDTH, EMBEDDING_SIZE, POSITION_CURVE_COUNT = 24, 4, 4
TRUNK_DEPTH, SUM_GAIN = 3, 8.0
OUTPUT_COUNT = 3 * COMPONENT_COUNT


class EntryInputs(NamedTuple):
    """What the network is given of n observations, at E entries of each channel.

    Attributes:
        positions: (E,), or (1,) if the block has one position.
        values: (C, n, E), encoded. A channel is shown only to those after it.
        history: (F, C, n, E), from `History.compute_features`.
    """

    positions: Tensor
    values: Tensor
    history: Tensor


class TrunkOutputs(NamedTuple):
    """All that depends on x alone, for K values of x to each of n observations."""

    modulation: Tensor  # (3 · ENTRY_WIDTH, n · K)
    heads: Tensor  # (P, R, n, K)
    mean_parameters: Tensor  # from `Curves.compute_parameters`


class EntryNetwork(nn.Module):
    """For a block of `channel_count` channels, of which the last R are responses."""

    def __init__(
        self, curves: Curves, channel_count: int, grid: tuple[int, ...], history: History
    ) -> None:
        super().__init__()
        response_count, input_size, length = curves.linear[:, :-1].shape
        lags, regressors = history.lags, history.regressors
        self.curves, self.history, self.lags = curves, history, lags
        self.covariate_count = channel_count - response_count
        self.position_features = _compute_position_features(curves, grid)
        self.typical_sd = curves.log_sd.median(dim=1).values.exp()

        width = 64 if input_size <= 24 else 128
        self.first = nn.Linear(input_size, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(TRUNK_DEPTH))
        self.modulation = initialize_to_zero(nn.Linear(width, 3 * ENTRY_WIDTH))
        self.head_sizes = [
            curves.mean_basis.shape[1],
            curves.scale_basis.shape[1],
            OUTPUT_COUNT,
            channel_count * (1 + len(lags)) if channel_count > 1 or lags else 0,
            len(DECAYS) + 1 if lags else 0,
            len(DECAYS) if lags else 0,
            0 if regressors is None else count_weights(len(regressors), channel_count),
        ]
        self.head = initialize_to_zero(
            nn.Linear(width + input_size, response_count * sum(self.head_sizes))
        )

        feature_count = channel_count * (1 + history.feature_count - history.sum_count)
        self.entry_first = _create_weights(response_count * ENTRY_WIDTH, feature_count)
        position_count = self.position_features.shape[2] + EMBEDDING_SIZE
        self.position_first = _create_weights(ENTRY_WIDTH, position_count + 1)  # and the mean
        # The last column corrects the position's log scale.
        embedding = torch.zeros(response_count * length, EMBEDDING_SIZE + 1)
        self.embedding = nn.Parameter(embedding)
        self.entry_second = _create_weights(ENTRY_WIDTH, ENTRY_WIDTH)
        self.entry_last = nn.Parameter(torch.zeros(OUTPUT_COUNT, ENTRY_WIDTH))

        channels = torch.arange(channel_count, device="cpu")
        self.is_earlier = (channels < channels[self.covariate_count :, None]).float()
        self.feature_mask = F.pad(self.is_earlier, (0, feature_count - channel_count), value=1)
        # Components that differ from the start can move apart.
        offsets = torch.linspace(-0.3, 0.3, COMPONENT_COUNT, device="cpu")
        self.initial_outputs = torch.cat([0 * offsets, offsets, offsets.roll(1)])

    def forward(self, inputs: Tensor, entries: EntryInputs) -> EntryMixture:
        """Return mixtures shaped (R, n, K, E), for K `inputs` (n, K, I) to each observation.

        E is 1 if all entries have the same distribution.
        """
        return self.predict_entries(self.run_trunk(inputs), entries)

    def run_trunk(self, inputs: Tensor, mean_parameters: Tensor | None = None) -> TrunkOutputs:
        """`mean_parameters` are not trained, so a caller may compute them once for many calls."""
        rows = inputs.flatten(0, 1)
        hidden = F.silu(self.first(saturate(rows)))
        for layer in self.hidden:
            hidden = hidden + F.silu(layer(hidden))
        heads = self.head(torch.cat([hidden, rows], dim=1)).T.contiguous()
        return TrunkOutputs(
            self.modulation(hidden).T.contiguous(),
            heads.view(sum(self.head_sizes), -1, *inputs.shape[:2]),
            self.curves.compute_parameters(rows) if mean_parameters is None else mean_parameters,
        )

    def predict_entries(self, trunk: TrunkOutputs, entries: EntryInputs) -> EntryMixture:
        # In here features come first: on a CPU, operations along short rows are slow.
        modulation, heads, mean_parameters = trunk
        mean_weights, scale_weights, outputs, *history_weights = heads.split(self.head_sizes)
        curves, positions = self.curves, entries.positions
        response_count, shape = len(curves.log_sd), heads.shape[2:]

        corrections = mean_weights.flatten(2).permute(1, 2, 0)
        lagged = (positions - torch.tensor([0, *self.lags])[:, None]).clamp(min=0)
        curve = curves.predict_mean(mean_parameters, corrections, lagged.flatten())
        curve = curve.view(response_count, *shape, *lagged.shape).movedim(3, 0)
        embedding = self.embedding.view(response_count, -1, EMBEDDING_SIZE + 1)[:, positions]
        log_sd = scale_weights.flatten(2).permute(1, 2, 0) @ curves.scale_basis[..., positions]
        log_sd = log_sd + (curves.log_sd[:, positions] + embedding[..., -1])[:, None]
        mean, variance = self._add_history(
            curve, (2 * log_sd.clamp(-12, 12)).exp().unflatten(1, shape), entries, *history_weights
        )

        features = torch.cat([self.position_features[:, positions], embedding[..., :-1]], dim=2)
        position_weights, mean_weights = self.position_first.tensor_split([-1], dim=1)
        hidden = _apply_weights(position_weights, features.permute(2, 0, 1))[:, :, None, None]
        if self.head_sizes[3]:
            hidden = hidden + self._embed_entries(entries)[:, :, :, None]
        first_shift, gain, shift = modulation.view(3, ENTRY_WIDTH, 1, *shape, 1)
        hidden = (
            (hidden + first_shift).flatten(1).addmm_(mean_weights, saturate(mean).reshape(1, -1))
        )
        hidden = (self.entry_second @ F.hardswish(hidden)).view(-1, *mean.shape)
        hidden = F.hardswish((hidden * (1 + gain)).add_(shift))
        outputs = outputs + self.initial_outputs.view(-1, 1, 1, 1)
        logits, offsets, log_sds = (
            outputs[..., None] + _apply_weights(self.entry_last, hidden)
        ).chunk(3)

        offset_scale = curves.log_sd[:, None, None, positions].exp()
        variances = variance * (2 * log_sds.clamp(-12, 12)).exp() + MIN_SD**2
        means = torch.addcmul(mean, offsets, offset_scale)
        return EntryMixture(logits - logits.logsumexp(dim=0), means, variances.log() / 2)

    def _add_history(
        self,
        curve: Tensor,
        variance: Tensor,
        entries: EntryInputs,
        lag_weights: Tensor,
        average_weights: Tensor,
        volatility_weights: Tensor,
        effect_weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance (R, n, K, E).

        `curve` (1 + lags, R, n, K, E) is the mean given x alone, at each entry and at its lags.
        """
        mean, lag_count = curve[0], len(self.lags)
        if not len(lag_weights):
            return mean, variance

        values = torch.cat([entries.values[None], entries.history[:lag_count]])[:, :, :, None]
        expected = F.pad(curve, (0, 0) * 3 + (self.covariate_count, 0))
        residuals = (values.nan_to_num() - expected) * values.isfinite()
        source_sd = F.pad(self.typical_sd, (self.covariate_count, 0), value=1)
        gains = (self.typical_sd[:, None] / source_sd).repeat(1, 1 + lag_count)
        gains = gains * self.feature_mask[:, : gains.shape[1]]
        lag_weights = lag_weights * gains.T[..., None, None]
        mean = mean + (lag_weights[..., None] * residuals.flatten(0, 1)[:, None]).sum(dim=0)
        if not lag_count:
            return mean, variance

        if self.history.regressors is not None:
            slopes = lag_weights[: len(entries.values)]
            shift, factor = self._predict_effects(effect_weights, entries, slopes, expected[0])
            return mean + shift, variance * factor

        own = entries.history[lag_count:, self.covariate_count :, :, None][: 2 * len(DECAYS)]
        averages, variances = own.chunk(2)
        gain = self.typical_sd.clamp(max=1).view(-1, 1, 1, 1)
        # In proportion to the running sum, as a count of earlier successes is.
        total = averages[-1] * entries.positions * (SUM_GAIN / self.curves.log_sd.shape[1])
        total_weights, average_weights = (gain * average_weights[..., None]).tensor_split([1])
        mean = mean + (average_weights * (averages - mean)).sum(dim=0) + total_weights[0] * total
        weights = gain**2 * (4 * volatility_weights[..., None] - 4).clamp(max=5).exp()
        return mean, variance + (weights * (variances + (averages - mean).square())).sum(dim=0)

    def _predict_effects(
        self, weights: Tensor, entries: EntryInputs, slopes: Tensor, expected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A response has `slopes` (C, R, n, K) on the channels less `expected` (C, n, K, 1)."""
        channel_count, regressors = len(slopes), self.history.regressors or ()
        slopes = torch.eye(channel_count)[:, self.covariate_count :, None, None] - slopes
        intercept = (slopes[..., None] * expected[:, None]).sum(dim=0)
        is_covariate = torch.arange(channel_count)[:, None, None] < self.covariate_count
        values, sums = entries.values.nan_to_num(), entries.history[-self.history.sum_count :]
        return predict_effects(weights, regressors, values * is_covariate, sums, slopes, intercept)

    def _embed_entries(self, entries: EntryInputs) -> Tensor:
        """Return the first layer's share of the earlier entries, (ENTRY_WIDTH, R, n, E)."""
        features = [entries.values[None]]
        if self.lags:
            stop = len(self.lags) + 2 * len(DECAYS)
            ends = [stop - len(DECAYS), stop, len(entries.history) - self.history.sum_count]
            levels, variances, rest, _ = entries.history.tensor_split(ends)
            features += [levels, (variances + MIN_SD).log() / 4, rest]
        stacked = saturate(torch.cat(features).flatten(0, 1).nan_to_num())
        weights = self.entry_first.view(ENTRY_WIDTH, -1, len(stacked)) * self.feature_mask
        return _apply_weights(weights.flatten(0, 1), stacked).unflatten(0, (ENTRY_WIDTH, -1))


def _apply_weights(weights: Tensor, features: Tensor) -> Tensor:
    """Return weights (O, I) applied to the first axis of `features` (I, ...)."""
    return (weights @ features.flatten(1)).unflatten(1, features.shape[1:])


def _create_weights(output_count: int, input_count: int) -> nn.Parameter:
    bound = (1.5 / input_count) ** 0.5
    return nn.Parameter(nn.init.uniform_(torch.empty(output_count, input_count), -bound, bound))


def _compute_position_features(curves: Curves, grid: tuple[int, ...]) -> Tensor:
    """Return (R, T, P): each position's channel, coordinates, scale and leading curves."""
    response_count, length = curves.log_sd.shape
    axes = [torch.linspace(-1.7, 1.7, side, device="cpu") for side in grid]
    coordinates = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
    leading = [basis[:, :POSITION_CURVE_COUNT] for basis in (curves.mean_basis, curves.scale_basis)]
    varying = [coordinates.expand(response_count, -1, -1), curves.log_sd[:, None], *leading]
    features = torch.cat(varying, dim=1)
    features = features - features.mean(dim=2, keepdim=True)
    # A function of the position that is constant but for sampling noise stays small.
    floors = torch.cat([part.square().mean(dim=2, keepdim=True) for part in varying], dim=1)
    floors[:, len(grid)] = 1
    features = features * (features.square().mean(dim=2, keepdim=True) + floors / 4 + 1e-20).rsqrt()
    channels = torch.eye(response_count, device="cpu")[..., None].expand(-1, -1, length)
    return torch.cat([channels, features], dim=1).mT.contiguous()
