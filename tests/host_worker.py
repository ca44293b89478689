"""One process of a job that runs the script in docs/hosts.md, and records what it sees.

Usage: host_worker.py PORT PROCESSES INDEX [the step at which to wait to be killed]
"""

import faulthandler
import functools
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax

import jaxlayers as jl

PAGE = Path(__file__).parent.parent / "docs" / "hosts.md"


def join(port, processes, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    if processes == 1:
        return
    # Gloo would listen on the machine's public address, and JAX has no option against that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def callbacks_across_hosts(mesh, rows):
    """Returns what this process's callbacks saw, and how failures on the last device arrived."""
    shapes, errors = [], []

    def callback(x):
        shapes.append(len(x))
        if x.min() < 0:
            raise FloatingPointError("the solver diverged")
        return jnp.square(x), 2 * x

    whole = functools.partial(jl.memory_loss, callback)
    each = jax.shard_map(functools.partial(whole, axis_name="data"), mesh=mesh, out_specs=jax.P())
    good, bad = (jax.device_put(np.float32([3] * 11 + [last]), rows) for last in (3, -1))
    values = [float(whole(good))]
    for loss in (whole, each):
        step = jax.jit(jax.value_and_grad(loss))
        try:
            jax.block_until_ready(step(bad))
        except Exception as error:
            errors.append(str(error))
        values.append(float(jax.block_until_ready(step(good))[0]))
    return {"shapes": shapes, "errors": errors, "values": values}


def rebatched_across_hosts(rows, index):
    """Returns the global batches of a resumed stack, after one host alone has peeked."""
    loader = jl.DataLoader(np.arange(96), 48)
    if index == 0:
        loader.peek()
    stack = jl.prefetch_to_device(jl.rebatch(loader, 12 // jax.process_count()), sharding=rows)
    batches = [next(stack)]
    stack.set_state(json.loads(json.dumps(stack.get_state())))
    batches += stack
    assert {batch.shape for batch in batches} == {(12,)}
    return [shard.data.tolist() for batch in batches for shard in batch.addressable_shards]


def main(port, processes, index, pause_at=None):
    faulthandler.dump_traceback_later(240, exit=True)
    join(port, processes, index)
    setup, *rest = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    script = {}
    exec(setup, script)
    train_step, batches = script["train_step"], []

    def recording_step(state, batch):
        if len(batches) + 1 == pause_at:
            print("paused", flush=True)
            sys.stdin.read()
            sys.exit("The test went away without killing this process.")
        batches.append(batch["token"])
        return train_step(state, batch)

    script["train_step"] = recording_step
    for block in rest:
        exec(block, script)
    state = jax.tree.leaves_with_path(script["state"])
    record = {
        "rows": [np.hstack([s.data for s in x.addressable_shards]).tolist() for x in batches],
        "state": {jax.tree_util.keystr(path): np.asarray(x).tolist() for path, x in state},
        "data": {name: column.tolist() for name, column in script["data"].items()},
        **{name: script[name] for name in ("done", "total", "count")},
        "rebatched": rebatched_across_hosts(script["rows"], index),
        **callbacks_across_hosts(script["mesh"], script["rows"]),
    }
    Path(f"record-{index}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
