"""From version 1 of the model file, whose records had no "type", to version 2."""

from typing import Any

from torch import Tensor

type Record = dict[str, Any]

LINEAR_GAUSSIAN = "context_mean context_basis context_variance mean gain basis variance tail"
OOD = "centre axes axis_sd coefficients threshold"


def migrate_from_version_1(old: Record, tensors: dict[str, Tensor]) -> Record:
    y = _migrate_space(old["y"], "y", tensors)
    conditioner_type = {"trials": "set pooling", "gapped": "imputation"}.get(y["type"], "embedding")
    completion = _add_type("completion", _reference_tensors("y", "between within"))
    conditioner = {"space": y, "completion": completion, "likelihood": None}
    candidates = [
        _add_type("candidate", trial | {"sampling": _migrate_sampling(trial["sampling"])})
        for trial in old["history"]["trials"]
    ]
    return {
        "x": _migrate_space(old["x"], "x", tensors),
        "embedding": _add_type(conditioner_type, conditioner),
        "settings": _migrate_settings(old["settings"]),
        "x_fit": _migrate_linear_fit("x_fit", tensors),
        "y_fit": _migrate_linear_fit("y_fit", tensors),
        "ood": _add_type("ood", _reference_tensors("familiarity", OOD)),
        "history": _add_type("history", old["history"] | {"candidates": candidates, "seen": None}),
        "operator": old["operator"] and _add_type("image operator", old["operator"]),
        "problem": old["problem"],
        "others": [],
    }


def _migrate_space(record: Record, label: str, tensors: dict[str, Tensor]) -> Record:
    transforms = []
    if tensors[f"{label}.softness"].any():
        soft_logit = _reference_tensors(label, "limits softness margin snap")
        transforms.append(_add_type("soft logit", soft_logit))
    if tensors[f"{label}.warp_scale"].any():
        asinh = _reference_tensors(label, "warp_centre warp_scale")
        transforms.append(_add_type("asinh", asinh, warp_centre="centre", warp_scale="scale"))
    transforms.append(_add_type("standardise", _reference_tensors(label, "centre scale")))
    if "s" in record["axes"]:
        type_name = "trials"
    elif record["missing"]:
        type_name = "gapped"
    else:
        type_name = "field" if set(record["axes"]) & set("dhwt") else "vector"
    added = {"type": type_name, "transforms": transforms, "sizes_vary": False}
    added |= {"atoms": None, "periodic": [], "categorical": []}
    return record | _reference_tensors(label, "limits constant") | added


def _migrate_settings(settings: Record) -> Record:
    architecture = dict(settings["architecture"])
    for side in "xy":
        if size := architecture[side]:  # a U-Net's size may lack "walled"
            architecture[side] = _add_type("size", {"walled": False} | size, walled="truncated")
    changed = {
        "architecture": _add_type("architecture", architecture),
        "sampling": _migrate_sampling(settings["sampling"]),
        "x_schedule": _add_type("schedule", settings["x_tempo"]),
        "y_schedule": _add_type("schedule", settings["y_tempo"]),
        "misfit": settings["misfit"] and _add_type("misfit", settings["misfit"]),
    }
    return _add_type("settings", settings | changed, gaussian_start="preconditioned")


def _migrate_sampling(sampling: Record) -> Record:
    changed = {"solver": _add_type("solver", sampling["solver"]), "freedom": 1.0}
    return _add_type("sampling", sampling | changed, widen="inflation")


def _migrate_linear_fit(prefix: str, tensors: dict[str, Tensor]) -> Record | None:
    if f"{prefix}.mean" not in tensors:
        return None
    return _add_type("linear gaussian", _reference_tensors(prefix, LINEAR_GAUSSIAN))


def _reference_tensors(prefix: str, names: str) -> Record:
    return {name: {"tensor": f"{prefix}.{name}"} for name in names.split()}


def _add_type(type_name: str, record: Record, **new_keys: str) -> Record:
    """Return `record` with its "type", and with the keys in `new_keys` renamed."""
    return {"type": type_name} | {new_keys.get(key, key): value for key, value in record.items()}
