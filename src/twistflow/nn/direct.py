"""A direct reconstruction: one U-Net from a y on x's grid to an estimate of x."""

import torch
from torch import Tensor, nn

from twistflow.nn.architecture import Layout, NetworkSize
from twistflow.nn.fields import create_coordinates, limit_log_sd
from twistflow.nn.network import MixedPrecisionModule
from twistflow.nn.unet import UNet

MIN_CELL_SD = 0.02  # of y, in model units
INITIAL_LOG_SD_OFFSET = 2.0  # from `TYPICAL_LOG_SD`


class DirectNetwork(MixedPrecisionModule):
    """The U-Net's input is y with each cell standardised, and the cells' coordinates.

    That removes what all observations share, such as an acquisition footprint, and balances an
    uneven illumination.
    """

    x_mean: Tensor
    y_mean: Tensor
    y_sd: Tensor

    def __init__(self, x_layout: Layout, y_layout: Layout, size: NetworkSize) -> None:
        super().__init__()
        (x_channels, *grid), y_channels = x_layout, y_layout[0]
        self.unet = UNet(y_channels + len(grid), 2 * x_channels, tuple(grid), **size.unet_options)
        self.embedding = nn.Parameter(torch.zeros(4 * size.width))
        self.register_buffer("x_mean", torch.zeros(x_layout))
        self.register_buffer("y_mean", torch.zeros(y_layout))
        self.register_buffer("y_sd", torch.ones(y_layout))

    def fit_moments(self, x: Tensor, y: Tensor) -> None:
        """Set the cells' means and sds from flat rows in model units."""
        self.x_mean.copy_(x.mean(dim=0).view_as(self.x_mean))
        self.y_mean.copy_(y.mean(dim=0).view_as(self.y_mean))
        self.y_sd.copy_(y.std(dim=0, correction=0).view_as(self.y_sd) + MIN_CELL_SD)

    def standardize(self, y: Tensor) -> Tensor:
        """Return flat rows `y` as fields (n, channels, *grid) with standardised cells."""
        return (y.unflatten(1, self.y_mean.shape) - self.y_mean) / self.y_sd

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the estimate and the log of its sd, each (n, D), from flat rows `y`."""
        fields = self.standardize(y)
        inputs = torch.cat([fields, create_coordinates(fields)], dim=1)
        with self._create_autocast(y):
            change, log_sd = self.unet(inputs, self.embedding[None]).float().chunk(2, dim=1)
        log_sd = limit_log_sd(log_sd + INITIAL_LOG_SD_OFFSET)
        return (self.x_mean + change).flatten(1), log_sd.flatten(1)
