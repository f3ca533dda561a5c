"""Pieces on JAX: a loop over a checkpoint, which JAX differentiates to any order."""

import math
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from keras_memguard.backends.jax.tensors import local
from keras_memguard.backends.pieces import Pieces
from keras_memguard.keras_internals.piece import Outputs, Piecewise
from keras_memguard.keras_internals.segment import Contents


class JaxPieces(Pieces[Any]):
    def _outside(self) -> AbstractContextManager[Any]:
        return jax.core.eval_context()

    def _values(self, contents: Contents) -> list[tuple[Any, Any]]:
        return [(variable, local(value)) for variable, value in self.engine.variables.values()]

    def _in_pieces(self, piece: Piecewise) -> Outputs:
        rows, count, shared = len(piece.rows[0]), piece.count, piece.shared()
        each = math.ceil(rows / count)

        def dealt(x: Any) -> Any:
            """The first rows are repeated to fill the last pieces, and what comes of that is dropped."""
            filled = jnp.concatenate([x, x[: each * count - rows]]) if rows % count else x
            return filled.reshape(each, count, *x.shape[1:]).swapaxes(0, 1)

        def body(state: list[Any], given: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = piece(given, shared, state)
            return outputs.state, outputs.by_row

        with jax.disable_jit(self.engine.is_eager):  # A loop would be compiled anew at each step.
            body = jax.checkpoint(body, prevent_cse=False)
            state, stacked = jax.lax.scan(body, piece.state(), list(map(dealt, piece.rows)))
        return Outputs([x.swapaxes(0, 1).reshape(each * count, *x.shape[2:])[:rows] for x in stacked], [], state)
