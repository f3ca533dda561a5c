"""Learning-rate rules: the factor for a batch that is `ratio` times the requested one."""

import math
from collections.abc import Callable


def linear(ratio: float) -> float:
    """The factor for SGD (Goyal et al., arXiv 1706.02677).

    >>> linear(64 / 256)
    0.25
    """
    return ratio


def square_root(ratio: float) -> float:
    """The factor for Adam-like optimizers (Malladi et al., arXiv 2205.10287).

    >>> square_root(64 / 256)
    0.5
    """
    return math.sqrt(ratio)


def unchanged(ratio: float) -> float:
    """The factor for SGD on a summed loss, whose gradient shrinks with the batch by itself."""
    return 1.0


RULES: dict[str, Callable[[float], float]] = {"linear": linear, "sqrt": square_root, "none": unchanged}


def rate_factor(lr_scaling: str, ratio: float, *, sgd: bool, summed_loss: bool) -> float:
    """The factor that the option `lr_scaling` asks for.

    >>> rate_factor("auto", 0.25, sgd=True, summed_loss=True)
    1.0
    """
    if lr_scaling == "auto":
        lr_scaling = "sqrt" if not sgd else "none" if summed_loss else "linear"
    return RULES[lr_scaling](ratio)
