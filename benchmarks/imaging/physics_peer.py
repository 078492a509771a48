"""deepinv's DiffPIR and DPS on a CT problem of `physics`, at equal training time.

    python -m benchmarks physics_peer {ct,polygons,FILE.npz} [--steps N]

It takes the model of `physics` with the same arguments, and trains the peers' denoiser for as many
CPU-seconds. That is deepinv's DRUNet on the same images with their flips and rotations, with the
preconditioning of Karras et al. (2022). Both peers take 100 steps, and are tuned on training
images.
"""

import itertools
import sys
import time
from functools import partial

import deepinv
import torch

from benchmarks.common import create_parser
from benchmarks.imaging.physics import (
    compute_mean_step,
    create_problem,
    get_cache_path,
    load_or_train_model,
)
from benchmarks.tables import record_table
from twistflow.devices import has_fast_bfloat16
from twistflow.stats.ensemble import compute_fair_crps

TEST_COUNT, DRAW_COUNT = 10, 3  # the fair CRPS is unbiased for any number of draws above 1
TUNING_COUNT, TUNING_DRAW_COUNT, STEP_COUNT = 2, 2, 100
DIFFPIR_SETTINGS = list(itertools.product((1, 3, 10, 30), (0.3, 1.0)))  # lambda_ and zeta
DPS_WEIGHTS = (1, 3, 10, 30, 100)


class Denoiser(torch.nn.Module):
    def __init__(self, images):
        super().__init__()
        self.sd, self.mean = map(float, torch.std_mean(images))
        self.net = deepinv.models.DRUNet(1, 1, nc=(16, 32, 48, 64), nb=1, pretrained=None)
        self.net.to(memory_format=torch.channels_last)

    def forward(self, noisy, sigma, **_):
        sigma = torch.as_tensor(sigma).float().reshape(-1, 1, 1, 1).clamp(min=1e-3)
        total, centred = (sigma**2 + self.sd**2).sqrt(), noisy - self.mean
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16(noisy.device)):
            inputs = torch.cat([centred / total, (sigma.log() / 2 + 1).expand_as(noisy)], dim=1)
            output = self.net.forward_unet(inputs.contiguous(memory_format=torch.channels_last))
        return (
            self.mean + (self.sd / total) ** 2 * centred + sigma * self.sd / total * output.float()
        )


def train_denoiser(images, seconds, path):
    torch.manual_seed(0)
    denoiser = Denoiser(images)
    if not path.exists():
        optimizer, start_time = torch.optim.AdamW(denoiser.parameters(), 2e-3), time.process_time()
        while (progress := (time.process_time() - start_time) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = 2e-3 * min(
                0.05 + progress / 0.03, 1, (1 - progress) / 0.7
            )
            clean = images[torch.randint(len(images), (8,))].rot90(
                int(torch.randint(4, ())), (2, 3)
            )
            clean = clean.flip(2) if torch.rand(()) < 0.5 else clean
            sigma = (1.4 * torch.randn(8, 1, 1, 1) - 2.3).exp()
            error = denoiser(clean + sigma * torch.randn_like(clean), sigma) - clean
            optimizer.zero_grad()
            (error.square() * (sigma**-2 + denoiser.sd**-2)).mean().backward()
            torch.nn.utils.clip_grad_norm_(denoiser.parameters(), 1)
            optimizer.step()
        torch.save(denoiser.state_dict(), path)
    denoiser.load_state_dict(torch.load(path, weights_only=True))
    return denoiser.requires_grad_(False)


class Scanner(deepinv.physics.DecomposablePhysics):
    """The projector by its SVD, which makes each of DiffPIR's proximal steps exact and quick."""

    def __init__(self, problem):
        super().__init__()
        self.side = problem.tests.shape[-1]
        matrix = problem.operator(torch.eye(self.side**2).view(-1, self.side, self.side)).flatten(1)
        self.right, self.singular, self.left = torch.linalg.svd(matrix, full_matrices=False)

    def prox_l2(self, z, y, gamma, **_):
        misfit = y.flatten(1) @ self.left.T - z.flatten(1) @ self.right * self.singular
        step = misfit * self.singular / (self.singular**2 + 1 / gamma) @ self.right.T
        return z + step.view_as(z)


def sample_diffpir(denoiser, scanner, problem, setting, y):
    weight, zeta = setting
    fidelity = deepinv.optim.data_fidelity.L2()
    sampler = deepinv.sampling.DiffPIR(
        denoiser, fidelity, problem.noise, max_iter=STEP_COUNT, zeta=zeta, lambda_=weight
    )
    start = torch.full((len(y), 1, *problem.tests.shape[1:]), denoiser.mean)
    return sampler(y, scanner, x_init=start)


def sample_dps(denoiser, problem, weight, y):
    physics = deepinv.physics.Physics(problem.operator)
    sampler = deepinv.sampling.DPS(denoiser, num_steps=STEP_COUNT, weight=weight)
    return sampler(y[:, None], physics, x_init=(len(y), 1, *problem.tests.shape[1:]))


def score_sampler(sample, problem, x, seed, draw_count):
    """Return the CRPS, roughness and draws a CPU-second of `sample`, a map from y to one draw."""
    y, truth = problem.scan(x, seed)[1], torch.tensor(x)
    start_time = time.process_time()
    draws = sample(y.repeat_interleave(draw_count, dim=0)).detach().float().clamp(min=0)
    rate = len(draws) / (time.process_time() - start_time)
    draws = draws.reshape(len(x), draw_count, *x.shape[1:])
    crps = compute_fair_crps(draws.flatten(2), truth.flatten(1)).mean().nan_to_num(torch.inf)
    return float(crps), float(compute_mean_step(draws) / compute_mean_step(truth)), rate


def tune_sampler(sample, settings, problem):
    """Return the setting of `sample` that has the lowest CRPS on training images."""

    def compute_crps(setting):
        x = problem.tuning[:TUNING_COUNT]
        crps = score_sampler(partial(sample, setting), problem, x, 2, TUNING_DRAW_COUNT)[0]
        print(setting, crps, file=sys.stderr)
        return crps

    return min(settings, key=compute_crps)


def generate_rows(name, steps):
    problem = create_problem(name)
    model, seconds = load_or_train_model(name, problem, steps)
    score = partial(
        score_sampler, problem=problem, x=problem.tests[:TEST_COUNT], seed=1, draw_count=DRAW_COUNT
    )
    yield "twistflow", *score(lambda y: model.posterior(y).sample(1, seed=0))
    yield (
        "twistflow, 19 draws a scan",
        *score(lambda y: model.posterior(y[::19]).sample(19, seed=0).flatten(0, 1), draw_count=19),
    )
    path = get_cache_path(name, f"drunet-{seconds:.0f}.pt")
    denoiser = train_denoiser(torch.tensor(problem.training)[:, None], seconds, path)
    peers = {
        "DiffPIR": (partial(sample_diffpir, denoiser, Scanner(problem), problem), DIFFPIR_SETTINGS),
        "DPS": (partial(sample_dps, denoiser, problem), DPS_WEIGHTS),
    }
    for title, (sample, settings) in peers.items():
        best = tune_sampler(sample, settings, problem)
        yield title, *score(partial(sample, best)), best


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("problem")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    header = ["Sampler", "CRPS", "Roughness", "Draws a CPU-second"]
    record_table("physics-peers", header, generate_rows(options.problem, options.steps))
