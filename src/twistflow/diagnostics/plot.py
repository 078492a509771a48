"""`plot`: figures of posteriors and draws."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from twistflow.arrays import Array
from twistflow.data.pairs import as_batch
from twistflow.devices import with_standard_defaults
from twistflow.diagnostics.plots.fields import plot_field_comparison, plot_field_summary
from twistflow.diagnostics.plots.marginals import plot_corner
from twistflow.diagnostics.plots.style import PALETTE, apply_style
from twistflow.errors import InputError
from twistflow.posterior.joint import JointPosterior
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.refinement import Refined
from twistflow.spaces.build import create_space
from twistflow.spaces.space import Space

VECTOR_DRAW_COUNT = 3000
FIELD_DRAW_COUNT = 24


@with_standard_defaults
def plot(
    posterior: Any,
    truth: Any = None,
    *,
    labels: Sequence[str] | None = None,
    variables: list[str] | None = None,
    n: int | None = None,
    seed: int = 0,
) -> Figure:
    """Return a corner plot of a vector, or a field's draws with their mean and sd.

    Args:
        posterior: A posterior, refined draws, or plain draws (n, *shape) as an array, a table or
            a dict of parts. A list of those is overlaid.
        truth: One x to mark.
        labels: One for each item of the list.
        variables: The names to show in a corner plot; by default the first 8.
        n: The number of draws from each posterior.
    """
    items = [
        item.parameters if isinstance(item, JointPosterior) else item
        for item in _to_item_list(posterior)
    ]
    if labels is None:
        labels = [f"posterior {i + 1}" for i in range(len(items))] if len(items) > 1 else [""]
    elif isinstance(labels, str):
        labels = [labels]
    if len(set(labels)) != len(labels) or len(labels) != len(items):
        raise InputError(f"labels must be {len(items)} different names, not {labels!r}.")
    space = _infer_space(items)
    draw_count = n or (FIELD_DRAW_COUNT if space.grid else VECTOR_DRAW_COUNT)
    samples = {
        str(label): _to_rows(item, space, draw_count, seed + index)
        for index, (label, item) in enumerate(zip(labels, items, strict=True))
    }
    true_row = None if truth is None else space.to_batch_rows(truth)[0][0]
    with apply_style():
        if not space.grid:
            columns = [i for name in variables or () for i in space.find_columns(name, "variables")]
            return plot_corner(space, samples, true_row, columns)
        if not isinstance(posterior, Posterior):
            return plot_field_comparison(space, samples, true_row)
        (draws,) = samples.values()
        return plot_field_summary(posterior.model, draws, true_row, posterior.rows[0])


def _to_item_list(value: Any) -> list[Any]:
    """Return the items to overlay. A long list, or a list of scalars, is one sample of draws."""
    if not isinstance(value, list | tuple):
        return [value]
    has_posterior = any(isinstance(item, Posterior | Refined) for item in value)
    has_scalar = not all(hasattr(item, "__len__") for item in value)
    if not has_posterior and (len(value) > len(PALETTE) or has_scalar):
        return [value]
    if not 1 <= len(value) <= len(PALETTE):
        raise InputError(f"plot overlays from 1 to {len(PALETTE)} posteriors, not {len(value)}.")
    return list(value)


def _infer_space(items: list[Any]) -> Space:
    for item in items:
        if isinstance(item, Posterior | Refined):
            return item.space
    first = items[0]
    parts = first.values() if isinstance(first, Mapping) else ()
    if any(isinstance(part, Posterior | Refined) for part in parts):
        raise InputError("To overlay posteriors, give a list of them, and their `labels`.")
    return create_space("x", as_batch(first, "x"), given=first)


def _to_rows(item: Any, space: Space, draw_count: int, seed: int) -> Array:
    """Return the draws of `item` as flat rows of `space`, with variables matched by name."""
    if isinstance(item, Posterior):
        rows, source = item.sample_rows(draw_count, seed, "plot"), item.space
    elif isinstance(item, Refined):
        rows, source = item.space.to_valid_rows(item.draws)[0], item.space
    else:
        rows, leading_shape = space.to_valid_rows(item)
        if len(leading_shape) != 1 or len(rows) < 2:
            raise InputError(
                f"plot takes two or more draws for one observation, not a batch {leading_shape}."
            )
        return rows
    are_named = source.named and space.named
    if source.size != space.size or (are_named and set(source.names) != set(space.names)):
        raise InputError(
            f"Overlaid posteriors must be of the same x, but one has {', '.join(space.names[:8])} "
            f"and another {', '.join(source.names[:8])}."
        )
    if are_named and source.names != space.names:
        return rows[:, [i for name in space.names for i in source.find_columns(name, "plot")]]
    return rows
