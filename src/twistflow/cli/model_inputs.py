"""Reading files in a fitted model's layout. Commands import this module when they run."""

from dataclasses import replace
from pathlib import Path

from twistflow.io.images.format import ImageFormat
from twistflow.io.reading import ColumnSelection, PairData, read_pairs
from twistflow.posterior.model import Model
from twistflow.spaces.groups import GroupValues
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space

type ValueRange = tuple[float, float] | None


def get_image_formats(model: Model, value_range: ValueRange) -> tuple[ImageFormat, ImageFormat]:
    """Return the formats of x's and y's images. `value_range` overrides the model's."""
    files = [model.problem.get(f"{side}_files", {}) for side in "xy"]
    value_range = value_range or model.problem.get("value_range")
    if not value_range and model.x.grid and not any(files) and model.x.limits.isfinite().all():
        value_range = float(model.x.limits.min()), float(model.x.limits.max())
    elif not value_range and not model.x.grid and not model.y.grid:
        value_range = 0.0, 1.0
    x_format, y_format = (
        ImageFormat(
            channels=len(space.names) if len(space.names) in (1, 3) else None,
            value_range=(float(value_range[0]), float(value_range[1])) if value_range else None,
            orientation=record.get("orientation"),
        )
        for space, record in zip((model.x, model.y), files, strict=True)
    )
    has_counts = model.physics is not None and model.physics.has_count_data
    return x_format, replace(y_format, counts=has_counts)


def read_model_pairs(
    model: Model,
    paths: list[Path],
    selection: ColumnSelection,
    value_range: ValueRange,
    max_pair_count: int | None = None,
) -> PairData:
    return read_pairs(
        paths,
        selection,
        get_image_formats(model, value_range),
        spaces=(_create_x_space(model), model.y),
        settings=model.physics.setting_spaces if model.physics else None,
        max_pair_count=max_pair_count,
    )


def _create_x_space(model: Model) -> Space:
    """Return the space of x in a file, which includes any parts with an entry for each group."""
    if model.effects is None:
        return model.x
    assert isinstance(model.x, Parts)
    assert isinstance(model.effects.x, Parts)
    effects = [
        GroupValues(
            one.label, (1, *one.shape), f"s{one.axes}", one.names, one.units, one.named, one.dtype
        )
        for one in model.effects.x.members
    ]
    return Parts.from_members("x", (*model.x.members, *effects))
