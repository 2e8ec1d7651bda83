"""Stock Triton is the oracle: run the same code with and without fastlaunch, and compare what the driver was given."""

import subprocess
from pathlib import Path

import fastlaunch


def total(field):
    return sum(getattr(counts, field) for counts in fastlaunch.stats().values())


def same_as_triton(driver, scenario, fast=None, left=False):
    """`scenario()` makes its own kernels. Its result and its launches must not depend on install().

    At least one launch, or exactly `fast`, must take the fast path, and unless `left`, none may be left alone.
    """
    capability, outcomes = driver.capability, []
    for switch in (fastlaunch.uninstall, fastlaunch.install):
        switch()
        driver.reset()
        driver.capability = capability
        fastlaunch.reset_stats()
        outcomes.append((scenario(), driver.take()))
    assert outcomes[1] == outcomes[0]
    assert total("fast") > 0 if fast is None else total("fast") == fast
    assert left or not any(counts.left for counts in fastlaunch.stats().values())
    return outcomes[1]


def same_launches(driver, make_kernel, *calls, grid=(1,)):
    """Make the calls in order, twice over. A call is a tuple of arguments, which may end with a dict of keywords."""

    def scenario():
        kernel, specializations = make_kernel(), []
        for call in calls * 2:
            args, kwargs = (call[:-1], call[-1]) if call and type(call[-1]) is dict else (call, {})
            specializations.append(kernel[grid](*args, **kwargs).src.attrs)
        return specializations  # the binaries do not differ for an argument that the kernel ignores

    launches = same_as_triton(driver, scenario)[1]
    assert total("fast") >= len(calls)
    return launches


def error_of(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("no error was raised")


def same_error(driver, make_kernel, good, bad, *words):
    """`bad(kernel)` raises Triton's type of error, cold and warm, with these words. It launches and harms nothing."""

    def scenario():
        kernel, errors = make_kernel(), []
        for _ in range(2):
            before = len(driver.launches)
            errors.append(error_of(lambda: bad(kernel)))
            assert len(driver.launches) == before
            good(kernel)
            good(kernel)
        if fastlaunch.status():
            assert all(word in str(error) for word in words for error in errors), errors
        return [type(error) for error in errors]

    return same_as_triton(driver, scenario)[0][0]


def same_as_header(backend, header, values, *flags):
    """Each C expression has its value, with a header that comes with one of Triton's driver modules."""
    checks = [f'_Static_assert({expression} == {value}, "{expression}");' for expression, value in values.items()]
    source = "\n".join(["#include <stddef.h>", f'#include "{header}"', *checks])
    command = ["cc", "-fsyntax-only", f"-I{Path(backend.__file__).with_name('include')}", *flags, "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
