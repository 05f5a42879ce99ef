"""`TrackEvent`: a change in a track's state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

EventKind = Literal["started", "lost", "recovered", "ended"]


@dataclass(frozen=True)
class TrackEvent:
    """A change in one track's state.

    Attributes:
        kind: "started" when a person gets an id, "lost" when they have been undetected for half a second, "recovered"
            when a lost person is recognised, and "ended" when the id is retired.
        id: The track's id.
        timestamp: The time of the update that found the change, in seconds.
    """

    kind: EventKind
    id: int
    timestamp: float
