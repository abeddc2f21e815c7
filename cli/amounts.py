"""Money as people type it."""

from decimal import Decimal


def micros_of(dollars: str) -> int:
    """Raises ValueError."""
    try:
        micros = Decimal(dollars.removeprefix("$")).scaleb(6)
        if micros == micros.to_integral_value() and abs(micros) < 2**62:
            return int(micros)
    except ArithmeticError:
        pass
    raise ValueError(f"{dollars!r} is not dollars such as 12.50, with six decimals at most")
