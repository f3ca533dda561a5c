"""Steps on JAX. The state is the lists that Keras passes in, kept up to date in place."""

import contextlib
import functools
import itertools
import operator
from collections import UserList
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.jax import trainer
from keras.src.trainers.data_adapters import data_adapter_utils

from keras_memguard.backends import anatomy
from keras_memguard.backends.engine import SLOW_LOAD_SECONDS, Batch, Body, Engine, Mode, State
from keras_memguard.backends.feed import Lookahead, Ticket
from keras_memguard.backends.hooks import patched

GROUPS = {
    "train": ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables"),
    "test": ("trainable_variables", "non_trainable_variables", "metrics_variables"),
    "predict": ("trainable_variables", "non_trainable_variables"),
}
_SCAN_PAYS_FROM = {"train": 2000, "test": 700, "predict": 700}  # Steps, as it has to be compiled.
# JAX cuts NumPy's 64-bit arrays to 32 bits. Since Keras 3.16, the user can ask for them to stay whole.
_whole = getattr(trainer, "_keep_64bit_dtypes", lambda data: data)
_copy = jax.jit(lambda arrays: jax.tree.map(jax.numpy.copy, arrays))
_add = jax.jit(lambda totals, values: jax.tree.map(operator.add, totals, values), donate_argnums=0)


class Slot(NamedTuple):
    group: int
    position: int
    nbytes: int


class Program(NamedTuple):
    run: Any
    largest: int = 0  # The bytes of the largest value that it computes.


def _compile(function: Any, *args: Any) -> Program:
    traced = function.trace(*args)
    values = [value.aval for equation in traced.jaxpr.eqns for value in equation.outvars]
    sizes = (value.size * value.dtype.itemsize for value in values if hasattr(value, "size"))
    return Program(traced.lower().compile(), max(sizes, default=0))


def _local(array: Any) -> Any:
    """The part of a global array that this process holds."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    if array.is_fully_replicated:
        return array.addressable_data(0)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[at] for at in sorted(shards)])


def _untracked(values: list[Any]) -> UserList[Any]:
    """A view that Keras does not search for variables, as it does a list, after every step."""
    view: UserList[Any] = UserList()
    view.data = values
    return view


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


class JaxEngine(Engine):
    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        super().__init__(model, mode, function)
        self._jit = model.jit_compile and not model.run_eagerly
        self.has_analysis = bool(self._jit)
        self._variables = [
            getattr(model.optimizer, "variables", []) if name == "optimizer_variables" else getattr(model, name)
            for name in GROUPS[mode]
        ]
        self._slots = [
            [Slot(i, j, anatomy.nbytes([variable])) for j, variable in enumerate(group)]
            for i, group in enumerate(self._variables)
        ]
        self._all = list(itertools.chain(*self._slots))
        self._by_variable: dict[int, list[Slot]] = {}
        for slot in self._all:
            self._by_variable.setdefault(id(self._variables[slot.group][slot.position]), []).append(slot)
        self._state: Any = None
        self._shown: Any = None  # The same, as Keras gets it back.
        self._source, self._loads = Lookahead(iter(())), False
        self._mesh = self._replicated = None
        if distribution := keras.distribution.distribution():
            self._mesh = distribution.device_mesh.backend_mesh
            self._replicated = jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec())
            self.replicas = max(distribution.device_mesh.shape[0] // jax.process_count(), 1)
        elif self._jit:
            self.many_pays_from = 0
        # Only large variables are donated to the step. The others keep their old value for free.
        self._layout = super().state()
        self._donated = self._layout.large if self._jit else []
        donated = set(self._donated)
        self._kept = [slot for slot in self._all if slot not in donated]
        self._programs = self.compiled.setdefault((tuple(self._by_variable), tuple(self._donated)), {})
        self._bodies: dict[Any, Any] = {}

    def is_stale(self, args: tuple[Any, ...]) -> bool:
        return args[0] is not self._shown and list(map(len, args[0])) != list(map(len, self._slots))

    def receive(self, args: tuple[Any, ...], count: int) -> list[Batch]:
        state, iterator = args
        if state is not self._shown:
            self._state = tuple(getattr(group, "data", group) for group in state)
            self._shown = tuple(map(_untracked, self._state))
        # Keras keeps copies of the lists to write back, which would miss what happens before an error.
        vars(self.model)["_jax_state"] = dict(zip(GROUPS[self.mode], self._state, strict=True))
        if iterator is not self._source.iterator:
            self._source = Lookahead(iterator)
        first, self._loads = self._source.take(), False
        if items := Ticket.redeem(first, count):
            return list(map(self.batch, items))
        self.is_starved = count == 1 and self._source.seconds > SLOW_LOAD_SECONDS
        if self.model.steps_per_execution == 1 or not hasattr(data_adapter_utils, "PartialBatchList"):
            items = [first, *itertools.islice(iterator, count - 1)]
        elif isinstance(first, data_adapter_utils.PartialBatchList):
            items = list(first)
        else:  # Newer Keras stacks the batches of an execution.
            items = [
                jax.tree.map(lambda x, i=i: _local(x)[i], first) for i in range(len(jax.tree.leaves(first)[0]))
            ]
        return [self.batch(jax.tree.map(_local, data) if self._mesh else data) for data in items]

    def load_beside(self, batch: Batch) -> None:
        # JAX reads the loader's array in place, and a loader may fill the same one again.
        own = self.batch(jax.block_until_ready(_copy(_whole(batch.data))))
        batch.data, batch.leaves, self._loads = own.data, own.leaves, True

    def reply(self, outputs: Any) -> Any:
        return outputs, self._shown

    @contextlib.contextmanager
    def standalone(self) -> Iterator[None]:
        self._state = tuple([variable.value for variable in group] for group in self._variables)
        try:
            yield
        finally:
            for variable, value in zip(itertools.chain(*self._variables), self._get(self._all), strict=True):
                variable.assign(value)

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        return (np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)[start:stop]

    def rows_in_step(self, batch: Batch) -> Any:
        return np.float32(batch.rows * (jax.process_count() if self._mesh and not batch.shared else 1))

    def _placed(self, batch: Batch) -> Any:
        """Under `DataParallel`, the rows dealt out; or if they do not divide, all on every device."""
        if self._mesh is None:
            return _whole(batch.data)
        sharding = self._replicated
        if not batch.shared and batch.rows % self.replicas == 0:
            sharding = jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec(self._mesh.axis_names[0]))
        return jax.tree.map(functools.partial(self._put, sharding), batch.data)

    def _put(self, sharding: Any, value: Any) -> Any:
        if sharding is None or sharding.is_fully_addressable:
            return jax.device_put(_whole(value), sharding)
        return jax.make_array_from_process_local_data(sharding, _whole(np.asarray(value)))

    def _values(self, group: int) -> list[Any]:
        return [get_stateless_scope().get_current_value(variable) for variable in self._variables[group]]

    def _update(self, group: int, values: list[Any]) -> None:
        for variable, old, new in zip(self._variables[group], self._values(group), values, strict=True):
            if new is not old:
                variable.assign(new)

    def step(self, data: Any) -> Any:
        state = tuple(map(self._values, range(len(self._variables))))
        outputs, new = getattr(self.model, f"{self.mode}_step")(state, data)
        for group, values in enumerate((state[0], new) if self.mode == "predict" else new):
            self._update(group, values)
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
        variables = [self._variables[slot.group][slot.position] for slot in self._donated + self._kept]
        with keras.StatelessScope(list(zip(variables, donated + kept, strict=True))) as scope:
            before = list(map(scope.get_current_value, variables))
            result = body(data, args) if body else self.step(data)
        if totals:
            result = result[0], _add(totals, result[1])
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
        function = functools.partial(self._scan) if many else functools.partial(self._pure, body)
        if not self._jit:
            return Program(function)
        programs = self._programs if body is None else self._bodies
        sharded = self._mesh and [x.is_fully_replicated for x in jax.tree.leaves(data)][:1] == [False]
        key = (body, many, bool(sharded), _signature((data, args)))
        if key not in programs:
            jitted = jax.jit(function, donate_argnums=(0, 4), out_shardings=self._replicated)
            programs[key] = _compile(jitted, self._get(self._donated), self._get(self._kept), data, args, totals)
        return programs[key]

    def _get(self, slots: list[Slot]) -> list[Any]:
        state = self._state
        return [state[group][position] for group, position, _ in slots]

    def prepare(self, batch: Batch) -> None:
        self._program(None, self._placed(batch), None)

    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None, totals: Any = None) -> Any:
        data = batch and self._placed(batch)
        return self._execute(self._program(body, data, args, totals), data, args, totals)

    def _execute(self, program: Program, data: Any, args: Any, totals: Any = None, wait: bool = True) -> Any:
        if not self._jit:
            data = jax.tree.map(jax.numpy.asarray, data)
        donated, result, changed = program.run(self._get(self._donated), self._get(self._kept), data, args, totals)
        state = self._state
        for (group, position, _), value in zip(self._donated, donated, strict=True):
            state[group][position] = value
        if self._loads:
            self._source.load()
        # A failure is only reported to whoever waits, and all results of one program share its fate.
        if wait:
            outputs = jax.tree.leaves((result, donated, changed))
            jax.block_until_ready(outputs[:1] if self._jit else outputs)
        for i, value in changed.items():
            group, position, _ = self._kept[i]
            state[group][position] = value
        return result

    def run_many(self, batches: list[Batch], steps_in_run: int) -> list[Any]:
        if steps_in_run < _SCAN_PAYS_FROM[self.mode]:
            program = self._program(None, self._placed(batches[0]), None)
            results = [
                self._execute(program, self._placed(each), None, wait=each is batches[-1]) for each in batches
            ]
            return jax.block_until_ready(results)
        stacked = _whole(jax.tree.map(lambda *column: np.stack(column), *(batch.data for batch in batches)))
        return self.unstack(
            self._execute(self._program(None, stacked, None, many=True), stacked, None), len(batches)
        )

    def add_gradients(self, batch: Batch, body: Body, args: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
        # In the piece's own program. Gradients that left it would be freed late, beside the next piece's.
        return self.run(batch, body, args, totals or self._zeros(self._state[0]))

    @functools.cached_property
    def _zeros(self) -> Any:
        return jax.jit(lambda weights: jax.tree.map(jax.numpy.zeros_like, weights), out_shardings=self._replicated)

    def forward(self, batch: Batch) -> tuple[Any, bool]:
        x = keras.utils.pack_x_y_sample_weight(keras.utils.unpack_x_y_sample_weight(batch.data)[0])
        outputs, advanced = self._predict(*_whole(jax.tree.map(_local, (tuple(self._state[:2]), x))))
        return jax.block_until_ready(outputs), bool(advanced)

    @functools.cached_property
    def _predict(self) -> Any:
        def predict(state: Any, x: Any) -> Any:
            outputs, new = self.model.predict_step(state, x)
            return outputs, any(a is not b for a, b in zip(new, state[1], strict=True))

        return jax.jit(predict) if self._jit else predict

    def footprint(self, batch: Batch) -> int:
        if not self._jit:
            return self.footprint_by_forward(batch, self._counting)
        # On a CPU, operations that are fused into one library call allocate their own intermediates.
        largest = self._program(None, self._placed(batch), None).largest if jax.default_backend() == "cpu" else 0
        return self.analysis(batch) + 3 * largest // (jax.process_count() if self._mesh else 1)

    def analysis(self, batch: Batch) -> int:
        need = self._program(None, self._placed(batch), None).run.memory_analysis()
        if need is None:
            return 0
        inputs = need.argument_size_in_bytes - sum(slot.nbytes for slot in self._all)
        each = need.temp_size_in_bytes + need.output_size_in_bytes - need.alias_size_in_bytes + max(inputs, 0)
        return each * (self.replicas if jax.default_backend() == "cpu" else 1)  # CPU devices share one memory.

    @contextlib.contextmanager
    def _counting(self, sizes: list[int]) -> Iterator[None]:
        """Eager JAX has no hook on its operations, so count the layers' outputs, several times over."""

        def counted(call: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(call)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                outputs = call(*args, **kwargs)
                sizes.extend(8 * getattr(x, "nbytes", 0) for x in jax.tree.leaves(outputs))
                return outputs

            return wrapper

        with contextlib.ExitStack() as stack:
            for layer in anatomy.layers(self.model):
                stack.enter_context(patched(layer, call=counted(layer.call)))
            yield

    def to_host(self, tensor: Any) -> Any:
        return np.asarray(_local(tensor))

    def state(self) -> State:
        return self._layout

    def slots(self, variable: Any) -> list[Any]:
        return self._by_variable.get(id(variable), [])

    def size(self, slot: Any) -> int:
        return slot.nbytes

    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        if set(slots).isdisjoint(self._donated):
            return functools.partial(self._get, slots)
        return lambda: jax.block_until_ready(_copy(self._get(slots)))

    def read(self, slot: Any) -> Any:
        # A copy: JAX does not donate an array while NumPy has a view of it.
        return np.array(_local(self._state[slot.group][slot.position]))

    def write(self, slot: Any, value: Any) -> None:
        if not isinstance(value, jax.Array):
            value = (
                jax.numpy.array(_whole(value))
                if self._mesh is None
                else self._put(self._replicated, np.array(value))
            )
        self._state[slot.group][slot.position] = value

    def is_damaged(self) -> bool:
        try:
            jax.block_until_ready(self._get(self._donated))
        except RuntimeError:  # Deleted, or the result of a step that failed.
            return True
        return False
