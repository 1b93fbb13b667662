"""Every module and public name of the first release still imports, and takes the arguments that it took.

The fixture has a line for each: MODULE:NAME(PARAMETERS). `=` marks a default, and `*` starts the keywords.
"""

import functools
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from vit_jax import moved

LINES = (Path(__file__).parent / "fixtures/public-names-v1.txt").read_text().splitlines()


def check(line):
    module, _, rest = line.partition(":")
    name, is_callable, parameters = rest.removesuffix(")").partition("(")
    found = functools.reduce(getattr, name.split(".") if name else (), importlib.import_module(module))
    if not is_callable:
        return
    positional, _, keywords = (part.split() for part in parameters.partition("*"))
    signature, in_order = inspect.signature(found), [word.rstrip("=") for word in positional]
    assert list(signature.parameters)[: len(in_order)] == in_order
    signature.bind(*in_order, **{word.rstrip("="): None for word in keywords})
    signature.bind(**{word: None for word in (*positional, *keywords) if not word.endswith("=")})


def test_released_names_take_their_arguments():
    broken = []
    for line in LINES:
        try:
            check(line)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{line}: {error}")
    assert len(LINES) > 1000 and not broken, "\n".join(broken)


def test_an_old_name_gives_the_very_same_module():
    for old, new in moved.ALIASES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert sys.modules[new].__spec__.name == new


def test_an_old_name_works_as_an_attribute_and_as_a_program():
    program = (
        "import runpy, sys, vit_jax.data; print(vit_jax.data.folders.__name__); sys.argv[1:] = ['--help'];"
        "runpy.run_module('vit_jax.data.fashion_mnist', run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("vit_jax.data.sources.folders\nusage: python -m vit_jax.data.fashion_mnist")


def test_an_old_name_run_as_a_program_has_the_arguments_that_tensorflow_reads_on_import():
    program = (
        "import argparse, runpy, sys, vit_jax;"
        "argparse.ArgumentParser.parse_args = lambda *_: sys.exit(not isinstance(sys.argv[0], str));"
        "runpy.run_module('vit_jax.data.fashion_mnist', run_name='__main__', alter_sys=True)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
