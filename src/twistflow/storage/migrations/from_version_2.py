"""From version 2 of the model file to version 3."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from twistflow.storage.migrations.unrolled_weights import split_unrolled_weights

type Record = dict[str, Any]
type Step = Callable[[Record, dict[str, Tensor]], None]

# For each stored type, the fields that are new in version 3 and their values in older files.
ADDED_FIELDS: dict[str, Record] = {
    "radon": {"center": None, "detector_center": None},
    "unrolled": {"has_slope_features": False},
    "gapped": {"observed_counts": None},
}


def migrate_from_version_2(record: Record, tensors: dict[str, Tensor]) -> Record:
    """Return `record`, changed in place by `ADDED_FIELDS` and then by each of `STEPS`."""
    for type_name, added in ADDED_FIELDS.items():
        for typed_record in find_records(record, type_name):
            typed_record.update(added | typed_record)
    for step in STEPS:
        step(record, tensors)
    return record


def find_records(value: Any, type_name: str) -> Iterator[Record]:
    """Yield each record of stored type `type_name` at any depth of the JSON `value`."""
    if isinstance(value, dict):
        if value.get("type") == type_name:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from find_records(item, type_name)


def _add_likelihood_space(record: Record, tensors: dict[str, Tensor]) -> None:
    """A likelihood takes flat rows of y, so it holds y's space."""
    for member in (record, *record["others"]):
        conditioner = member["embedding"]
        if conditioner.get("likelihood"):
            conditioner["likelihood"]["space"] = conditioner["space"]


def _move_atoms_into_transforms(record: Record, tensors: dict[str, Tensor]) -> None:
    """A vector's dequantizer is its first transform."""
    for space in (*find_records(record, "vector"), *find_records(record, "parts")):
        if atoms := space.pop("atoms", None):
            space["transforms"] = [atoms, *space["transforms"]]


def _convert_candidates(record: Record, tensors: dict[str, Tensor]) -> None:
    """Version 2 listed the CRPS and the coverage of each sampler that `fit` had scored."""
    for member in (record, *record["others"]):
        history = member["history"]
        candidates = history.pop("candidates")
        final = history["kept_step"], member["settings"]["sampling"]
        matches = [i for i, one in enumerate(candidates) if (one["step"], one["sampling"]) == final]
        history.update(decisions=[], coverage=None, validation_hashes=None)
        if matches:
            history["coverage"] = candidates[matches[-1]]["coverage"]
            decision = {
                "type": "decision",
                "name": "sampler, by CRPS",
                "candidates": [f"step {one['step']}" for one in candidates],
                "losses": [one["crps"] for one in candidates],
                "selected": matches[-1],
            }
            history["decisions"].append(decision)


# Each step changes the whole file's record in place, and may add tensors.
STEPS: tuple[Step, ...] = (
    split_unrolled_weights,
    _add_likelihood_space,
    _convert_candidates,
    _move_atoms_into_transforms,
)
