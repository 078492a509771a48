"""Which conditioner an observation gets."""

from twistflow.arrays import Array
from twistflow.conditioning.conditioner import Conditioner
from twistflow.conditioning.gaps import Imputation, Masking, SetPooling
from twistflow.spaces.masked import MaskedVector, Trials
from twistflow.spaces.space import Space

# Imputation solves a linear system of this size for each observation.
MAX_IMPUTED_VARIABLE_COUNT = 128
CONDITIONER_CLASSES: dict[type[Space], type[Conditioner]] = {
    Trials: SetPooling,
    MaskedVector: Imputation,
}


def create_plain_conditioner(space: Space, rows: Array) -> Conditioner:
    """The plain one, for a fitted space and training rows of it. `fit` may find a better."""
    if not (space.trial_width or space.is_masked_in_training):
        return Conditioner(space)
    if len(space.names) > MAX_IMPUTED_VARIABLE_COUNT:
        return Masking(space)
    return CONDITIONER_CLASSES.get(type(space), Masking).fit(space, rows)
