"""Samples that an objective needs together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from finetune.data.samples import Sample


@dataclass(frozen=True)
class SampleGroup:
    """Samples that stay in one microbatch, where a prompt that they share is computed once.

    `fields` holds what the objective needs to know about the group, such as advantages.
    """

    samples: tuple[Sample, ...]
    fields: dict[str, Any] = field(default_factory=dict)


def list_samples(groups: Iterable[SampleGroup]) -> list[Sample]:
    """Return the samples of all groups in order. `Microbatch.sample_ids` index this list."""
    return [sample for group in groups for sample in group.samples]
