"""What the rest of the package asks of a framework, to run one model's steps."""

import contextlib
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from keras_memguard.backends import anatomy
from keras_memguard.errors import classify
from keras_memguard.units import MIB

Mode = Literal["train", "test", "predict"]
# A step of our own, as `body(data, args)`. It reads and writes Keras variables like eager code,
# calls `Engine.step` for the model's step, and is compiled as the model's step would be.
# It returns what the model's step returned, and a list of values that stay with their replica.
Body = Callable[[Any, Any], tuple[Any, list[Any]]]

# Where a batch takes longer, it gains more to load during a step than to share a dispatch.
SLOW_LOAD_SECONDS = 1e-3
# Variables up to this size in all have an undo point at every step, whatever the step takes.
_ALWAYS_HELD = MIB
# Compiled steps outlive a call, as Keras's do. They go when the function that Keras made goes.
COMPILED: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


class Shared(NamedTuple):
    """Rows too few to deal out among the replicas, each of which has them all."""

    data: Any


class Batch:
    """The data of one step, with its sizes."""

    __slots__ = ("data", "leaves", "rows", "shapes", "shared")

    def __init__(self, data: Any, shape: Callable[[Any], tuple[int, ...]], shared: bool = False) -> None:
        self.data, self.shared = data, shared
        self.leaves = keras.tree.flatten(data)
        self.shapes = tuple([shape(leaf) for leaf in self.leaves if leaf is not None])
        self.rows = next((sizes[0] for sizes in self.shapes if sizes), 1)

    @property
    def sample(self) -> tuple[int, ...]:
        return tuple(math.prod(sizes[1:]) for sizes in self.shapes)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


class State(NamedTuple):
    """The variables that a step may write, in the framework's own form."""

    settings: list[Any]  # See `anatomy.settings`.
    small: list[Any]
    large: list[Any]
    large_bytes: int


class Engine(ABC):
    """Runs one mode's steps of one model, and reads and writes the state that they change."""

    # Whether there is an `analysis`, so that a size need not be run to be measured.
    has_analysis = False
    # Whether each batch size has to be compiled, which makes measuring at small sizes slow.
    compiles_each_size = False
    # The steps in a run from which `run_many` earns back its compilation.
    many_pays_from: float = math.inf
    # Whether the last batch was slow to come, and Python could load the next while a step runs.
    is_starved = False
    # The replicas in this process.
    replicas = 1

    def __init__(self, model: Any, mode: Mode, function: Any) -> None:
        self.model, self.mode, self.function = model, mode, function
        self.compiled = COMPILED.setdefault(function, {})

    # The seam: Keras's arguments in, Keras's results out.

    @abstractmethod
    def receive(self, args: tuple[Any, ...], count: int) -> list[Batch]:
        """Up to `count` batches from the arguments of Keras's function, or StopIteration."""

    def load_beside(self, batch: Batch) -> None:
        """Load the next batch while this one runs."""
        raise NotImplementedError

    def is_stale(self, args: tuple[Any, ...]) -> bool:
        """Whether these arguments show that the model's variables have been regrouped."""
        return False

    def reply(self, outputs: Any) -> Any:
        return outputs

    @contextlib.contextmanager
    def standalone(self) -> Iterator[None]:
        """Within this, steps can run outside any Keras call."""
        yield

    # Batches.

    def batch(self, data: Any) -> Batch:
        if isinstance(data, Shared):
            return Batch(data.data, self.shape, shared=True)
        return Batch(data, self.shape)

    def shape(self, leaf: Any) -> tuple[int, ...]:
        return tuple(np.shape(leaf))

    def slice(self, leaf: Any, start: int, stop: int) -> Any:
        return leaf[start:stop]

    def cut(self, batch: Batch, start: int, stop: int) -> Batch:
        if stop - start == batch.rows:
            return batch
        return self._map(batch, lambda leaf: self.slice(leaf, start, stop))

    def _map(self, batch: Batch, function: Callable[[Any], Any]) -> Batch:
        leaves = [None if leaf is None else function(leaf) for leaf in batch.leaves]
        return Batch(keras.tree.pack_sequence_as(batch.data, leaves), self.shape, batch.shared)

    def doubled(self, batch: Batch) -> Batch:
        return self._map(batch, lambda leaf: self.join([self.to_host(leaf)] * 2))

    def parts(self, batch: Batch, cuts: list[tuple[int, int]]) -> Iterator[Batch]:
        """The pieces of a batch whose results are added up: each sample keeps its replica."""
        return (self.cut(batch, *bounds) for bounds in cuts)

    def rows_in_step(self, batch: Batch) -> Any:
        """The rows that a body would see of this batch, as an argument for one."""
        return np.float32(batch.rows)

    def output_loss_weight(self, rows: Any) -> Any:
        """The weight that Keras gives a batch in the logged loss of each output."""
        return rows

    # Steps.

    @abstractmethod
    def step(self, data: Any) -> Any:
        """The model's own step, for a body to call."""

    def apply(self, gradients: list[Any]) -> None:
        """Update the weights, for a body to call."""
        self.model.optimizer.apply(gradients, self.model.trainable_weights)

    @abstractmethod
    def prepare(self, batch: Batch) -> None:
        """Trace or build, so that every variable that can be made ahead of the first step exists."""

    @abstractmethod
    def run(self, batch: Batch | None, body: Body | None = None, args: Any = None) -> Any:
        """Run `body`, by default the model's step. A failed allocation raises here, not later."""

    def run_many(self, batches: list[Batch], steps_in_run: int) -> list[Any]:
        """Run the model's step on batches of one shape, with no wait between them."""
        raise NotImplementedError

    def add_gradients(self, batch: Batch, body: Body, args: Any, totals: list[Any]) -> tuple[Any, list[Any]]:
        """`run` a body that keeps gradients, and add them to the totals so far, if any, which are used up."""
        logs, values = self.run(batch, body, args)
        sums = []
        while values:
            value, total = values.pop(), totals.pop() if totals else None
            sums.append(value if total is None else self.plus(total, value))
        return logs, sums[::-1]

    def plus(self, total: Any, value: Any) -> Any:
        return total + value

    @abstractmethod
    def forward(self, batch: Batch) -> tuple[Any, bool]:
        """The predictions, and whether making them advanced a seed. Leaves no trace."""

    @abstractmethod
    def footprint(self, batch: Batch) -> int:
        """A generous bound on what a step adds to the memory in use, found without running it."""

    def analysis(self, batch: Batch) -> int:
        """What the compiler plans to add to the memory in use. A CPU's libraries take more by themselves."""
        raise NotImplementedError

    def footprint_by_forward(self, batch: Batch, counting: Callable[[list[int]], Any]) -> int:
        """`footprint` where there is no graph: count what a prediction on two samples allocates."""
        key = ("forward", batch.sample)
        if key not in self.compiled:
            few, sizes = self.cut(batch, 0, min(batch.rows, 2)), [batch.elements * 4 // batch.rows]
            try:
                with self.alone(), counting(sizes):
                    self.forward(few)
            except Exception as error:
                if classify(error):
                    raise
                sizes = [batch.elements * 4000 // batch.rows]  # A GAN has no forward pass to count.
            self.compiled[key] = sum(sizes) // few.rows, anatomy.nbytes(self.model.trainable_variables)
        per_sample, weights = self.compiled[key]
        return per_sample * batch.rows * 4 + weights * 6 if self.mode == "train" else per_sample * batch.rows

    def alone(self) -> AbstractContextManager[Any]:
        """Within this, steps involve no other process."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def unchanged(self, slots: list[Any]) -> Iterator[None]:
        """After this, the slots are as they were before."""
        before = [np.array(self.read(slot)) for slot in slots]
        yield
        for slot, value in zip(slots, before, strict=True):
            self.write(slot, value)

    def to_host(self, tensor: Any) -> Any:
        return keras.ops.convert_to_numpy(tensor)

    def dense(self, tensor: Any) -> Any:
        """An output as a NumPy array, even if it is sparse or ragged."""
        return np.asarray(keras.ops.convert_to_numpy(tensor))

    def from_host(self, array: Any) -> Any:
        """A prediction, in the form that Keras's own `predict` collects."""
        return array

    def join(self, parts: list[Any]) -> Any:
        """Predictions on the host, joined as Keras's own `predict` joins them."""
        return np.concatenate(parts)

    def gathered(self, outputs: list[Any]) -> Any:
        """The predictions of several steps as one, on the host."""

        def gather(*column: Any) -> Any:
            return self.join(list(map(self.to_host, column))) if len(column) > 1 else self.to_host(column[0])

        if not keras.tree.is_nested(outputs[0]):
            return gather(*outputs)
        return keras.tree.map_structure(gather, *outputs)

    def unstack(self, stacked: Any, count: int) -> list[Any]:
        """The results of each step of `run_many`, on the host."""
        columns = [self.to_host(leaf) for leaf in keras.tree.flatten(stacked)]
        if isinstance(stacked, dict) and len(stacked) == len(columns) and self.mode != "predict":
            names = sorted(stacked)  # Logs, at a tenth of the cost of the general way.
            return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
        return [keras.tree.pack_sequence_as(stacked, [c[i] for c in columns]) for i in range(count)]

    def foreign_optimizer(self) -> str | None:
        """The name of an optimizer in reach that is not Keras's."""
        return None

    # State.

    def state(self) -> State:
        attached = list(anatomy.attachments(self.model))
        optimizers = anatomy.optimizers(self.model, attached) if self.mode == "train" else []
        kept = anatomy.settings(self.model, optimizers)
        others = anatomy.written(self.model, optimizers, self.mode == "train") + anatomy.global_seed()
        settings = anatomy.unique(slot for variable in kept for slot in self.slots(variable))
        taken = set(map(id, settings))
        slots = [slot for variable in others for slot in self.slots(variable)] + self.loose_slots(attached)
        state, total = State([] if self.mode == "predict" else settings, [], [], 0), 0
        for slot in sorted(anatomy.unique(slots), key=self.size):
            if id(slot) not in taken:
                total += self.size(slot)
                (state.large if total > _ALWAYS_HELD and self.mode == "train" else state.small).append(slot)
        return state._replace(large_bytes=sum(map(self.size, state.large)))

    @abstractmethod
    def slots(self, variable: Any) -> list[Any]:
        """The framework's own storage for a Keras variable: one for each replica."""

    def loose_slots(self, attached: list[Any]) -> list[Any]:
        """State that Keras does not track."""
        return []

    @abstractmethod
    def size(self, slot: Any) -> int: ...

    @abstractmethod
    def holder(self, slots: list[Any]) -> Callable[[], list[Any]]:
        """A function that gives the slots' present values, safe from the next step."""

    @abstractmethod
    def read(self, slot: Any) -> Any:
        """A slot's value on the host. It may share the slot's memory."""

    @abstractmethod
    def write(self, slot: Any, value: Any) -> None:
        """Set a slot to a value from `holder` or `read`."""

    def mark(self, slots: list[Any]) -> object:
        """Equal to an earlier mark only if the slots are certainly as they were then."""
        return object()

    def is_damaged(self) -> bool:
        """Whether an unfinished step has taken variables' memory with it."""
        return False

    def clean_up(self, state: State, all_held: bool) -> None:
        """Drop what a failed step has left, and make the state writable again."""
        return None


def run_forward(model: Any, data: Any) -> tuple[Any, bool]:
    """`Engine.forward` for the back ends whose variables hold their own values."""
    x = keras.utils.unpack_x_y_sample_weight(data)[0]
    with keras.StatelessScope() as scope:
        outputs = model.predict_step(keras.utils.pack_x_y_sample_weight(x))
    return outputs, bool(scope.state_mapping)
