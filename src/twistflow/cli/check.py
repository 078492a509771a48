"""`twistflow check`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.errors import require_count


def check_model(
    model: Path,
    pairs: options.Pairs,
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    json: bool = False,
    x: options.XNames = "",
    y: options.YNames = "",
    groups: options.Groups = None,
    by: options.By = None,
    n: Annotated[int | None, Parameter(name=["--count", "-n"])] = None,
    draws: int | None = None,
    twist: options.Twist = None,
    mask: Path | None = None,
    statistics: str | None = None,
    simulator: str | None = None,
    operator: options.Operator = None,
    value_range: options.Range = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Test a model's calibration on pairs that were not used in training.

    Args:
        model: A model file.
        output: Where to write the HTML report.
        json: Print the result as JSON.
        n: The maximum number of pairs; by default 5,000, or fewer for a large field.
        draws: The number of draws for each pair; by default 99 for vectors and 19 for fields.
        mask: An array, image or volume that is nonzero at the entries of x to score.
        statistics: module:name of a dict of functions. Each maps a batch of x to one number per x.
        simulator: module:function that maps (x, rng) to y, for a posterior predictive check.
    """
    import twistflow
    from twistflow.cli.model_inputs import get_image_formats, read_model_pairs
    from twistflow.data.simulation.importing import import_object
    from twistflow.diagnostics.check import MAX_SCORED_VALUE_COUNT
    from twistflow.io.overwriting import require_replaceable
    from twistflow.io.reading import read_mask
    from twistflow.reporter import Reporter

    if output is not None:
        require_replaceable(output, (".html", ".htm"), (model, *pairs, mask), force)
    fitted = options.load_model(model, device, operator)
    if n is None:
        n = min(5000, MAX_SCORED_VALUE_COUNT // fitted.x.size, max(2**21 // fitted.x.size, 200))
    selection = options.parse_selection(x, y, groups, by)
    data = read_model_pairs(fitted, pairs, selection, value_range, require_count("-n", n))
    data.description.require_new_pairs(fitted.problem)
    report = twistflow.check(
        fitted,
        data.x,
        data.y,
        groups=data.groups,
        draws=draws,
        twist=twist,
        mask=mask and read_mask(mask, fitted.x, get_image_formats(fitted, value_range)[0]),
        statistics=None if statistics is None else import_object(statistics),
        simulator=options.import_optional_function(simulator),
        seed=seed,
        progress=not quiet,
    )
    if "survey" in fitted.problem:
        from twistflow.seismic.shot_check import with_shot_check

        report = with_shot_check(report)
    if output is not None:
        with Reporter(not quiet).show_progress("Writing the report"):
            report.save(output)
    print(report.to_json() if json else report)
