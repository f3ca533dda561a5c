"""On a CPU, XLA has a fast convolution for one order of axes, and puts the others in it only outside loops.

A convolution's gradient has another order, so in a loop over pieces it would be some twenty times slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core


def with_fast_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_rewritten(jaxpr))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewritten(value: Any) -> Any:
    """A program, or any parameter of one of its equations."""
    if type(value) is tuple:
        return tuple(map(_rewritten, value))
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=list(map(_equation, value.eqns)))
    return value.replace(jaxpr=_rewritten(value.jaxpr)) if isinstance(value, core.ClosedJaxpr) else value


def _equation(equation: Any) -> Any:
    if equation.primitive is not core.primitives.conv_general_dilated_p:
        return equation.replace(params={name: _rewritten(value) for name, value in equation.params.items()})
    inner = jax.make_jaxpr(functools.partial(_channels_last, **equation.params))(*(x.aval for x in equation.invars))
    return equation.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": inner})


def _channels_last(inputs: Any, kernel: Any, *, dimension_numbers: Any, **others: Any) -> Any:
    given, of_kernel, wanted = dimension_numbers
    last = inputs.ndim - 1
    spec = (0, last, *range(1, last))
    order = jax.lax.ConvDimensionNumbers(spec, (last, last - 1, *range(last - 1)), spec)
    inputs = inputs.transpose(given[0], *given[2:], given[1])
    kernel = kernel.transpose(*of_kernel[2:], of_kernel[1], of_kernel[0])
    result = core.primitives.conv_general_dilated_p.bind(inputs, kernel, dimension_numbers=order, **others)
    return result.transpose(np.argsort([wanted[0], *wanted[2:], wanted[1]]).tolist())
