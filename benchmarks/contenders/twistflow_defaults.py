"""twistflow at its defaults, as a contender."""

import torch

from twistflow import Config, fit

torch.set_num_threads(1)


class Twistflow:
    def __init__(self, case, seed):
        config = Config(y_axes="sv") if case.kind == "trials" else Config()
        options = {"config": config, "seed": seed, "device": "cpu", "progress": False}
        self.model = fit(
            case.x, case.y, bounds=dict(enumerate(map(tuple, case.bounds.T))), **options
        )

    def sample(self, y, count):
        return self.model.posterior(y).sample(count, seed=0)

    def save(self, path):
        self.model.save(path)
