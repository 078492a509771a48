"""Runs all the calibration tests, and selects the verdict."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.information import InformationLoss, measure_information_loss
from twistflow.diagnostics.calibration.local_errors import (
    MAX_INACCURATE_FRACTION,
    LocalErrors,
    detect_by_likelihood,
    detect_by_region,
)
from twistflow.diagnostics.calibration.samples import CalibrationSamples
from twistflow.diagnostics.calibration.statistics import find_statistic_fault, find_wrong_texture
from twistflow.diagnostics.calibration.verdict import Finding, has_enough_groups
from twistflow.stats.structure import BAND_PREFIX

# The likelihood is evaluated on a subset of the pairs, of about this many (x, entry of y) in all.
LIKELIHOOD_EVALUATION_COUNT = 2**23
MIN_LIKELIHOOD_PAIR_COUNT = 100


@dataclass(frozen=True)
class Diagnosis:
    """`finding` is the verdict. `loss` and `local_errors` are None where they do not apply.

    `further_faults` are those of the correlations, of a field's texture or of the user's
    statistics, if another fault is the verdict.
    """

    finding: Finding
    loss: InformationLoss | None = None
    local_errors: LocalErrors | None = None
    further_faults: tuple[Finding, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.finding, *self.further_faults

    @property
    def at_fault(self) -> list[str]:
        return list(dict.fromkeys(name for one in self.findings for name in one.at_fault))

    def add_fault(self, fault: Finding | None) -> Self:
        """Return this diagnosis with `fault`, which is the verdict if there is no other."""
        if fault is None:
            return self
        if self.finding.is_fault:
            return replace(self, further_faults=(*self.further_faults, fault))
        return replace(self, finding=fault)


def diagnose_samples(samples: CalibrationSamples, generator: torch.Generator) -> Diagnosis:
    scoring, groups = samples.scoring, samples.pairs.groups
    finding = scoring.classify(samples.values["ranks"], samples.features, groups, generator)
    if samples.model.x.grid:
        diagnosis = diagnose_field(finding, samples.structure, groups, generator)
    else:
        densities = _evaluate_likelihood(samples)
        diagnosis = diagnose_vector(finding, samples.features, groups, generator, densities)
        finding, *others = (one.with_names(scoring.names) for one in diagnosis.findings)
        diagnosis = replace(diagnosis, finding=finding, further_faults=tuple(others))
    return diagnosis.add_fault(find_statistic_fault(samples.statistics, groups, generator))


def diagnose_field(
    finding: Finding, structure: dict[str, Tensor], groups: Array, generator: torch.Generator
) -> Diagnosis:
    """Add the tests of the `structure` statistics to the `finding` on cells and regions."""
    texture = find_wrong_texture(structure, groups, generator)
    # A wrong spectrum also makes region means wrong, and is the more specific cause.
    if (
        texture is not None
        and finding.verdict == "wrong correlations"
        and any(name.startswith(BAND_PREFIX) for name in texture.at_fault)
    ):
        return Diagnosis(texture)
    return Diagnosis(finding).add_fault(texture)


@dataclass(frozen=True)
class LogDensities:
    """The log `likelihood` and log `prior` (M, 1 + n) of the members of the pairs at `indices`."""

    indices: Tensor
    likelihood: Tensor
    prior: Tensor


def diagnose_vector(
    finding: Finding,
    members: Tensor,
    groups: Array,
    generator: torch.Generator,
    densities: LogDensities | None,
) -> Diagnosis:
    """Add the tests of lost information and of local errors to the `finding` on the ranks of x."""
    local_errors = LocalErrors(
        torch.arange(len(members)), detect_by_region(members, groups, generator)
    )
    loss = None
    if densities is not None:
        subset, subset_groups = members[densities.indices], groups[densities.indices.numpy()]
        log_posterior = densities.likelihood + densities.prior
        loss = measure_information_loss(
            subset, densities.likelihood, log_posterior, subset_groups, generator
        )
        probabilities = detect_by_likelihood(subset, log_posterior, subset_groups, generator)
        if has_enough_groups(subset_groups) and probabilities.mean() > local_errors.fraction:
            local_errors = LocalErrors(densities.indices, probabilities)

    is_often_inaccurate = local_errors.fraction > MAX_INACCURATE_FRACTION
    correlation_fault = None
    if is_often_inaccurate and finding.verdict == "wrong correlations":
        # That verdict would imply that single variables are right.
        correlation_fault, finding = finding, Finding("calibrated")
    if loss is not None and loss.is_significant and (loss.is_large or is_often_inaccurate):
        is_wider = finding.verdict == "too wide" and loss.width_factor > finding.size
        if is_wider or not finding.is_fault:
            finding = loss.to_finding()
    if is_often_inaccurate and not finding.is_fault:
        finding = Finding("locally inaccurate")
    return Diagnosis(finding, loss, local_errors).add_fault(correlation_fault)


def _evaluate_likelihood(samples: CalibrationSamples) -> LogDensities | None:
    """Return None without a learned likelihood, or with a mask: it is a function of all of x."""
    model, pairs = samples.model, samples.pairs
    learned = model.conditioner.likelihood
    if learned is None or not samples.scoring.scored.equal(model.x.varies):
        return None
    affordable = LIKELIHOOD_EVALUATION_COUNT // (samples.features.shape[1] * pairs.y.shape[1])
    count = min(max(affordable, MIN_LIKELIHOOD_PAIR_COUNT), len(pairs))
    indices = np.arange(count) * len(pairs) // count
    members = np.concatenate([pairs.x[indices, None], samples.examples[indices]], axis=1)
    encoded = model.x.encode(members.reshape(-1, model.x.size))
    with torch.no_grad():
        log_likelihood = learned.log_prob(encoded.view(members.shape), pairs.y[indices])
        normal_scores, log_jacobian = learned.scores.forward(encoded)
        log_prior = (learned.prior.log_prob(normal_scores) + log_jacobian).view(count, -1)
    log_likelihood, log_prior = (
        values.cpu().double().nan_to_num(-math.inf) for values in (log_likelihood, log_prior)
    )
    return LogDensities(torch.from_numpy(indices), log_likelihood, log_prior)
