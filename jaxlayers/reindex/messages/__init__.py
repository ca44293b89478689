"""`message_sum`, which sums a function over the edges of a graph, one batch of edges at a time.

| file | job |
| --- | --- |
| `api.py` | Checks the arguments, and traces the user's function into a *body* for one batch. |
| `state.py`, `mixing.py` | Refuse a function whose result would depend on how edges are batched. |
| `primitive.py`, `plan.py` | The primitive that holds the body, and its derivatives. |
| `loop.py` | The loop over batches that the primitive compiles to. |
| `rows.py`, `kernels.py` | Read a batch's rows and add its results, on one device. |
"""

from jaxlayers.reindex.messages.api import message_sum

__all__ = ["message_sum"]
