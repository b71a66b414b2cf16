"""Running a test where no other test has used the heap, or left a thread that allocates."""

import functools
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

# A server imports these once and runs nothing, so a fork of it is fresh, and starts at once.
# A simulated device must come before torch.
PRELOADED = [
    "tests.simulated_device",
    "tests.conftest",
    "netwrap",
    "sklearn.metrics",
    "torch._dynamo",
]


def in_fresh_process(test):
    """Decorate a test, or a function that measures, whose arguments and result can be pickled."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        with ProcessPoolExecutor(1, mp_context=context) as pool:
            return pool.submit(_run, test.__module__, test.__name__, args, kwargs).result()

    return wrapper


def _run(module, name, args, kwargs):
    import pytest

    from tests.conftest import seed_everything

    pytest.register_assert_rewrite(module)
    seed_everything()
    return getattr(importlib.import_module(module), name).__wrapped__(*args, **kwargs)
