"""Seismic imaging: x is a velocity model, and y the RTM image of shots through it."""

from importlib.util import find_spec

from twistflow.errors import InputError

if not (find_spec("deepwave") and find_spec("segyio")):
    raise InputError(
        "Seismic work needs Deepwave and segyio. In twistflow's directory, run: pip install "
        "'.[seismic]'"
    )
