"""A chunk is pickled in one thread while the run loop reads it in another."""

import pickle

from prefect_chunks.engine.chunks.model import Chunk


def test_a_chunk_may_be_asked_for_its_rows_while_it_is_pickled():
    class Meanwhile:
        def __reduce__(self):
            assert chunk.rows == chunk.size == 0
            return tuple, ((7, 0),)

    chunk = Chunk([], [Meanwhile()], "test")
    assert pickle.loads(pickle.dumps(chunk)) == Chunk([], [(7, 0)], "test")
