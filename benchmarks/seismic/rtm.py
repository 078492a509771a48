"""Seismic pairs at the paper's grid, against the route of Deepwave's RTM tutorial, on one thread.

python -m benchmarks rtm

Ours makes gathers, and its models share each shot's solve in the background. The tutorial's makes
the plain image alone, and shares nothing.
"""

import resource
import time
from dataclasses import replace
from unittest import mock

import deepwave
import numpy as np
import torch

from benchmarks.common import create_parser, print_table
from twistflow.seismic.modeling.migration import apply_taper, balance_gathers
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.pairs import create_seismic_jobs
from twistflow.seismic.survey import DT, PRESETS

MODEL_COUNT, SHOT_COUNT = 16, 2


def compute_tutorial_image(solver, velocity, background):
    """Model d and d₀, then differentiate `scalar_born`, all at Deepwave's defaults."""
    survey, scatter = solver.survey, torch.zeros_like(background, requires_grad=True)
    for number in range(survey.source_count):
        source, receivers = (torch.from_numpy(one.cells)[None] for one in solver.get_points(number))
        shot = {
            "source_amplitudes": solver.signature[None, None],
            "source_locations": source,
            "receiver_locations": receivers,
            "pml_freq": survey.frequency,
            "max_vel": survey.max_velocity,
        }
        true, predicted = (
            deepwave.scalar(v, survey.spacing, DT, **shot)[-1] for v in (velocity, background)
        )
        shot["sc_receiver_locations"] = shot.pop("receiver_locations")
        born = deepwave.scalar_born(background, survey.spacing, DT, dv=scatter, **shot)[-1]
        born.backward(apply_taper(solver.survey, true - predicted))
    return balance_gathers(solver.survey, scatter.grad, background)


def main():
    job, _ = create_seismic_jobs(
        PRESETS["paper"].with_options(source_count=SHOT_COUNT, snr=np.inf), None, 100, 0, 0, "cpu"
    )
    job = replace(job, model_ids=job.model_ids[:MODEL_COUNT])
    start_time = time.process_time()
    with mock.patch.multiple("twistflow.seismic.pairs", PHASE_ERROR=0, GAIN_ERROR=0):
        pairs = job.make_part(0)
    ours = (time.process_time() - start_time) / MODEL_COUNT / SHOT_COUNT
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    solver, start_time = WaveSolver(job.survey, torch.device("cpu")), time.process_time()
    image = compute_tutorial_image(
        solver, solver.to_tensor(pairs["x"][0]), solver.to_tensor(job.background)
    )
    theirs = (time.process_time() - start_time) / SHOT_COUNT
    # Deepwave's gradient in an edge cell also holds that of the absorbing layer beyond it.
    gaps = (
        np.linalg.norm((pairs["y"][0, job.survey.offset_count // 2] - image)[cells])
        / np.linalg.norm(image[cells])
        for cells in (np.s_[:], np.s_[1:-1, 1:-1])
    )
    header = [
        "CPU-seconds a shot",
        "The tutorial's",
        "Ratio",
        "Difference",
        "Without the edge cells",
        "Peak GB",
    ]
    print_table(header, [(ours, theirs, theirs / ours, *(f"{gap:.2%}" for gap in gaps), memory)])


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    main()
