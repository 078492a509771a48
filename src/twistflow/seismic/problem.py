"""The "problem" record of seismic pairs and models, from which `migrate` rebuilds the survey."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.geometry import Geometry
from twistflow.seismic.survey import Survey
from twistflow.storage.schema import pack_fields, unpack_fields

# Stored names, as in `storage.schema`.
SURVEY_FIELDS = (
    "shape spacing frequency wavelet sources=source_count receivers=receiver_count source_depth "
    "receiver_depth duration snr water_depth fastest=max_velocity free_surface "
    "offsets=offset_count wells"
)
VERSION_1_DEFAULTS = {"free_surface": False, "offsets": 1, "wells": ()}


def serialize_problem(survey: Survey, background: Array) -> dict[str, Any]:
    """Return the JSON record of `survey` and of its `background` model (depth, lateral)."""
    record = pack_fields(survey, SURVEY_FIELDS, {})
    if geometry := survey.geometry:
        record["geometry"] = {
            "sources": _encode_base64(geometry.sources),
            "receivers": _encode_base64(geometry.all_receivers),
            "counts": list(map(len, geometry.receivers)),
            "corner": list(geometry.corner),
            "direction": list(geometry.direction),
        }
    return {"name": "seismic", "survey": record, "background": _encode_base64(background)}


def parse_problem(problem: Mapping[str, Any]) -> tuple[Survey, Array]:
    """Return the survey and the background model: the inverse of `serialize_problem`."""
    if "survey" not in problem:
        raise InputError(
            "This model holds no survey. Fit it with `twistflow fit` on pairs from `twistflow "
            "simulate seismic`, or give `migrate` that file of pairs instead of the model."
        )
    record = VERSION_1_DEFAULTS | problem["survey"]
    geometry = _parse_geometry(record["geometry"]) if "geometry" in record else None
    survey = Survey(**unpack_fields(record, SURVEY_FIELDS, {}), geometry=geometry)
    return survey, _decode_base64(problem["background"], survey.shape)


def _parse_geometry(record: Mapping[str, Any]) -> Geometry:
    sources = _decode_base64(record["sources"], (-1, 2)).astype(float)
    receivers = _decode_base64(record["receivers"], (-1, 2)).astype(float)
    spreads = tuple(np.split(receivers, np.cumsum(record["counts"])[:-1]))
    return Geometry(sources, spreads, tuple(record["corner"]), tuple(record["direction"]))


def _encode_base64(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _decode_base64(text: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape).copy()
