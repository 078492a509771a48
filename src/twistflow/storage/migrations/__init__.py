"""Migrations from each version of the model file to the next.

A migration takes the file's JSON record and its tensors, and returns the next version's record. It
may add tensors. It uses only stored names and no class, so it stays valid as the classes change.
"""

from typing import Any

from torch import Tensor

from twistflow.storage.migrations.from_version_1 import migrate_from_version_1
from twistflow.storage.migrations.from_version_2 import migrate_from_version_2

FORMAT_VERSION = 3
MIGRATIONS = {1: migrate_from_version_1, 2: migrate_from_version_2}


def migrate_record(record: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return `record` in the current version, and add any new tensors to `tensors`."""
    for version in range(record["format_version"], FORMAT_VERSION):
        record = MIGRATIONS[version](record, tensors)
    return record
