"""Pins the public names and signatures. Programs depend on every line of public_api.txt."""

import inspect
from pathlib import Path

import numpy as np

import jaxlayers as jl
from jaxlayers import linen, nnx
from jaxlayers.data.iterator import LoaderIterator
from jaxlayers.data.prefetch import Prefetcher
from tests.subprocesses import run_python


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    # Flax's own fields, whose defaults are Flax's to change.
    inherited = {"parent", "name", "embedding_init", "promote_dtype"}
    return inspect.Signature(
        p.replace(annotation=p.empty, default=... if p.name in inherited else p.default)
        for p in parameters
    )


def members(name, kind):
    for attribute, value in sorted(vars(kind).items()):
        if attribute in ("lookahead", "pause"):  # Between stages, and not for users.
            continue
        if attribute == "__call__" or not attribute.startswith("_"):
            if isinstance(value, property):
                yield f"{name}.{attribute}"
            elif inspect.isfunction(value):
                yield f"{name}.{attribute}{signature(value)}"


def describe():
    for module in (jl, nnx, linen):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(value)
            if is_class and issubclass(value, Exception):
                yield f"{name} is {value.__base__.__name__}"
            else:
                yield f"{name}{signature(value.__init__ if module is nnx and is_class else value)}"
            if inspect.isabstract(value):
                yield f"{name} needs {', '.join(sorted(value.__abstractmethods__))}"
            elif is_class and module is not linen:
                yield from members(name, value)
            elif is_class:
                yield f"{name}.__call__{signature(value.__call__)}"
    iterator = iter(jl.DataLoader(np.zeros(1), 1, workers=0))
    yield from members("iter(loader)", type(iterator))
    with jl.prefetch_to_device([], start=False) as batches:
        yield from members("prefetcher", type(batches))
        yield f"prefetcher.stats has {', '.join(batches.stats._fields)}"


def test_names_and_signatures():
    assert list(describe()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_import_is_light():
    done = run_python("""
        import sys, jax, jaxlayers
        jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
        print(sorted({"flax", "h5py", "pandas", "pyarrow", "torch", "uproot"} & set(sys.modules)))
    """)
    assert done.stdout == "[]\n"


def test_the_iterators_keep_their_documented_paths():
    with jl.prefetch_to_device([], start=False) as batches:
        assert isinstance(batches, Prefetcher)
    assert isinstance(iter(jl.DataLoader(np.zeros(1), 1, workers=0)), LoaderIterator)
