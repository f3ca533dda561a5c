"""What JAX's compiler, or a prediction, tells about a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from keras_memguard.backends import Batch, Body, Probes
from keras_memguard.backends.jax.tensors import local
from keras_memguard.backends.probes import run_stateless
from keras_memguard.keras_internals import anatomy, trainers
from keras_memguard.keras_internals.hooks import around_call

# On a CPU, operations that are fused into one library call allocate this many intermediates of their own.
_FUSED_COPIES = 3
_OPERATIONS_IN_A_LAYER = 8


class JaxProbes(Probes[Any]):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._asides: dict[Any, Any] = {}

    def _aside(self, function: Callable[[Any], Any], batch: Batch) -> Any:
        pairs = self.engine.variables.values()
        variables = [variable for variable, _ in pairs]

        def pure(values: list[Any], data: Any) -> Any:
            data = jax.tree.map(jax.numpy.asarray, data)
            return run_stateless(function, data, list(zip(variables, values, strict=True)))

        run = self._asides.setdefault(function, pure if self.engine.is_eager else jax.jit(pure))
        inputs = jax.tree.map(local, ([value for _, value in pairs], batch.data))
        return jax.block_until_ready(run(*trainers.keep_64_bits(inputs)))

    def gradient(self, function: Callable[[Any], Any], inputs: Any) -> tuple[Any, Any]:
        return jax.value_and_grad(function)(inputs)

    def footprint(self, batch: Batch) -> int:
        if self.engine.is_eager:
            return super().footprint(batch)
        largest = 0 if self.engine.devices.has_accelerator() else self.engine.program(batch).largest
        return self.analysis(batch) + _FUSED_COPIES * largest // (jax.process_count() if self.engine.mesh else 1)

    def analysis(self, batch: Batch, body: Body | None = None) -> int:
        need = self.engine.program(batch, body).run.memory_analysis()
        if need is None:
            return 0
        inputs = need.argument_size_in_bytes - sum(slot.nbytes for slot in self.engine.variables.all)
        each = need.temp_size_in_bytes + need.output_size_in_bytes - need.alias_size_in_bytes + max(inputs, 0)
        return each * (1 if self.engine.devices.has_accelerator() else self.engine.replicas)  # CPUs share a memory.

    @contextlib.contextmanager
    def counting(self, sizes: list[int]) -> Iterator[None]:
        """Eager JAX has no hook on its operations, so count the layers' outputs, several times over."""

        def counted(layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            sizes.extend(_OPERATIONS_IN_A_LAYER * getattr(x, "nbytes", 0) for x in jax.tree.leaves(outputs))
            return outputs

        with contextlib.ExitStack() as stack:
            for layer in anatomy.layers(self.engine.model):
                stack.enter_context(around_call(layer, counted))
            yield
