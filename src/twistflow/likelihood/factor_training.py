"""Training the network of one factor by maximum likelihood, on random entries of random pairs."""

import torch
from torch import Tensor

from twistflow.chunks import make_chunks
from twistflow.likelihood.encoding import Targets
from twistflow.likelihood.factor import Entries, Factor
from twistflow.likelihood.network import EntryInputs, EntryNetwork
from twistflow.training.config import TrainingConfig
from twistflow.training.deadline import Budget
from twistflow.training.loop import TrainingContext, train_module

USUAL_STEP_COUNT, LEARNING_RATE = 3000, 6e-3
WEIGHT_DECAY = 200.0
MIN_GAIN = 0.05  # in nats an observation: an error of this size shifts a posterior by 0.3 sd
MIN_ENTRY_GAIN = 0.002  # also worth more steps, since `pool` takes many short observations
BATCH_ENTRY_COUNT, MIN_BATCH_PAIR_COUNT, MAX_BATCH_PAIR_COUNT = 5120, 96, 256
MAX_TABLE_VALUE_COUNT = 2**27
MAX_VALIDATION_ENTRY_COUNT = 2**17

type _Batch = tuple[Tensor, Tensor, Entries]  # inputs, their mean's parameters, and entries


def train_factor(
    factor: Factor,
    network: EntryNetwork,
    training: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    budget: Budget,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """Return the trained weights of `network`.

    `training` and `validation` are each the network's inputs (n, I) and the block's values.
    """
    table = _EntryTable(factor, *training, MAX_TABLE_VALUE_COUNT)
    validation_table = _EntryTable(factor, *validation, MAX_TABLE_VALUE_COUNT // 8)
    cost = factor.entry_cost * factor.response_count
    entry_count = int(BATCH_ENTRY_COUNT / cost)
    pair_count = min(
        max(entry_count // table.entry_count, MIN_BATCH_PAIR_COUNT), MAX_BATCH_PAIR_COUNT
    )
    pair_count = min(pair_count, table.pair_count)

    def get_batch(step: int) -> _Batch:
        rows = table.sample_rows(pair_count, generator)
        return table.sample_entries(rows, max(entry_count // pair_count, 1), generator)

    def compute_losses(network: EntryNetwork, batch: _Batch) -> Tensor:
        inputs, mean_parameters, entries = batch
        trunk = network.run_trunk(inputs[:, None], mean_parameters)
        log_probs = network.predict_entries(trunk, entries.inputs).log_prob(entries.targets)
        return -log_probs.mean(dim=(0, 2, 3))

    rows = torch.arange(validation_table.pair_count)
    validation_entry_count = max(int(MAX_VALIDATION_ENTRY_COUNT / cost) // len(rows), 1)
    validation_batches = [
        validation_table.sample_entries(part, validation_entry_count, generator)
        for part in rows.split(pair_count)
    ]
    observed_count = table.entry_count * factor.response_count
    step_count = _count_steps(table.pair_count, observed_count)
    config = TrainingConfig(
        steps=budget.limit_steps(step_count, USUAL_STEP_COUNT),
        learning_rate=LEARNING_RATE,
        optimizer="soap",
        # Few pairs leave the network near its closed-form initial fit.
        weight_decay=min(WEIGHT_DECAY / table.pair_count / table.entry_count**0.5, 3.0),
        max_seconds=budget.max_seconds,
        min_gain=min(MIN_GAIN / observed_count, MIN_ENTRY_GAIN),
        stop_on_overfitting=True,
    )
    result = train_module(
        network,
        lambda network, batch: compute_losses(network, batch).mean(),
        get_batch,
        lambda network: torch.cat([compute_losses(network, one) for one in validation_batches]),
        config,
        TrainingContext(budget.reporter),
        label="Training the likelihood",
    )
    return {name: weight.clone() for name, weight in result.module.state_dict().items()}


def _count_steps(pair_count: int, entry_count: int) -> float:
    """Return the most steps to train for. Past a few dozen, entries add little to learn."""
    return 1000 + 2.6 * (pair_count * min(entry_count, 32)) ** 0.5


class _EntryTable:
    """All features of an entry as one row, so that a random batch is one gather.

    It holds as many of the pairs as fit in `max_value_count` values. Absent entries, such as
    padding, all share the first row.
    """

    def __init__(
        self,
        factor: Factor,
        inputs: Tensor,
        values: Tensor,
        max_value_count: int,
    ) -> None:
        self.channel_count = len(factor.order)
        history_size = self.channel_count * factor.history.feature_count
        self.has_intervals = factor.encoding.select(
            slice(factor.covariate_count, None)
        ).has_intervals
        self.response_count = factor.response_count
        target_size = factor.response_count * (3 if self.has_intervals else 1)
        self.sizes = [self.channel_count, history_size, target_size]
        self.entry_count = values[0, 0].numel()
        is_present = values.isfinite().any(dim=1).flatten(1)
        row_ends = is_present.sum(dim=1).cumsum(dim=0)
        fitting_count = int((row_ends * sum(self.sizes) <= max_value_count).sum())
        self.pair_count = min(len(values), max(fitting_count, 64))
        self.inputs, is_present = inputs[: self.pair_count], is_present[: self.pair_count]
        self.mean_parameters = factor.curves.compute_parameters(self.inputs)
        self.counts = is_present.sum(dim=1)
        self.lookup = is_present.flatten().cumsum(dim=0).view_as(is_present) * is_present
        self.table = torch.zeros(1 + int(self.counts.sum()), sum(self.sizes))
        self.table[0, : self.channel_count] = torch.nan
        for chunk in make_chunks(self.pair_count, 8 * values[0].numel()):
            entries = factor.prepare(values[: self.pair_count][chunk])
            _, lower, upper, log_width = entries.targets
            targets = [log_width, lower, upper] if self.has_intervals else [log_width]
            features = [entries.inputs.values, entries.inputs.history.flatten(0, 1)]
            features += [target[:, :, 0] for target in targets]
            own = is_present[chunk]
            self.table[self.lookup[chunk][own]] = torch.cat(features).permute(1, 2, 0)[own]
        self.positions = entries.inputs.positions
        # Where entries have no position, a batch can take only those that are present.
        self.is_packed = len(self.positions) == 1 < self.entry_count and not is_present.all()

    def sample_rows(self, count: int, generator: torch.Generator) -> Tensor:
        """Return the indices of random pairs, such that all entries are equally likely."""
        if self.is_packed:
            return self.counts.double().multinomial(count, replacement=True, generator=generator)
        return torch.randint(self.pair_count, (count,), generator=generator)

    def sample_entries(self, rows: Tensor, entry_count: int, generator: torch.Generator) -> _Batch:
        """Return the pairs at `rows`, with up to `entry_count` entries of each."""
        chosen = torch.randperm(self.entry_count, generator=generator)[:entry_count]
        if self.is_packed:
            counts, ends = self.counts[rows, None], self.lookup[rows].amax(dim=1, keepdim=True)
            levels = torch.arange(len(chosen)) + torch.rand(len(rows), 1, generator=generator)
            offsets = (levels / len(chosen) * counts).long().minimum(counts - 1)
            indices = (ends - offsets) * (counts > 0)
        else:
            indices = self.lookup[rows[:, None], chosen]
        features = self.table.index_select(0, indices.flatten()).T.contiguous()
        values, history, targets = features.view(-1, len(rows), len(chosen)).split(self.sizes)
        positions = self.positions[chosen] if len(self.positions) > 1 else self.positions
        history = history.view(len(history) // self.channel_count, *values.shape)
        responses = values[-self.response_count :, :, None]
        log_width, *ends = targets[:, :, None].split(self.response_count)
        lower, upper = ends or (responses, responses)
        entries = Entries(
            EntryInputs(positions, values, history), Targets(responses, lower, upper, log_width)
        )
        return self.inputs[rows], self.mean_parameters[:, rows], entries
