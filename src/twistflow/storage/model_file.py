"""The model file: safetensors, with every setting as JSON in its metadata. Nothing is pickled."""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from twistflow.devices import has_fast_bfloat16
from twistflow.errors import InputError
from twistflow.io.atomic import PathName
from twistflow.io.tensor_file import read_tensors, write_tensors
from twistflow.nn.architecture import Architecture
from twistflow.operators.physics import Physics
from twistflow.operators.signature import put_argument_first
from twistflow.spaces.space import Space
from twistflow.storage import schema
from twistflow.storage.migrations import FORMAT_VERSION, migrate_record
from twistflow.storage.state import ModelState, Settings

MAX_BLOCK_COUNT = 1000
FIELD_PREFIX, EFFECT_PREFIX = "field.", "effects."
CORRUPT_FILE_ERRORS = (
    SafetensorError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
)

type CustomModules = tuple[nn.Module | None, nn.Module | None]  # the user's network and encoder


def write_model(
    path: PathName, model: ModelState, fields: Mapping[str, ModelState] | None = None
) -> None:
    """`fields` holds the model of a field, by its name, if `model` is that of its parameters."""
    tensors: dict[str, Tensor] = {}
    record = _pack_model(model, tensors, "")
    if fields:
        record["fields"] = {
            name: _pack_model(field, tensors, FIELD_PREFIX) for name, field in fields.items()
        }
    write_tensors(path, tensors, {"twistflow": json.dumps(record)})


def _pack_model(model: ModelState, tensors: dict[str, Tensor], root: str) -> dict[str, Any]:
    """Return the model's record, and add its tensors under names that begin with `root`."""
    records = []
    for index, member in enumerate((model, *model.others)):
        prefix = root + _get_member_prefix(index)
        tensors |= member.network.state_dict(prefix=f"{prefix}network.")
        records.append(schema.pack_fields(member, schema.MODEL, tensors, prefix))
    operator = model.physics and model.physics.operator.function
    return records[0] | {
        "others": records[1:],
        "format_version": FORMAT_VERSION,
        "operator": schema.pack(operator, "", {}) if type(operator) in schema.NAMES else None,
        "problem": model.problem,
        "density": schema.pack(model.density, f"{root}density", tensors),
        "effects": model.effects and _pack_model(model.effects, tensors, root + EFFECT_PREFIX),
    }


def read_model(
    path: PathName,
    device: torch.device,
    operator: Callable[[Any], Any] | None,
    custom_modules: CustomModules,
) -> tuple[ModelState, dict[str, ModelState]]:
    """Return `write_model`'s `model` and `fields`, from a file of any version.

    `operator` replaces a stored built-in one.
    """
    if not Path(path).is_file():
        raise InputError(f"There is no model file {path}.")
    try:
        tensors, metadata = read_tensors(path)
        record = json.loads(metadata["twistflow"])
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has model format {record['format_version']}, and this twistflow reads "
                f"up to {FORMAT_VERSION}. Upgrade twistflow."
            )
        record = migrate_record(record, tensors)
        fields = {}
        for name, field in record.get("fields", {}).items():
            field_operator = None
            if operator is not None and field["settings"]["misfit"] is not None:
                field_operator = put_argument_first(operator, name)
            fields[name] = _unpack_model(
                field, tensors, FIELD_PREFIX, device, field_operator, (None, None)
            )
        operator = None if fields else operator
        return _unpack_model(record, tensors, "", device, operator, custom_modules), fields
    except InputError:
        raise
    except CORRUPT_FILE_ERRORS as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{path} is not a twistflow model, or is corrupt or truncated ({cause})."
        ) from error


def _unpack_model(
    record: dict[str, Any],
    tensors: dict[str, Tensor],
    root: str,
    device: torch.device,
    operator: Callable[[Any], Any] | None,
    custom_modules: CustomModules,
) -> ModelState:
    operator = operator or schema.unpack(record["operator"], {})
    first, *others = (
        _unpack_member(
            member, tensors, root + _get_member_prefix(index), device, operator, custom_modules
        )
        for index, member in enumerate([record, *record["others"]])
    )
    density = schema.unpack(record.get("density"), tensors)
    if effects := record.get("effects"):
        effects = _unpack_model(effects, tensors, root + EFFECT_PREFIX, device, None, (None, None))
    extras = {"problem": record["problem"], "density": density, "effects": effects}
    return replace(first, others=tuple(others), **extras)


def _get_member_prefix(index: int) -> str:
    """Return the prefix of the tensor names of an ensemble's member."""
    return f"others.{index - 1}." if index else ""


def _unpack_member(
    record: dict[str, Any],
    tensors: dict[str, Tensor],
    prefix: str,
    device: torch.device,
    operator: Callable[[Any], Any] | None,
    custom_modules: CustomModules,
) -> ModelState:
    fields = schema.unpack_fields(record, schema.MODEL, tensors)
    x, y, settings = fields["x"], fields["conditioner"].space, fields["settings"]
    if any(len(space.varies) != space.size for space in (x, y)):
        raise ValueError("its shapes do not match its tensors")
    physics = _restore_physics(operator, x, y, settings, device)
    fields["conditioner"] = fields["conditioner"].with_physics(physics).with_device(device)
    _check_architecture(settings.architecture, custom_modules)
    custom_modules = copy.deepcopy(custom_modules)
    # Nothing is allocated until the declared sizes have been checked against the stored tensors.
    with torch.device("meta"):
        network = settings.build_network(x, fields["conditioner"], *custom_modules)
    _load_weights(network, tensors, f"{prefix}network.", custom_modules != (None, None))
    network = network.to_channels_last().eval().requires_grad_(False).to(device, torch.float32)
    network.autocasts = settings.bfloat16 and has_fast_bfloat16(device)
    fields |= {name: fields[name].to(device) for name in ("x_fit", "y_fit") if fields[name]}
    return ModelState(**fields, network=network, physics=physics)


def _restore_physics(
    operator: Callable[[Any], Any] | None,
    x: Space,
    y: Space,
    settings: Settings,
    device: torch.device,
) -> Physics | None:
    """Return the physics of `operator`, which must be the one that the model was trained with."""
    if operator is None:
        if settings.sampling.consistent:
            raise InputError(
                "This model makes its draws consistent with your own operator, which a file cannot "
                "store. Pass it again: load(path, operator=...), or --operator module:function."
            )
        return None
    physics = Physics(operator, x, y, device, settings.noise_law)
    misfit = settings.misfit
    if misfit and not physics.has_signature(misfit.signature):
        raise InputError("The operator is not the one that this model was trained with.")
    return physics


def _check_architecture(architecture: Architecture, custom_modules: CustomModules) -> None:
    required = {"network": architecture.kind == "custom", "encoder": architecture.own_summary > 0}
    for (name, is_required), module in zip(required.items(), custom_modules, strict=True):
        if is_required and module is None:
            raise InputError(
                f"This model was trained with your own {name}, which a file cannot store. "
                f"Pass one with the same architecture: load(path, {name}=...)."
            )
        if module is not None and not is_required:
            raise InputError(f"This model was not trained with your own {name}: omit `{name}`.")
    sizes = [size for size in (architecture.x, architecture.y) if size]
    if any(size.blocks * max(len(size.multipliers), 1) > MAX_BLOCK_COUNT for size in sizes):
        raise ValueError(f"it declares more than {MAX_BLOCK_COUNT} blocks")


def _load_weights(
    network: nn.Module, tensors: dict[str, Tensor], prefix: str, is_custom: bool
) -> None:
    names = [name for name in tensors if name.startswith(prefix)]
    weights = {name.removeprefix(prefix): tensors[name] for name in names}
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        if not is_custom:
            raise
        raise InputError(
            f"The stored weights do not match the module that you passed: {error}"
        ) from error
