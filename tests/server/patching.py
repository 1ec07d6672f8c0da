"""Patches a milter that runs in another process."""

import os
from textwrap import indent

# Python only prints an exception from sitecustomize and continues, so the module exits explicitly.
_SITECUSTOMIZE = """
import os, select, selectors, time, traceback

def patch(target, name, value):
    getattr(target, name)
    setattr(target, name, value)

try:
{code}
except BaseException:
    traceback.print_exc()
    os._exit(70)
"""


def build_patched_environment(site, code):
    """Return an environment in which Python runs `code` at start-up, and exits if `code` raises.

    `code` must replace attributes with `patch(target, name, value)`, which raises if `name` does not exist.
    """
    (site.root / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(code=indent(code, "    ")))
    return os.environ | {"PYTHONPATH": str(site.root), "OPENBLAS_NUM_THREADS": "1"}
