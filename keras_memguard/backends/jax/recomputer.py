"""Recomputing on JAX: a segment is traced a second time, and its gradient is taken from that trace."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from keras_memguard.backends import Recomputer
from keras_memguard.core import tolerating_faults
from keras_memguard.core.segments import Part
from keras_memguard.keras_internals.segment import Segment

_LABEL = "memguard_part_"
# On a CPU, XLA would drop the barriers too early, and draw all random numbers at the start.
_CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class JaxRecomputer(Recomputer[Any]):
    tensor_type = jax.Array
    _parts: list[Part]  # Those of the latest rehearsal.

    def compiler_options(self) -> dict[str, str] | None:
        return _CPU_OPTIONS if self.way.share and not self.engine.devices.has_accelerator() else None

    @contextlib.contextmanager
    def _weigh(self, part: Part) -> Iterator[None]:
        self._parts.append(part)
        with jax.named_scope(f"{_LABEL}{len(self._parts) - 1}"):
            yield

    def _rehearse(self, segment: Segment) -> None:
        self._parts = []
        for equation in _traced(segment).jaxpr.eqns:
            for index in re.findall(rf"{_LABEL}(\d+)", str(equation.source_info.name_stack)):
                self._parts[int(index)].made += _made(equation)

    def _checkpoint(self, segment: Segment) -> Any:
        traced = None
        with tolerating_faults():
            traced = _traced(segment)
        if traced is None:
            return self._keep(segment)
        # Its constants are all else that the segment reads: weights, seeds, masks, and tensors in closures.
        sources = [traced.consts, segment.inputs]
        return segment.run(lambda outputs: _rerouted(traced.jaxpr, sources, jax.lax.stop_gradient(outputs)))


def _traced(segment: Segment) -> Any:
    return jax.make_jaxpr(lambda inputs: segment.again(inputs, []))(segment.inputs)


def _made(equation: Any) -> int:
    inner = [each for jaxpr in jax.extend.core.jaxprs_in_params(equation.params) for each in jaxpr.eqns]
    if inner:
        return sum(map(_made, inner)) * equation.params.get("length", 1)
    if equation.primitive.name in ("broadcast_in_dim", "reshape"):  # They take no memory of their own.
        return 0
    return sum(x.aval.size * x.aval.dtype.itemsize for x in equation.outvars if hasattr(x.aval, "size"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rerouted(jaxpr: Any, sources: Any, outputs: list[Any]) -> list[Any]:
    return outputs


def _forward(jaxpr: Any, sources: Any, outputs: list[Any]) -> tuple[list[Any], Any]:
    # A gradient of the gradient has to find the way back too.
    return _rerouted(jaxpr, sources, outputs), sources


def _backward(jaxpr: Any, sources: Any, gradients: list[Any]) -> tuple[Any, None]:
    # The barriers keep XLA from merging the two runs, and from starting or ending the second at a time of its own.
    sources, gradients = jax.lax.optimization_barrier((sources, gradients))
    found = jax.vjp(lambda consts, inputs: jax.core.eval_jaxpr(jaxpr, consts, *inputs), *sources)[1](gradients)
    real = jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, list(found))
    return jax.lax.optimization_barrier(real), None


_rerouted.defvjp(_forward, _backward)
