"""The bugs of exercise 6, as settings of `training.train_agent`. Reading this spoils it."""

import re
import zlib
from typing import NamedTuple

from sauna import Record, clipped_surrogate


class Bug(NamedTuple):
    settings: Record
    symptom: str


BUGS = {
    "shapes": Bug(
        {"clipped_surrogate": lambda r, a, delta: clipped_surrogate(r[:, None], a, delta)},
        "the KL divergence is small but not 0, and the return rises more slowly",
    ),
    "sign": Bug(
        {"clipped_surrogate": lambda r, a, delta: -clipped_surrogate(r, a, delta)},
        "the return falls to its minimum within a few iterations",
    ),
    "critic": Bug({"c1": 0}, "the batch's Vex stays far below 0"),
    "detach": Bug(
        {"clipped_surrogate": lambda r, a, delta: clipped_surrogate(r.detach(), a, delta)},
        "the KL divergence is exactly 0, and the return stays that of a random policy",
    ),
    "clip": Bug(
        {"clipped_surrogate": lambda r, a, delta: r * a},
        "the KL divergence is several times that of the correct code",
    ),
}


def select_bug_name(student_id: object) -> str:
    """The same id always gets the same bug, and consecutive numbers get different ones."""
    text = str(student_id).strip().lower()
    number = int(re.sub(r"\D", "", text)[-18:] or 0)
    return list(BUGS)[(number + zlib.crc32(re.sub(r"\d", "", text).encode())) % len(BUGS)]


def get_bug_settings(student_id: object) -> Record:
    return BUGS[select_bug_name(student_id)].settings
