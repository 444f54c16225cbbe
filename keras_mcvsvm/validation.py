"""Argument checks whose errors name the argument, what was expected and what was received."""

import math
import numbers
from collections.abc import Collection
from typing import Any, NoReturn


def raise_invalid_argument(name: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"Expected `{name}` to be {expected}. Received: {name}={value!r}")


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value >= 0 if allow_zero else value > 0)):
        raise_invalid_argument(
            name, "a finite number " + ("of 0 or more" if allow_zero else "above 0"), value
        )
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    if check_positive(name, value, allow_zero=True) >= 1:
        raise_invalid_argument(name, "below 1", value)
    return float(value)


def check_integer(name: str, value: Any, minimum: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise_invalid_argument(name, "an integer", value)
    if minimum is not None and int(value) < minimum:
        raise_invalid_argument(name, f"{minimum} or more", value)
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise_invalid_argument(name, "one of " + ", ".join(map(repr, choices)), value)
    return value


def check_boolean(name: str, value: Any) -> bool:
    return bool(check_choice(name, value, (True, False)))


def check_optional_integer(name: str, value: Any, minimum: int | None = None) -> int | None:
    return None if value is None else check_integer(name, value, minimum)


def check_at_most(name: str, value: Any, limit: float) -> Any:
    if value > limit:
        raise_invalid_argument(name, f"at most {limit:,}", value)
    return value


def check_pixel_range(value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    is_finite = is_pair and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in value)
    if not (is_finite and value[0] < value[1]):
        raise_invalid_argument("pixel_range", "the values of black and white, as in (0, 1)", value)
    return float(value[0]), float(value[1])
