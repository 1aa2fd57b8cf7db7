"""Ways of rounding that Python lacks."""


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def two_digits(value: float) -> float:
    """The value to two significant digits, which are all that an estimate has."""
    return float(f"{value:.2g}")
