"""What every kind of model must do, on a GPU if there is one. A new kind is one line in KINDS.

In each problem, every value of x and y is one common level plus its own noise. A batch of either
may be an array, a list of arrays of unequal lengths, or a dict of those.
"""

import io
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from conftest import fit_flow
from scipy import stats
from torch import nn

import twistflow

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
PRIOR_SD, NOISE, LEVELS = 4.0, 0.8, np.array([-4.0, 4.0])
FIELD = (4, 4)


def map_parts(function, value):
    if isinstance(value, dict):
        return {name: map_parts(function, part) for name, part in value.items()}
    return function(value)


def select_rows(batch, index):
    return map_parts(lambda part: part[index], batch)


def flatten_parts(value, leading_axes=1):
    """All the parts side by side, on one axis after the `leading_axes`."""
    parts = value.values() if isinstance(value, dict) else [value]
    return np.concatenate([part.reshape(*part.shape[:leading_axes], -1) for part in parts], axis=-1)


def simulate_batch(levels, shape, rng):
    """A batch. `shape` is a tuple, a function of (levels, rng), or a dict of those."""

    def simulate_part(shape):
        if callable(shape):
            return shape(levels, rng)
        return rng.normal(levels.reshape(-1, *[1] * len(shape)), NOISE, (len(levels), *shape))

    return map_parts(simulate_part, shape)


def simulate_with_gaps(levels, rng):
    y = simulate_batch(levels, (4,), rng)
    y[::2, -1] = np.nan
    return y


def simulate_ragged(levels, rng):
    return [rng.normal(level, NOISE, 3 + row % 2) for row, level in enumerate(levels)]


def simulate_series(levels, rng):
    """Steps of (time, value), at irregular times."""
    return [np.c_[np.sort(rng.random(len(one))), one] for one in simulate_ragged(levels, rng)]


def simulate_groups(levels, rng):
    return [simulate_ragged(np.full(2 + row % 2, level), rng) for row, level in enumerate(levels)]


def keep_even_columns(x):
    return x[..., ::2]


class UserNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 4)
        )

    def forward(self, x_t, y_s, t, s):
        return self.layers(torch.column_stack([x_t, y_s, t, s])).chunk(2, dim=1)


@dataclass
class Kind:
    """`user_modules` makes what `load` needs again. `density_error` is in `log_prob`'s error.

    `slope` is that of the draws' mean against the level, and `max_sd` limits their sd.
    """

    x: object = (2,)
    y: object = (2,)
    config: dict | None = None
    options: dict | None = None
    steps: int = 4
    user_modules: object = dict
    distill_steps: int = 0
    density_error: str = ""
    slope: float = 1.0
    max_sd: float = 2 * NOISE

    def simulate_pairs(self, levels, rng):
        x = simulate_batch(levels, self.x, rng)
        if operator := (self.options or {}).get("operator"):
            return x, rng.normal(operator(x), NOISE)
        return x, simulate_batch(levels, self.y, rng)

    def simulate(self, count, rng):
        return self.simulate_pairs(rng.normal(0, PRIOR_SD, count), rng)

    def create_modules(self, seed):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return self.user_modules()

    def fit(self, rng):
        model = fit_flow(
            *self.simulate(1000, rng),
            {"width": 8, "blocks": 1} | (self.config or {}) | self.create_modules(0),
            steps=self.steps,
            device=None,
            validation=self.simulate(30, rng),
            **self.options or {},
        )
        if self.distill_steps:
            pairs = self.simulate(200, rng)
            return twistflow.distill(model, *pairs, steps=self.distill_steps, progress=False)
        return model

    def load(self, path):
        operator = (self.options or {}).get("operator")
        return twistflow.load(path, operator=operator, **self.create_modules(1))


FAST = {"width": 32, "learning_rate": 0.01}
BIASED = {"slope": 0.7, "max_sd": 3.6}  # as the paper's sampler is
KINDS = {
    "vector": Kind(),
    "scalar": Kind((), ()),
    "bounded": Kind(options={"bounds": (-20, 20)}),
    "twist": Kind((), (), FAST, {"method": "twist"}, 200, density_error="method='auto'", **BIASED),
    "conditional": Kind(config=FAST, options={"method": "conditional"}, steps=200),
    "distilled vector": Kind(distill_steps=20),
    "distilled field": Kind(FIELD, FIELD, distill_steps=4, density_error="teacher"),
    "ensemble": Kind(options={"ensemble": 2}),
    "trials": Kind(y=simulate_with_gaps, config={"y_axes": "s"}, steps=40),
    "missing entries": Kind(y=simulate_with_gaps, config={"missing": True}, steps=40),
    "named parts": Kind({"a": (), "b": (2,)}, {"u": (2,), "v": ()}),
    "ragged trials": Kind(y=simulate_ragged, steps=40),
    "parts with trials": Kind(y={"level": (), "trials": simulate_ragged}, steps=40),
    "ragged series": Kind(y=simulate_series, config={"y_axes": "tc"}, steps=40),
    "groups": Kind(y=simulate_groups, config={"y_axes": "ss"}, steps=40),
    "periodic": Kind(config={"periodic": [0]}, options={"bounds": {0: (-25, 25)}}),
    "wide table": Kind(y=(300,)),
    "two series": Kind(y=(8, 2)),
    "user encoder": Kind(user_modules=lambda: {"encoder": nn.Linear(2, 3)}, steps=40),
    "user network": Kind(
        config=FAST, user_modules=lambda: {"network": UserNetwork()}, steps=300, max_sd=2.5
    ),
    "field from a field": Kind(FIELD, FIELD),
    "field from a vector": Kind(FIELD),
    "bounded field": Kind(FIELD, options={"bounds": (-20, 20)}),
    "vector from a field": Kind(y=FIELD),
    "operator": Kind(FIELD, options={"operator": keep_even_columns, "noise": NOISE}),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(scope="module")
def model(kind):
    return kind.fit(np.random.default_rng(0))


@pytest.fixture
def pair(kind, rng):
    """A batch of two pairs that are far apart."""
    return kind.simulate_pairs(LEVELS, rng)


def draw_samples(model, y, seed=0):
    return flatten_parts(model.posterior(y).sample(4, seed=seed), leading_axes=0)


def test_each_observation_gets_its_own_draws(kind, model, pair):
    (x, y), count = pair, 50
    together = model.posterior(y).sample(count, seed=0)
    assert map_parts(np.shape, together) == map_parts(lambda part: (2, count, *part.shape[1:]), x)
    for row, level in enumerate(LEVELS):
        alone = model.posterior(select_rows(y, row)).sample(count, seed=1)
        assert map_parts(np.shape, alone) == map_parts(np.shape, select_rows(together, row))
        alone, batched = flatten_parts(alone), flatten_parts(select_rows(together, row))
        assert alone.mean() == pytest.approx(kind.slope * level, abs=2 * NOISE)
        assert batched.mean() == pytest.approx(alone.mean(), abs=0.7 * alone.std())
        for draws in (alone, batched):
            assert 0.7 * NOISE < draws.std(axis=0).mean() < kind.max_sd


def test_a_seed_fixes_the_draws(model, pair):
    y, state = select_rows(pair[1], 0), torch.get_rng_state()
    first = draw_samples(model, y)
    assert np.array_equal(first, draw_samples(model, y))
    assert np.array_equal(first, draw_samples(model, select_rows(pair[1], slice(1))))
    assert (first != draw_samples(model, y, seed=1)).all()
    assert torch.equal(state, torch.get_rng_state())


def test_a_saved_model_gives_the_same_draws(kind, model, pair, tmp_path):
    model.save(tmp_path / "model")
    assert np.array_equal(
        draw_samples(kind.load(tmp_path / "model"), pair[1]), draw_samples(model, pair[1])
    )


def test_the_summary_is_that_of_the_draws(model, pair):
    posterior = model.posterior(select_rows(pair[1], 1))
    _, *lines = str(posterior.summary(50, seed=0)).splitlines()
    mean, sd, low, median, high = np.array([line.split()[-5:] for line in lines], float).T
    draws = flatten_parts(posterior.sample(50, seed=0))
    assert draws.min() < low.min() < high.max() < draws.max()
    assert ((low < median) & (median < high)).all()
    assert high - low == pytest.approx(3.3 * sd, rel=0.3)
    # A row is one variable, or one channel's average.
    parts = map_parts(lambda part: part.reshape(50, -1), posterior.sample(50, seed=0))
    means = flatten_parts(
        map_parts(lambda part: np.append(part.mean(axis=0), part.mean()), parts), leading_axes=0
    )
    assert np.abs(mean[:, None] - means).min(axis=1) == pytest.approx(0, abs=2e-3)
    low, high = model.posterior(pair[1]).summary(50)
    assert (low.table[:, 0] < 0).all()
    assert high.table[:, 0] == pytest.approx(mean, abs=sd.max())


def test_check_tells_true_pairs_from_shifted_ones(kind, model, rng):
    x, y = kind.simulate(40, rng)
    true, shifted = (
        twistflow.check(model, side, y, draws=19)
        for side in (x, map_parts(lambda x: 0.5 * x + 8, x))
    )
    assert true.informative
    assert true.metrics["coverage_90"] > 0.75
    assert 0.4 * NOISE < true.metrics["crps"] < 1.5 * NOISE
    assert shifted.verdict == "biased"


@pytest.mark.parametrize("kind", ["ragged series", "groups"], indirect=True)
def test_check_observation_finds_an_outlier_in_a_y_of_any_size(model, pair):
    y = pair[1][1]
    assert twistflow.check_observation(model, y, replicates=199).verdict == "fits"
    y[1][-1] += 15 * NOISE
    report = twistflow.check_observation(model, y, replicates=199)
    assert report.verdict == "does not fit"
    assert report.mask[1].any()


def test_a_plot_shows_its_posterior(model, pair):
    def render_plot(row):
        posterior, file = model.posterior(select_rows(pair[1], row)), io.BytesIO()
        twistflow.plot(posterior, select_rows(pair[0], 0), n=16).savefig(file, format="raw", dpi=20)
        return file.getvalue()

    assert render_plot(0) != render_plot(1)


def test_log_prob_is_the_density_of_the_draws_or_says_why_not(kind, model, pair):
    y = pair[1]
    if kind.density_error:
        with pytest.raises(twistflow.InputError, match=kind.density_error):
            model.posterior(y).log_prob(pair[0])
        return
    batch = model.posterior(y, twist=0)
    alone = model.posterior(select_rows(y, 1), twist=0)
    points = batch.sample(3, seed=1)
    log_probs = batch.log_prob(points)
    assert log_probs.shape == (2, 3)
    assert alone.log_prob(select_rows(points, 1)) == pytest.approx(log_probs[1], abs=0.02)
    draws = flatten_parts(alone.sample(1000, seed=0))  # nearly Gaussian
    gaussian = stats.multivariate_normal(draws.mean(axis=0), np.cov(draws.T))
    assert log_probs[1].mean() == pytest.approx(
        gaussian.logpdf(flatten_parts(select_rows(points, 1))).mean(), abs=0.5
    )


@pytest.mark.parametrize(
    "name",
    [
        "bounded",
        "distilled vector",
        "trials",
        "user encoder",
    ],
)
def test_training_finds_two_modes_that_no_gaussian_start_has(name, rng):
    """y shows the level's size and not its sign, so a Gaussian has 38% of its mass in the gap."""
    kind = KINDS[name]

    def simulate(count):
        sizes = rng.uniform(2, 6, count)
        signs = rng.choice([-1, 1], count)
        return simulate_batch(signs * sizes, kind.x, rng), simulate_batch(sizes, kind.y, rng)

    config = {"width": 32, "blocks": 2, "batch_size": 256, "learning_rate": 0.015}
    config |= (kind.config or {}) | kind.create_modules(0)
    model = fit_flow(*simulate(2000), config, steps=200, device=None, **kind.options or {})
    if kind.distill_steps:
        model = twistflow.distill(model, *simulate(300), passes=2, steps=100, progress=False)
    y = select_rows(simulate_batch(np.array([4.0, 4.0]), kind.y, rng), 1)
    levels = flatten_parts(model.posterior(y).sample(500, seed=0)).mean(axis=1)
    assert np.mean(np.abs(levels) < 2) < 0.15
    assert np.mean(levels > 0) == pytest.approx(0.5, abs=0.15)
