"""File name suffixes, some of which have two parts. This module has no slow imports."""

from pathlib import Path

TIFF_SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
SEGY_SUFFIXES = (".sgy", ".segy")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", *TIFF_SUFFIXES, *NIFTI_SUFFIXES)
MAP_SUFFIXES = TIFF_SUFFIXES + NIFTI_SUFFIXES + SEGY_SUFFIXES  # written with a mean and an sd


def get_suffix(path: Path) -> str:
    """Return the suffix in lower case, with both parts of one such as .nii.gz."""
    double = "".join(path.suffixes[-2:]).lower()
    return double if double in TIFF_SUFFIXES + NIFTI_SUFFIXES else path.suffix.lower()


def get_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(get_suffix(path))]


def insert_before_suffix(path: Path, word: str) -> Path:
    """Return draws.mean.nii.gz for the `path` draws.nii.gz and the `word` "mean"."""
    stem = get_stem(path)
    return path.with_name(f"{stem}.{word}{path.name[len(stem) :]}")
