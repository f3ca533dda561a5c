"""What one guarded call was asked to do."""

from dataclasses import dataclass, field

from keras_memguard.backends.engine import Mode
from keras_memguard.backends.feed import Feed
from keras_memguard.collector import Collector
from keras_memguard.options import Options
from keras_memguard.report import Report


@dataclass
class Job:
    options: Options
    report: Report = field(default_factory=Report)
    feeds: dict[Mode, Feed] = field(default_factory=dict)  # For the data that is streamed.
    collector: Collector | None = None
    epochs: int = 1
    started: bool = False  # Whether any step has been asked for.
