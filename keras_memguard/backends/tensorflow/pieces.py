"""Pieces on TensorFlow: each pass is one loop, and a tape is told that its gradient is another."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks

from keras_memguard.backends.pieces import Pass, Pieces
from keras_memguard.backends.row_exam import survivors
from keras_memguard.backends.tensorflow.rerouting import has_state, is_stateful, is_watched, rerouted
from keras_memguard.keras_internals.piece import Outputs, Piecewise
from keras_memguard.keras_internals.segment import Contents

type Parts = dict[tuple[str, int], Any]  # By the kind of output, and its number.


class TensorFlowPieces(Pieces[Any]):
    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        with tf.init_scope():
            yield

    def _values(self, contents: Contents) -> list[tuple[Any, Any]]:
        return [(variable, tf.convert_to_tensor(value)) for variable, value in super()._values(contents)]

    @contextlib.contextmanager
    def _effects(self, contents: Contents) -> Iterator[list[Any]]:
        found, made = list[Any](), list[weakref.ref[Any]]()

        def note(kind: str | bytes, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
            found.extend(filter(is_stateful, [tf.compat.as_str(kind)]))
            made.extend(weakref.ref(x) for x in outputs or () if not tf.is_symbolic_tensor(x))

        op_callbacks.add_op_callback(note)
        try:
            yield found
        finally:
            op_callbacks.remove_op_callback(note)
        found += survivors(made)

    def _in_pieces(self, piece: Piecewise) -> Outputs:
        shared, state = (list(map(tf.convert_to_tensor, values)) for values in (piece.shared(), piece.state()))
        return _Loop(piece, state).recorded(Pass(piece, piece.rows, shared))


class _Loop:
    """The passes of one call. All start from the same state, and so draw the same random numbers.

    XLA wants pieces of one size. So the first rows are repeated to fill them, and given no gradient.
    """

    def __init__(self, piece: Piecewise, state: list[Any]) -> None:
        self._name, self._count, self._given = piece.segment.contents.name, piece.count, len(piece.rows)
        self._state, self._known_rows = _unwatched(state), piece.rows[0].shape[0]
        self._rows = self._known_rows or tf.shape(piece.rows[0])[0]
        self._each = (self._rows - 1) // self._count + 1

    def recorded(self, work: Pass) -> Outputs:
        sources = work.rows + work.shared
        wanted = [i for i, x in enumerate(sources) if is_watched(x)]
        by_row, summed, state = self._run(Pass(work.function, _unwatched(work.rows), _unwatched(work.shared)))
        flat = {
            i: x
            for i, x in enumerate(by_row + summed)
            if x is not None and (x.dtype.is_floating or x.dtype.is_complex)
        }
        if any(map(is_watched, tf.nest.flatten(flat, expand_composites=True))):
            raise RuntimeError(
                f"{self._name!r} cannot run in pieces, as it reads a trained tensor that it was not given."
            )
        if not (wanted and flat):
            return Outputs(by_row, summed, state)
        places, made = list(flat), len(by_row)

        def backward(reached: dict[int, Any]) -> list[Any]:
            incoming = {places[i]: gradient for i, gradient in reached.items()}
            of_rows = {i: x for i, x in incoming.items() if i < made}
            of_sums = {i - made: x for i, x in incoming.items() if i >= made}
            found = self.recorded(work.backward(wanted, of_rows, of_sums, _gradient))
            return [(found.by_row + found.summed)[i] for i in wanted]

        dense = list(map(tf.convert_to_tensor, flat.values()))
        new = dict(zip(places, rerouted(dense, [sources[i] for i in wanted], backward), strict=True))
        outputs = [new.get(i, x) for i, x in enumerate(by_row + summed)]
        return Outputs(outputs[:made], outputs[made:], state)

    def _run(self, work: Pass) -> Outputs:
        count, rows = self._count, self._rows
        # This fails if an input whose length the trace has left open has another.
        inputs = [
            tf.ensure_shape(tf.reshape(x, tf.concat([[rows], tf.shape(x)[1:]], 0)), x.shape) for x in work.rows
        ]
        turns, sizes = tf.range(self._each) * count, [0, 0]

        def piece(start: Any, state: list[Any]) -> tuple[list[Any], Parts, Parts]:
            given = [tf.gather(x, (turns + start) % rows) for x in inputs]
            for i, x in list(enumerate(given))[self._given :]:
                is_new = tf.reshape(turns + start < rows, [-1] + [1] * (x.shape.rank - 1))
                given[i] = tf.ensure_shape(tf.where(is_new, x, tf.zeros((), x.dtype)), x.shape)
            outputs = work.function(given, work.shared, state)
            sizes[:] = len(outputs.by_row), len(outputs.summed)
            return outputs.state, *_parted(outputs)

        state, stacks, totals = self._repeat(piece, work.shared)
        joined = {key: _merged(stack.stack()) for key, stack in stacks.items()}
        order = tf.range(rows) % count * self._each + tf.range(rows) // count
        by_row: list[Any] = [None] * sizes[0]
        summed = [totals.get(("sum", i)) for i in range(sizes[1])]
        for (kind, i), x in joined.items():
            if kind == "row":
                by_row[i] = tf.ensure_shape(tf.gather(x, order), [self._known_rows, *x.shape[1:]])
            elif kind == "values":
                summed[i] = tf.IndexedSlices(x, joined["indices", i], tf.shape(work.shared[i]))
        return Outputs(by_row, summed, state)

    def _repeat(self, piece: Any, shared: list[Any]) -> tuple[list[Any], Parts, Parts]:
        def stack_for(x: Any) -> Any:
            return tf.TensorArray(x.dtype, self._count, element_shape=x.shape)

        def body(start: Any, state: list[Any], stacks: Parts, totals: Parts) -> tuple[Any, ...]:
            state, stacked, added = piece(start, state)
            stacks = stacks | {key: (stacks.get(key) or stack_for(x)).write(start, x) for key, x in stacked.items()}
            totals = totals | {key: totals[key] + x if key in totals else x for key, x in added.items()}
            return start + 1, state, stacks, totals

        carried: tuple[Any, ...] = (tf.constant(0), self._state, {}, {})
        if tf.executing_eagerly():
            for _ in range(self._count):
                carried = body(*carried)
            return carried[1:]
        piece = tf.function(piece, autograph=False).get_concrete_function(*carried[:2])
        if has_state(piece):
            raise RuntimeError(f"{self._name!r} cannot run in pieces, as a second run could differ.")
        _, stacked, added = piece.structured_outputs
        stacks = {key: stack_for(x) for key, x in stacked.items()}
        carried = (*carried[:2], stacks, {key: tf.zeros_like(shared[key[1]]) for key in added})
        return tf.while_loop(lambda start, *_: start < self._count, body, carried, parallel_iterations=1)[1:]


def _parted(outputs: Outputs) -> tuple[Parts, Parts]:
    """What is stacked, and what is added up. A sparse gradient keeps a slice for each lookup."""
    stacked = {("row", i): tf.convert_to_tensor(x) for i, x in enumerate(outputs.by_row) if x is not None}
    added = {}
    for i, x in enumerate(outputs.summed):
        if isinstance(x, tf.IndexedSlices):
            stacked |= {("values", i): x.values, ("indices", i): x.indices}
        elif x is not None:
            added["sum", i] = x
    return stacked, added


def _merged(stacked: Any) -> Any:
    shape = tf.shape(stacked)
    return tf.ensure_shape(
        tf.reshape(stacked, tf.concat([[shape[0] * shape[1]], shape[2:]], 0)), [None, *stacked.shape[2:]]
    )


def _unwatched(tensors: list[Any]) -> list[Any]:
    with record.stop_recording():
        return list(map(tf.identity, tensors))


def _gradient(forward: Callable[[], Any], sources: list[Any], incoming: list[Any]) -> tuple[list[Any], list[Any]]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs, state = forward()
        outputs = list(map(tf.convert_to_tensor, outputs))
    return tape.gradient(outputs, sources, incoming), state
