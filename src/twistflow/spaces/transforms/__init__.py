"""Invertible maps from the user's units to the model's, one kind in each module."""

from twistflow.spaces.transforms.base import ScalingOptions, SpaceTransform, Transform
from twistflow.spaces.transforms.dequantizer import Dequantizer
from twistflow.spaces.transforms.polytope import Polytope
from twistflow.spaces.transforms.soft_logit import SoftLogit
from twistflow.spaces.transforms.standardize import Standardize
from twistflow.spaces.transforms.tails import Asinh
from twistflow.spaces.transforms.wrapping import Wrapping

__all__ = [
    "Asinh",
    "Dequantizer",
    "Polytope",
    "ScalingOptions",
    "SoftLogit",
    "SpaceTransform",
    "Standardize",
    "Transform",
    "Wrapping",
]
