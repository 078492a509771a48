"""The stored model and pairs files of each format."""

from pathlib import Path

import twistflow

FIXTURES = Path(__file__).parent / "fixtures"


def load_and_resave(name, tmp_path, version=1, **options):
    """Return the stored model, and the same model after this version has saved it again."""
    model = twistflow.load(FIXTURES / f"{name}-{version}.safetensors", device="cpu", **options)
    model.save(tmp_path / "again")
    return model, twistflow.load(tmp_path / "again", device="cpu", **options)
