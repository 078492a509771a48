"""`twistflow migrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.io.segy_layout import RECEIVER_BYTE, SCALAR_BYTE, SOURCE_BYTE

if TYPE_CHECKING:
    from twistflow.seismic.formats.segy_shots import ShotFile


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ShotOptions:
    """How to read SEG-Y shots. `simulate seismic --geometry` and `migrate` take the same options.

    Args:
        source_byte: The first byte of the source's X in a trace header.
        receiver_byte: The first byte of the receiver's X.
        scalar_byte: The first byte of the coordinate scalar.
        origin: The X of the grid's left edge in metres, or its Y on a line that runs north.
        source_depth: In metres, in place of the headers' or the default depth.
        receiver_depth: In metres, in place of the headers' or the default depth.
    """

    source_byte: int = SOURCE_BYTE
    receiver_byte: int = RECEIVER_BYTE
    scalar_byte: int = SCALAR_BYTE
    origin: float | None = None
    source_depth: float | None = None
    receiver_depth: float | None = None

    def open_shots(self, path: Path) -> "ShotFile":
        from twistflow.seismic.formats.segy_shots import ShotFile

        return ShotFile(path, self.source_byte, self.receiver_byte, self.scalar_byte)


DEFAULT_SHOT_OPTIONS = ShotOptions()


def migrate(
    model: Path,
    shots: Path,
    /,
    *,
    output: options.Output,
    segy: ShotOptions = DEFAULT_SHOT_OPTIONS,
    scale: float = 1.0,
    leave_out: bool = False,
    background: Path | None = None,
    model_spacing: tuple[float, float] | None = None,
    logs: Path | None = None,
    device: options.Device = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn recorded shots into the observation that a seismic model takes.

    A line that is wider than the model's grid is imaged in overlapping windows, to a .npz file.

    Args:
        model: A model trained on pairs from `twistflow simulate seismic` or `simulate openfwi`.
            For one that was fitted in Python, give that file of pairs instead.
        shots: The shot records: SEG-Y, or one of OpenFWI's files.
        scale: A factor that brings the amplitudes to those of the survey's wavelet.
        leave_out: Image without flagged or missing shots, if they are at most a quarter.
        background: The starting model, from the origin on, if each training pair had its own.
        model_spacing: Its cell size in metres, depth then lateral.
        logs: For a model that was trained with --wells: a table of depths, then each well's m/s.
    """
    import numpy as np

    from twistflow.devices import choose_device
    from twistflow.io.array_files.container import open_container
    from twistflow.io.atomic import write_atomically
    from twistflow.io.overwriting import require_replaceable
    from twistflow.reporter import Reporter
    from twistflow.seismic import openfwi
    from twistflow.seismic.field_data.migration import MigrationOptions, migrate_recording
    from twistflow.seismic.field_data.recording import Recording
    from twistflow.seismic.field_data.windows import SHIFTS_KEY, select_window_shifts
    from twistflow.seismic.problem import parse_problem
    from twistflow.seismic.velocity.files import VelocityFile

    require_replaceable(output, (".npy", ".npz"), (model, shots, background, logs), force)
    if model.suffix.lower() in (".h5", ".hdf5"):
        problem = open_container(model).description.problem
    else:
        problem = options.load_model(model, "cpu", None).problem
    reporter, torch_device = Reporter(not quiet), choose_device(device)
    is_npz = output.suffix.lower() == ".npz"
    arrays: dict[str, Any]
    if problem.get("name") == openfwi.PROBLEM_NAME:
        arrays = {"y": openfwi.migrate_shot_file(problem, torch_device, shots, scale, reporter)}
    else:
        shot_file, (survey, _) = segy.open_shots(shots), parse_problem(problem)
        background_file = VelocityFile(background, model_spacing) if background else None
        settings = MigrationOptions(scale, leave_out, background_file, logs)

        def migrate_window(shift: float | None) -> Any:
            depths = segy.source_depth, segy.receiver_depth
            recording = Recording(shot_file, survey, segy.origin, shift, *depths)
            return migrate_recording(problem, recording, settings, torch_device, reporter)

        shifts = select_window_shifts(shot_file, survey, segy.origin, allows_several=is_npz)
        if len(shifts) > 1:
            reporter.log(f"The line is wider than the grid, and takes {len(shifts)} windows.")
            arrays = {"y": np.stack(list(map(migrate_window, shifts))), SHIFTS_KEY: shifts}
        else:
            arrays = {"y": migrate_window(shifts[0] if shifts else None)}
    with write_atomically(output) as temporary, temporary.open("wb") as stream:
        if is_npz:
            np.savez(stream, **arrays)
        else:
            np.save(stream, arrays["y"])
    reporter.log(f"Wrote the image to {output}.")
