"""Steps on JAX, as pure functions of the model's state."""

import contextlib
import functools
import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import keras
import numpy as np

from keras_memguard.backends import Batch, Body, Engine
from keras_memguard.backends.engine import inputs_of
from keras_memguard.backends.jax.convolutions import with_fast_convolutions
from keras_memguard.backends.jax.devices import JaxDevices
from keras_memguard.backends.jax.pieces import JaxPieces
from keras_memguard.backends.jax.probes import JaxProbes
from keras_memguard.backends.jax.recomputer import JaxRecomputer
from keras_memguard.backends.jax.tensors import JaxTensors, local, put
from keras_memguard.backends.jax.variables import JaxVariables
from keras_memguard.core import MIB, Mode
from keras_memguard.keras_internals import trainers
from keras_memguard.keras_internals.feed import Ticket
from keras_memguard.memory import heap, host

_SCAN_PAYS_FROM = {"train": 2000, "test": 700, "predict": 700}  # Steps, as it has to be compiled.
_RELEASE_SECONDS = 0.1  # At the most.
_add = jax.jit(lambda totals, values: jax.tree.map(operator.add, totals, values), donate_argnums=0)
# A function that the user has compiled is traced again for each value of this, and so sees what a body has patched.
_traced_for = jax.make_user_context(default_value=None)
_stacked = jax.jit(jax.numpy.stack)
_traces = itertools.count()


class Program(NamedTuple):
    run: Any
    largest: int = 0  # The bytes of the largest value that it computes.
    scratch: int = 0  # The bytes of the one buffer for its intermediate values.
    outputs: int = 0  # The bytes of the results that need memory of their own.


def _compile(function: Any, *args: Any) -> Program:
    traced = function.trace(*args)
    values = [value.aval for equation in traced.jaxpr.eqns for value in equation.outvars]
    sizes = (value.size * value.dtype.itemsize for value in values if hasattr(value, "size"))
    compiled = traced.lower().compile()
    if (need := compiled.memory_analysis()) is None:
        return Program(compiled, max(sizes, default=0))
    outputs = need.output_size_in_bytes - need.alias_size_in_bytes
    return Program(compiled, max(sizes, default=0), need.temp_size_in_bytes, outputs)


def _await_release(program: Program, before: float) -> None:
    """On a CPU, a step gives its memory back on another thread, after the wait. The next must not come sooner."""
    if before < math.inf and program.scratch > MIB:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while host.reserved() >= before + program.outputs + program.scratch / 2 and time.monotonic() < deadline:
            time.sleep(_RELEASE_SECONDS / 1000)


def _with_receipt(function: Any, *args: Any) -> Any:
    """All results of one program share its fate. The receipt is one that no later program takes for itself."""
    return *function(*args), jax.numpy.zeros((), bool)


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


class JaxEngine(Engine):
    tensors = JaxTensors()
    variables: JaxVariables
    devices: JaxDevices
    recomputer: JaxRecomputer

    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self.has_analysis = self.is_async = self._jit = bool(model.jit_compile) and not model.run_eagerly
        self.is_eager = self.compiles_each_size = not self._jit  # Each operation apart.
        self.devices = JaxDevices(model)
        self.mesh = self._replicated = None
        if distribution := keras.distribution.distribution():
            self.mesh = distribution.device_mesh.backend_mesh
            self._replicated = jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec())
            self.replicas = max(distribution.device_mesh.shape[0] // jax.process_count(), 1)
        elif self._jit:
            self.many_pays_from = 0
        self.variables = JaxVariables(model, mode, self._jit and mode == "train", self._replicated, self.devices)
        self.probes, self.recomputer, self.pieces = JaxProbes(self), JaxRecomputer(self), JaxPieces(self)
        grouping = tuple(tuple(map(id, group)) for group in self.variables.groups)
        self._programs = self.compiled.setdefault((grouping, tuple(self.variables.donated), *self.devices.all), {})
        self._has_loader = False  # Of the user's, rather than a feed of ours.
        self._started: list[Any] | None = None  # Within `start`, a result of each program that has been run.

    def is_stale(self, args: tuple[Any, ...]) -> bool:
        variables = self.variables
        return args[0] is not variables.shown and list(map(len, args[0])) != list(map(len, variables.groups))

    def adopt(self, args: tuple[Any, ...]) -> None:
        self.variables.adopt(args[0])

    def receive(self, args: tuple[Any, ...]) -> Iterator[Batch]:
        iterator = args[1]
        first = next(iterator)
        if stream := Ticket.redeem(first):
            return map(self.batch, stream)
        self._has_loader = True
        stacked = self.model.steps_per_execution > 1 and trainers.jax_batches(first, local)
        items = stacked or itertools.chain([first], iterator)
        return (self.batch(jax.tree.map(local, data) if self.mesh else data) for data in items)

    def own(self, batch: Batch) -> Batch:
        # On a CPU, JAX reads the loader's array in place.
        if not self._has_loader or self.devices.has_accelerator():
            return batch
        return batch.map(lambda x: np.array(x) if isinstance(x, jax.Array | np.ndarray) else x)

    def start[T](self, work: Callable[[], T]) -> Callable[[], T]:
        started = self._started = []
        try:
            result = work()
        finally:
            self._started = None
        return lambda: (jax.block_until_ready(started), result)[1]

    def reply(self, outputs: Any) -> Any:
        return outputs, self.variables.shown

    def standalone(self) -> contextlib.AbstractContextManager[None]:
        return self.variables.borrowed()

    def rows_in_step(self, batch: Batch) -> Any:
        return self.constant(batch.rows * (jax.process_count() if self.mesh and not batch.shared else 1), "float32")

    def _on_device(self, array: Any) -> Any:
        return put(self._replicated, array)

    def _placed(self, batch: Batch) -> Any:
        """Under `DataParallel`, the rows dealt out; or if they do not divide, all on every device."""
        if self.mesh is None:
            return trainers.keep_64_bits(batch.data)
        sharding = self._replicated
        if not batch.shared and batch.rows % self.replicas == 0:
            sharding = jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec(self.mesh.axis_names[0]))
        return jax.tree.map(functools.partial(put, sharding), batch.data)

    def _values(self, group: int) -> list[Any]:
        return [
            trainers.get_stateless_scope().get_current_value(variable) for variable in self.variables.groups[group]
        ]

    def _update(self, group: int, values: list[Any]) -> None:
        for variable, old, new in zip(self.variables.groups[group], self._values(group), values, strict=True):
            if new is not old:
                variable.assign(new)

    def step(self, data: Any) -> Any:
        state = tuple(map(self._values, range(len(self.variables.groups))))
        outputs, new = self._own_step(state, data)
        for group, values in enumerate((state[0], new) if self.mode == "predict" else new):
            self._update(group, values)
        return outputs

    def predict(self, data: Any) -> Any:
        outputs, new = self.model.predict_step((self._values(0), self._values(1)), inputs_of(data))
        self._update(1, new)
        return outputs

    def apply(self, gradients: list[Any]) -> None:
        weights, slots = self.model.optimizer.stateless_apply(self._values(2), gradients, self._values(0))
        self._update(0, weights)
        self._update(2, slots)

    def _pure(
        self, body: Body | None, donated: list[Any], kept: list[Any], data: Any, args: Any, totals: Any = None
    ) -> Any:
        """Returns all the donated values, the body's result, and those of the kept that it has changed.

        JAX gives donated memory to the first output of its shape. In another order, all of it would be copied.
        """
        variables = [
            self.variables.groups[slot.group][slot.position]
            for slot in self.variables.donated + self.variables.kept
        ]
        with keras.StatelessScope(list(zip(variables, donated + kept, strict=True))) as scope:
            before = list(map(scope.get_current_value, variables))
            with _traced_for(next(_traces) if (body or self.recomputer.way) and self._jit else None):
                result = body(data, args) if body else self.step(data)
        if totals:
            result = result[0], [_add(totals, result[1][0]), result[1][1]]
        after, count = list(map(scope.get_current_value, variables)), len(donated)
        return after[:count], result, {i: x for i, x in enumerate(after[count:]) if x is not before[count + i]}

    def _scan(self, donated: list[Any], kept: list[Any], stacked: Any, *_: Any) -> Any:
        written: list[int] = []

        def step(carry: Any, data: Any) -> Any:
            new, result, changed = self._pure(None, carry[0], carry[1], data, None)
            written[:] = changed
            return (new, [changed.get(i, value) for i, value in enumerate(carry[1])]), result

        (donated, kept), results = jax.lax.scan(step, (donated, kept), stacked)
        return donated, results, {i: kept[i] for i in written}

    def _program(self, body: Body | None, data: Any, args: Any, totals: Any = None, many: bool = False) -> Program:
        function: Any = functools.partial(
            _with_receipt, self._scan if many else functools.partial(self._pure, body)
        )
        if not self._jit:
            return Program(function)
        programs = self._cache_for(body, self._programs)
        sharded = self.mesh and [x.is_fully_replicated for x in jax.tree.leaves(data)][:1] == [False]
        key = (self.recomputer.way, many, bool(sharded), _signature((data, args)))
        if key not in programs:
            options = self.recomputer.compiler_options()
            if self.recomputer.way.pieces > 1 and not self.devices.has_accelerator():
                function = with_fast_convolutions(function)
            jitted = jax.jit(
                function, donate_argnums=(0, 4), out_shardings=self._replicated, compiler_options=options
            )
            programs[key] = _compile(jitted, *self._inputs(), data, args, totals)
        return programs[key]

    def _inputs(self) -> tuple[list[Any], list[Any]]:
        return self.variables.get(self.variables.donated), self.variables.get(self.variables.kept)

    def program(self, batch: Batch, body: Body | None = None) -> Program:
        """By default, that of the model's step."""
        return self._program(body, self._placed(batch), None)

    def forget(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        if self.is_eager and not self.devices.has_accelerator():
            jax.clear_caches()
        programs = self._cache_for(None, self._programs)
        for key in [key for key in programs if tuple(shape for shape, _ in key[-1][1]) == shapes]:
            del programs[key]

    def prepare(self, batch: Batch) -> None:
        self.program(batch)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None, totals: Any = None) -> Any:
        data = batch and self._placed(batch)
        return self._execute(self._program(body, data, args, totals), data, args, totals)

    def _execute(self, program: Program, data: Any, args: Any, totals: Any = None) -> Any:
        if not self._jit:
            data = jax.tree.map(jax.numpy.asarray, data)
        variables = self.variables
        before = host.reserved() if heap.Tight.is_on() and self._started is None else math.inf
        donated, result, changed, receipt = program.run(*self._inputs(), data, args, totals)
        variables.set(variables.donated, donated)
        if self._started is None:  # A failure is only reported to whoever waits.
            jax.block_until_ready(receipt if self._jit else (result, donated, changed))
            _await_release(program, before)
        else:
            self._started.append(receipt)
        variables.set(map(variables.kept.__getitem__, changed), changed.values())
        return result

    def run_many(self, batches: list[Batch], steps_in_run: int) -> Iterable[Any]:
        if steps_in_run < _SCAN_PAYS_FROM[self.mode]:
            program = self.program(batches[0])
            return [self._execute(program, self._placed(batch), None) for batch in batches]
        stacked = self._placed(self.batch(jax.tree.map(self._stack, *(batch.data for batch in batches))))
        results = self._execute(self._program(None, stacked, None, many=True), stacked, None)
        return self.tensors.unstacked(results, len(batches))

    def _stack(self, *column: Any) -> Any:
        on_card = self.devices.has_accelerator() and isinstance(column[0], jax.Array)
        return _stacked(column) if on_card else np.stack(column)

    def add_gradients(self, batch: Batch, body: Body, args: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
        # In the piece's own program. Gradients that left it would be freed late, beside the next piece's.
        weights = [slot for slot in self.variables.all if slot.group == 0]
        return self.run(batch, body, args, totals or self._zeros(self.variables.get(weights)))

    @functools.cached_property
    def _zeros(self) -> Any:
        return jax.jit(lambda weights: jax.tree.map(jax.numpy.zeros_like, weights), out_shardings=self._replicated)
