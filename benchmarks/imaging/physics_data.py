"""The images and scanners of `physics`. Training and test images never share a source."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

SIDE, PATCH = 64, 48


def make_phantoms(count, seed):
    """A body with a dense rim and 5 to 12 inclusions, all ellipses, in [0, 1]."""
    rng = np.random.default_rng(seed)
    u, v = np.meshgrid(*[np.linspace(-1, 1, 2 * SIDE, dtype=np.float32)] * 2)

    def compute_squared_radius(centre, axes):
        angle = rng.uniform(0, np.pi)
        cos, sin, (a, b), (du, dv) = (
            float(np.cos(angle)),
            float(np.sin(angle)),
            axes.tolist(),
            centre.tolist(),
        )
        along, across = (u - du) * cos + (v - dv) * sin, (v - dv) * cos - (u - du) * sin
        return (along / a) ** 2 + (across / b) ** 2

    def make_phantom():
        body = compute_squared_radius(rng.uniform(-0.05, 0.05, 2), rng.uniform(0.65, 0.92, 2))
        image = np.full_like(u, rng.uniform(0.25, 0.45))
        for _ in range(rng.integers(5, 13)):
            inside = (
                compute_squared_radius(rng.uniform(-0.55, 0.55, 2), rng.uniform(0.04, 0.32, 2)) < 1
            )
            image[inside] += rng.uniform(-0.25, 0.4)
        image[body > rng.uniform(0.8, 0.92)] = rng.uniform(0.7, 1)
        return (image.clip(0.02, 1) * (body < 1)).reshape(SIDE, 2, SIDE, 2).mean(axis=(1, 3))

    return np.stack([make_phantom() for _ in range(count)])


def make_polygons(count, seed):
    """A disc that holds 4 to 9 opaque convex polygons, each of a density of its own, in [0, 1]."""
    rng = np.random.default_rng(seed)
    cells = np.stack(np.meshgrid(*[np.linspace(-1, 1, 2 * SIDE, dtype=np.float32)] * 2), axis=-1)

    def make_image():
        is_body = np.linalg.norm(cells, axis=-1) < rng.uniform(0.8, 0.95)
        image = np.full(is_body.shape, rng.uniform(0.15, 0.4), np.float32)
        for side_count in rng.integers(3, 7, rng.integers(4, 10)):
            turns = (np.arange(side_count) + rng.uniform(-0.2, 0.2, side_count)) / side_count
            angles = 2 * np.pi * (turns + rng.random())
            normals = np.stack([np.cos(angles), np.sin(angles)])
            distances = (cells - rng.uniform(-0.5, 0.5, 2)) @ normals
            image[(distances < rng.uniform(0.04, 0.25, side_count)).all(axis=-1)] = rng.random()
        return (image * is_body).reshape(SIDE, 2, SIDE, 2).mean(axis=(1, 3))

    return np.stack([make_image() for _ in range(count)])


def load_brain_slices():
    """Coronal slices, 1 mm apart and with 3 mm pixels, of the MNI ICBM152 2009a T1 template.

    Returns those for training, their positions, and a slab of 50 that lies 6 mm from any of them.
    """
    import nibabel

    directory = Path(importlib.util.find_spec("nilearn").origin).parent / "datasets" / "data"
    volume = nibabel.load(
        directory / "mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
    ).get_fdata()
    slices = np.pad(volume[2:194], [(0, 0), (0, 0), (3, 0)]).transpose(1, 2, 0)[:, ::-1]
    slices = slices.reshape(-1, SIDE, 3, SIDE, 3).mean(axis=(2, 4)) / volume.max()
    positions = np.r_[32:125, 185:203]
    return slices[positions].astype(np.float32), positions, slices[130:180].astype(np.float32)


def make_line_masks(count, seed):
    """A quarter of the lines of centred k-space: the middle 6, and 10 others at random."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, SIDE, SIDE), np.float32)
    middle = np.arange(SIDE // 2 - 3, SIDE // 2 + 3)
    for mask in masks:
        others = rng.choice(np.setdiff1d(np.arange(SIDE), middle), SIDE // 4 - 6, replace=False)
        mask[:, np.r_[middle, others]] = 1
    return masks


def load_micrographs():
    """Training patches with the tile that each came from, and a 512×512 micrograph, in [0, 1].

    The patches are from scikit-image's cell and from the left half of its immunohistochemistry, so
    only the right half of the latter may be scored.
    """
    from skimage import data

    tissue = 1 - data.immunohistochemistry().mean(axis=2, dtype=np.float32) / 255
    cell = data.cell()[256:512, 256:512].astype(np.float32) / 255
    tiles = np.concatenate([extract_windows(image, 85, 85) for image in (tissue[:, :256], cell)])
    patches = np.stack([extract_windows(tile, PATCH, 6) for tile in tiles])
    groups = np.arange(len(tiles)).repeat(patches.shape[1])
    return patches.reshape(-1, PATCH, PATCH), groups, tissue


def extract_windows(image, side, stride):
    views = np.lib.stride_tricks.sliding_window_view(image, (side, side))
    return views[::stride, ::stride].reshape(-1, side, side)


def apply_blur(x, sd=1.5):
    """Gaussian, with reflected edges, of a batch (n, H, W) of any size."""
    taps = torch.exp(-((torch.arange(-5, 6).to(x) / sd) ** 2) / 2)
    taps = (taps / taps.sum()).expand(len(x), 1, 1, -1)
    padded = F.pad(x[None], [5] * 4, mode="reflect")
    return F.conv2d(F.conv2d(padded, taps, groups=len(x)), taps.mT, groups=len(x))[0]


def apply_microscope(x):
    """Expected counts: 50 photons from a white pixel, over a background of 1."""
    return 50 * apply_blur(x) + 1


def apply_saturation(x):
    return torch.tanh(3 * apply_blur(x))
