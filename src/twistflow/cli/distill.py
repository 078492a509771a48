"""`twistflow distill`."""

from pathlib import Path

from twistflow.cli import options


def distill_model(
    model: Path,
    pairs: options.Pairs,
    /,
    *,
    output: options.Output,
    x: options.XNames = "",
    y: options.YNames = "",
    groups: options.Groups = None,
    by: options.By = None,
    passes: int | None = None,
    steps: int | None = None,
    operator: options.Operator = None,
    value_range: options.Range = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a faster model that samples in one or two network passes.

    Args:
        model: The file of the model to distil.
        passes: Network passes per draw; by default 1 for vectors and 2 for fields.
        steps: The number of training steps.
    """
    import twistflow
    from twistflow.cli.model_inputs import read_model_pairs
    from twistflow.data.dataset import MAX_IN_MEMORY_VALUES
    from twistflow.io.overwriting import require_replaceable

    require_replaceable(output, (".safetensors",), (model, *pairs), force)
    teacher = options.load_model(model, device, operator)
    max_pair_count = max(MAX_IN_MEMORY_VALUES // (teacher.x.size + teacher.y.size), 100)
    selection = options.parse_selection(x, y, groups, by)
    data = read_model_pairs(teacher, pairs, selection, value_range, max_pair_count)
    twistflow.distill(
        teacher,
        data.x,
        data.y,
        groups=data.groups,
        passes=passes,
        steps=steps,
        seed=seed,
        progress=not quiet,
    ).save(output)
