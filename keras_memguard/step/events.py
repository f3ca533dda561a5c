"""What the steps tell whoever listens. Nothing that a listener does changes how they go on."""

from collections.abc import Callable
from typing import NamedTuple

from keras_memguard.backends import Batch, Engine
from keras_memguard.core import Kind, Mode
from keras_memguard.planning.stuck import Stuck
from keras_memguard.strategies import Plan


class Ran(NamedTuple):
    """A batch has run: in a new way, or after a `failure`."""

    batch: Batch
    plan: Plan
    failure: Kind | None
    lost: int  # Earlier batches that going back to a snapshot has cost.
    grown_from: int | None  # The rows that it had come down to, if the memory has returned since.
    was_told: bool  # Whether an earlier call has found this way.


class Abandoned(NamedTuple):
    """A batch has ended in `error`: because no plan is left, if `stuck`, or else for another reason."""

    batch: Batch
    engine: Engine
    error: BaseException
    stuck: Stuck | None
    failure: Kind | None
    lost: int


class Unguarded(NamedTuple):
    """The model makes its steps in a way that no engine reproduces."""


type Event = Ran | Abandoned | Unguarded
type Listener = Callable[[Event, Mode, int], None]  # Also takes the number of the step in its pass.
