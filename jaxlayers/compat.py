"""Differences between the supported JAX versions."""

import functools
from typing import Any

import jax


@functools.cache
def device_for_callbacks() -> Any:
    """Returns the default device for JAX code inside a CPU callback, or None for the usual one.

    JAX 0.10 copies a large NumPy array on the thread pool that runs the devices, and deadlocks when
    every thread is in a callback or waiting for one. A second client has a pool of its own. The
    first release known not to need it is 0.12.2.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return None
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]
