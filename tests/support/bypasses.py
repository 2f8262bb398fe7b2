"""Finds who took a patch's target before the patch came, and so still calls vLLM's own."""

import gc
import json
import sys
from inspect import ismethod
from pkgutil import resolve_name

from starlette.responses import Response

from vllm_sm70.plugin.compat.patch import all_patches


def holders(stock):
    """Objects that have bound it as a method, and modules that have imported it to call it."""
    gc.unfreeze()  # vLLM hides from the collector all that its start has made.
    for holder in gc.get_referrers(stock):
        if ismethod(holder):
            yield type(holder.__self__).__name__
        elif isinstance(holder, dict) and "__spec__" in holder:
            passes_it_on = stock.__name__ in holder.get("__all__", ())
            if holder["__name__"] != stock.__module__ and not passes_it_on:
                yield holder["__name__"]


def bypasses():
    """Of the functions that are patched in this process, as JSON."""
    loaded = (each.target for each in all_patches() if each.target.partition(":")[0] in sys.modules)
    stocks = {target: getattr(resolve_name(target), "__wrapped__", None) for target in loaded}
    return json.dumps({target: list(holders(stock)) for target, stock in stocks.items() if stock})


def assert_no_bypass(report):
    found = json.loads(report)
    assert found, "no patch was applied"
    assert not any(found.values()), {target: own for target, own in found.items() if own}


async def middleware(request, call_next):
    """Gives an API server the route /bypasses."""
    return Response(bypasses()) if request.url.path == "/bypasses" else await call_next(request)
