"""Guard calls of `train_on_batch` and its kin, which take no callbacks."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras_memguard import backends
from keras_memguard.api.calling import explaining, turn
from keras_memguard.core import Mode, Options
from keras_memguard.keras_internals.hooks import Hook
from keras_memguard.monitoring import release
from keras_memguard.reporting.narration import Narrator
from keras_memguard.reporting.report import Report
from keras_memguard.reporting.summary import Summary
from keras_memguard.step.job import Job
from keras_memguard.step.session import Session


@dataclass
class _Idle:
    """A model's sessions between two calls, which would take longer to make than a step does."""

    sessions: dict[Mode, Session]
    narrators: dict[Mode, Narrator]


class BatchCalls:
    """Until it is closed, each model holds its own sessions: held from here, they would keep it alive."""

    def __init__(self, options: Options, summary: Summary) -> None:
        self._options, self._summary, self._name = options, summary, f"_memguard_{id(self)}"
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def run(self, model: Any, mode: Mode, call: Callable[[], Any]) -> Any:
        with turn(model, mode):
            if isinstance(hook := vars(model).get(f"make_{mode}_function"), Hook) and hook.is_this_threads():
                return call()  # A callback of a guarded call has made it.
            self._models.add(model)
            idle = vars(model).setdefault(self._name, _Idle({}, {}))
            narrator = idle.narrators.get(mode) or idle.narrators.setdefault(mode, self._narrator(model))
            session = idle.sessions.pop(mode, None) or Session(model, narrator.job, mode, 1, narrator)
            try:
                with explaining(model, mode, session.job), backends.active().keeping_scopes():
                    try:
                        session.open()
                        session.begin_pass(mode)
                        result = call()
                    finally:
                        session.pause()
            except BaseException:
                session.close()
                raise
            finally:
                self._summary.add(f"{mode}_on_batch", model.name, narrator.report)
                narrator.earlier_steps += 1
            idle.sessions[mode] = session
            return result

    def _narrator(self, model: Any) -> Narrator:
        release.forget_last_failure()
        job = Job(self._options, backends.active().devices(model), [], is_lone=True)
        release.tidy(model, job.devices)
        return Narrator(Report(), job)

    def close(self) -> None:
        for model in self._models:
            for session in vars(model).pop(self._name).sessions.values():
                session.close()
