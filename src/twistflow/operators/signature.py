"""Which parts of y are an operator's arguments, and which are its results."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from twistflow.errors import InputError

MEASUREMENT_NAME = "y"  # where `fit` names the part. Several measurements are y0, y1, and so on.


class PartRoles(NamedTuple):
    """The names of the parts of y that the operator takes, and of those that it predicts."""

    settings: list[str]
    measurements: list[str]


def get_forward_function(operator: Any) -> Callable[..., Any]:
    """Return the noiseless map: `operator.A` if it exists, as calling deepinv's adds noise."""
    function = operator.A if callable(getattr(operator, "A", None)) else operator
    if not callable(function):
        raise InputError(f"operator must be callable, not {type(operator).__name__}.")
    return function


def assign_parts(operator: Any, names: Sequence[str], noise: object) -> PartRoles:
    """Return the roles of the parts of y called `names`. A part that `noise` names has none."""
    parameters = get_parameters(operator).values()
    keywords = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    for name, parameter in keywords.items():
        if parameter.default is parameter.empty and name not in names:
            raise InputError(
                f"The operator takes '{name}', so y must be a dict with a part of that name."
            )
    noise_name = noise if isinstance(noise, str) else None
    settings = [name for name in names if name in keywords]
    remaining = [name for name in names if name not in keywords and name != noise_name]

    measurements = [name for name in remaining if re.fullmatch(rf"{MEASUREMENT_NAME}\d*", name)]
    if measurements and any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        settings += [name for name in remaining if name not in measurements]
        return PartRoles(settings, measurements)
    return PartRoles(settings, remaining)


def put_argument_first(operator: Any, name: str) -> Any:
    """Return `operator`, or a wrapper of it if its parameter `name` is not its first."""
    if name not in get_parameters(operator):
        return operator
    function = get_forward_function(operator)

    def call_by_name(first: Any, **settings: Any) -> Any:
        return function(**{name: first}, **settings)

    parameters = _inspect_parameters(operator)
    parameters = {name: parameters[name]} | parameters
    call_by_name.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return call_by_name


def get_parameters(operator: Any) -> dict[str, inspect.Parameter]:
    """Return the forward function's parameters after x."""
    return dict(list(_inspect_parameters(operator).items())[1:])


def _inspect_parameters(operator: Any) -> dict[str, inspect.Parameter]:
    function = get_forward_function(operator)
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):  # compiled functions have no signature
        return {}
    return dict(signature.parameters)
