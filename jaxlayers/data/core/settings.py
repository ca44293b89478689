"""The settings that JAX keeps for each thread, carried from one thread to another."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
from jax.sharding import Mesh

# The thread-local JAX options that can change a computed result. Each has a context manager
# `jax.<name>`, and a current value `jax.config.jax_<name>`.
_OPTIONS = (
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "enable_x64",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "threefry_partitionable",
)


class Settings(NamedTuple):
    """JAX's thread-local options, such as `enable_x64`, and mesh, to apply in another thread."""

    options: dict[str, object]
    mesh: Mesh | None

    @classmethod
    def current(cls) -> Self:
        """Returns the JAX options and the mesh that are in effect in the calling thread."""
        options = {name: getattr(jax.config, f"jax_{name}") for name in _OPTIONS}
        try:
            mesh = jax.sharding.get_mesh()
        except ValueError:  # `get_mesh` cannot be called while JAX traces a function.
            return cls(options, None)
        return cls(options, None if mesh.empty else mesh)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets these JAX options and this mesh in the calling thread, within a `with` block."""
        with contextlib.ExitStack() as stack:
            for name, value in self.options.items():
                stack.enter_context(getattr(jax, name)(value))
            stack.enter_context(jax.set_mesh(self.mesh))
            yield
