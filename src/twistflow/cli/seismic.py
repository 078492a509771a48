"""`twistflow simulate seismic` and `twistflow simulate openfwi`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.cli.migrate import DEFAULT_SHOT_OPTIONS, ShotOptions
from twistflow.cli.options import RunOptions
from twistflow.errors import InputError


def seismic(
    *,
    run: RunOptions,
    models: Path | None = None,
    model_spacing: tuple[float, float] | None = None,
    stretch: bool = False,
    generated: float | None = None,
    water_depth: tuple[float, float] | None = None,
    background: Path | None = None,
    wells: str = "",
    offsets: int | None = None,
    n: Annotated[int | None, Parameter(name=["--count", "-n"])] = None,
    test: int = 64,
    preset: Literal["paper", "quick"] = "paper",
    shape: tuple[int, int] | None = None,
    spacing: float | None = None,
    frequency: float | None = None,
    wavelet: Path | None = None,
    estimate_wavelet: bool = False,
    sources: int | None = None,
    receivers: int | None = None,
    duration: float | None = None,
    snr: float | None = None,
    free_surface: bool = False,
    geometry: Path | None = None,
    segy: ShotOptions = DEFAULT_SHOT_OPTIONS,
    device: options.Device = None,
) -> None:
    """Model shots through velocity models, and migrate them. Test pairs go beside the output.

    Args:
        models: Velocities in m/s: a .npy stack or line, or SEG-Y. By default they are generated.
        model_spacing: Their own cell size in metres, depth then lateral; by default what SEG-Y's
            headers say, or else --spacing.
        stretch: Stretch models that are too shallow to the grid's depth.
        generated: The fraction of generated geology beside --models; by default a half, or none if
            they hold 100 or more disjoint sections.
        water_depth: The minimum and maximum in generated geology, in metres; 0 0 on land.
        background: Your starting model to migrate in: one section, or one for each of --models.
        wells: Where you have velocity logs, in metres from the grid's left edge: 800,2150.
        offsets: The number of subsurface offsets in y; by default 7. 1 gives the RTM image.
        n: The number of pairs; by default 1,500, or each model of a large stack once.
        test: The number of test pairs, from a separate region.
        preset: The survey that the options below change. paper is 256×512 at 12.5 m, 15 Hz, 64
            sources and 3.2 s.
        shape: The grid's cells: depth, then lateral.
        spacing: The grid's cell size in metres.
        frequency: The Ricker wavelet's peak, in Hz.
        wavelet: Your own wavelet, as an array sampled every 4 ms.
        estimate_wavelet: Estimate the wavelet and its amplitude from the direct wave of --geometry.
        sources: The number of shots, evenly spaced just above the sea floor.
        receivers: The number of receivers, one cell deep; by default one for each cell.
        duration: The record's length in seconds.
        snr: The signal-to-noise ratio of each shot, in dB.
        free_surface: The top reflects, as the sea's surface does, with ghosts and multiples.
        geometry: SEG-Y shots along one line, whose sources and receivers are to be the survey's.
    """
    from twistflow.reporter import Reporter
    from twistflow.seismic.field_data.geometry import read_survey
    from twistflow.seismic.field_data.migration import warn_on_direct_wave_mismatch
    from twistflow.seismic.field_data.recording import Recording
    from twistflow.seismic.field_data.wavelet import fit_wavelet
    from twistflow.seismic.pairs import create_seismic_jobs
    from twistflow.seismic.survey import PRESETS, read_wavelet
    from twistflow.seismic.velocity.files import VelocityFile

    run.validate_output(models, geometry, wavelet, background)
    if geometry and (sources or receivers):
        raise InputError("--geometry places the sources and receivers, so omit their counts.")
    if segy.origin is not None and not geometry:
        raise InputError("--origin places the grid along the line of --geometry, so give that too.")
    if estimate_wavelet and (wavelet or frequency or not geometry):
        raise InputError("--estimate-wavelet needs --geometry, and no --wavelet or --frequency.")
    model_file, background_file = (
        VelocityFile(path.absolute(), model_spacing, stretch) if path else None
        for path in (models, background)
    )
    grid = shape or (model_file and model_file.get_native_grid())
    survey = PRESETS[preset].with_options(
        shape=grid,
        spacing=spacing,
        frequency=frequency,
        wavelet=wavelet and read_wavelet(wavelet),
        source_count=1 if geometry else sources,
        receiver_count=receivers,
        source_depth=segy.source_depth,
        receiver_depth=segy.receiver_depth,
        duration=duration,
        snr=snr,
        free_surface=free_surface,
        offset_count=offsets,
        wells=tuple(options.parse_numbers(wells, "--wells")),
    )
    reporter = Reporter(not run.quiet)
    if shots := geometry and segy.open_shots(geometry):
        survey = read_survey(shots, survey, segy.origin, keeps_shape=bool(grid))
        if estimate_wavelet:
            estimate = fit_wavelet(Recording(shots, survey))
            reporter.log(estimate.describe())
            survey = survey.with_options(wavelet=tuple(estimate.wavelet.tolist()))
    if model_file:
        reporter.log(model_file.describe(survey))
    job, test_job = create_seismic_jobs(
        survey,
        model_file,
        n,
        test,
        run.seed,
        device,
        background_file=background_file,
        generated_fraction=generated,
        water_depths=water_depth,
    )
    if shots:
        reporter.log(job.survey.describe())
        warn_on_direct_wave_mismatch(shots, job.survey, job.background)
    run.run_jobs(job, test_job)


def openfwi(
    files: list[Path], /, *, run: RunOptions, test: int = 64, device: options.Device = None
) -> None:
    """Migrate the shots of OpenFWI's published files. Test pairs go beside the output.

    Args:
        files: Directories such as FlatVel_A, or one file of velocities and then its shots.
        test: How many of the last pairs are kept for testing, up to a fifth of all.
    """
    from twistflow.seismic.openfwi import create_openfwi_jobs

    run.validate_output(*files)
    run.run_jobs(*create_openfwi_jobs(files, test, device))
