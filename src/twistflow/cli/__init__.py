"""The command line. Each command imports PyTorch only when it runs, so that help is fast."""

import gc
import importlib
import signal
import sys
import warnings
from typing import Any

from cyclopts import App, Parameter

from twistflow import __version__
from twistflow.cli import check, demo, distill, fit, focus, migrate, reproduce, sample, simulate
from twistflow.errors import DistillationError, DivergedError, InputError

app = App(
    name="twistflow",
    help="Posterior samplers for inverse problems. x is the unknown, and y the observation.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_none",
)
COMMANDS: dict[str, Any] = {
    "demo": demo.run_demo,
    "simulate": simulate.app,
    "fit": fit.fit_model,
    "focus": focus.fit_focused_model,
    "sample": sample.sample_posterior,
    "check": check.check_model,
    "distill": distill.distill_model,
    "migrate": migrate.migrate,
    "reproduce": reproduce.reproduce_study,
}
for position, (name, command) in enumerate(COMMANDS.items()):
    app.command(command, name=name)
    app[name].sort_key = position


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default the process's own."""
    if arguments is None and sys.argv[1:] and not {"-h", "--help", "--version"} & set(sys.argv):
        _import_torch()
    app.suppress_keyboard_interrupt = False
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments)
    except (InputError, DivergedError, DistillationError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        message = f"{interrupt} Interrupted. fit, focus and simulate resume if run again."
        print(message.strip(), file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _import_torch() -> None:
    """Import PyTorch, and exclude its objects from garbage collection to shorten start-up."""
    gc.disable()
    importlib.import_module("torch")
    gc.freeze()
    gc.enable()


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)
