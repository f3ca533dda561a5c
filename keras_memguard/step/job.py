"""What one guarded call was asked to do."""

import threading
from dataclasses import dataclass, field
from typing import Any

from keras_memguard.backends import Devices
from keras_memguard.core import Mode, Options
from keras_memguard.data.collector import Collector
from keras_memguard.keras_internals.feed import Feed
from keras_memguard.planning.watch import Watch


@dataclass
class Job:
    options: Options
    devices: Devices
    loaders: list[Any]  # The user's datasets and generators.
    feeds: dict[Mode, Feed] = field(default_factory=dict)  # For the data that is streamed.
    collector: Collector | None = None
    is_lone: bool = False  # Whether each batch is a call of its own, and the weights may change in between.
    # The shapes of batch that a step has been compiled for, oldest first.
    compiled_for: dict[tuple[tuple[int, ...], ...], None] = field(default_factory=dict)
    started: threading.Event = field(default_factory=threading.Event)  # Set when a step is first asked for.
    watch: Watch = field(init=False)

    def __post_init__(self) -> None:
        self.watch = Watch(self.devices, self.options.memory_limit)
