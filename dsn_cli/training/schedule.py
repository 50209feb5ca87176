"""The schedules of the learning rate, the penalty and the knot moves."""

import math
from collections.abc import Callable

LR_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}
# Fractions of the total steps. All slots are live before the first move, and the remaining knots
# are refitted after the last.
_FIRST_MOVE_FRACTION, _LAST_INSERTION_FRACTION, _LAST_MOVE_FRACTION = 0.15, 0.65, 0.85
# A new knot starts at zero amplitude and needs several steps to grow.
_MIN_STEPS_BETWEEN_MOVES = 50


def compute_lr_factor(decay: str, warmup: float, step: int, total_steps: int) -> float:
    """Return the learning rate's multiplier for `step`, from 0 to `total_steps` − 1.

    `decay` is a key of `LR_DECAYS`, and `warmup` is the fraction of steps with a linear ramp.
    """
    return min((step + 1) / max(warmup * total_steps, 1), 1) * LR_DECAYS[decay](step / total_steps)


def compute_penalty_factor(step: int, total_steps: int) -> float:
    """Return the multiplier of λ and μ, which rises linearly to 1 at the first knot move.

    At their full values from the start, they can make an untrained network constant, which is a
    local minimum.
    """
    return min((step + 1) / (_FIRST_MOVE_FRACTION * total_steps), 1.0)


def schedule_knot_moves(round_count: int, total_steps: int) -> dict[int, bool]:
    """Map each step count after which knots move to whether knots may be inserted then.

    There are fewer than `round_count` rounds if they would be too close together.
    """
    span = (_LAST_MOVE_FRACTION - _FIRST_MOVE_FRACTION) * total_steps
    round_count = min(round_count, 1 + int(span / _MIN_STEPS_BETWEEN_MOVES))
    move_steps = [
        _LAST_MOVE_FRACTION * total_steps - span * i / max(round_count - 1, 1)
        for i in range(round_count)
    ]
    return {
        max(int(step), 1): step <= _LAST_INSERTION_FRACTION * total_steps for step in move_steps
    }
