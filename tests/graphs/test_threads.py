"""Graphs in a process whose other threads use the same Python objects."""

import collections
import functools
import sys
import threading
import time

import pytest
import torch

from graphing import DEVICE, floats, same_as_plain
from nets import Box, calls


def test_threads_that_each_store_into_their_own_list_item_lose_no_update():
    def program(wrap):
        def advance(states, at):
            states[at] = states[at] + 1

        def work(at, count):
            for _ in range(count):
                steps[at](states, at)

        # A graph each: the recording driver does not keep two threads' launches on one stream apart.
        states, steps = [torch.zeros(4, device=DEVICE[0]) for _ in range(2)], [wrap(advance), wrap(advance)]
        work(0, 4), work(1, 4)
        threads = [threading.Thread(target=work, args=(at, 3000)) for at in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        yield states

    same_as_plain(program)


def test_another_thread_never_sees_a_list_empty_whose_item_is_replaced(request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)

    def program(wrap):
        def publish(x):
            latest[0] = x + 1

        def monitor():
            while latest and time.monotonic() < end:
                pass
            saw_empty.append(time.monotonic() < end)

        latest, saw_empty, step = [floats()], [], wrap(publish)
        calls(step)
        end = time.monotonic() + 1
        (thread := threading.Thread(target=monitor)).start()
        while thread.is_alive():
            calls(step)
        yield saw_empty

    same_as_plain(program)


def test_another_threads_store_into_an_argument_is_not_repeated_on_later_arguments():
    def program(wrap):
        def decode(request, x):
            if not request.cancelled:
                for _ in range(5_000_000):  # takes longer than the timer
                    pass
                return x + 1

        step, x = wrap(decode), floats()
        for at in range(5):
            request = Box()
            request.cancelled = False
            if at == 1:  # the call that records
                (timer := threading.Timer(0.03, setattr, (request, "cancelled", True))).start()
            step(request, x)
            timer.join() if at == 1 else None
            yield request.cancelled

    same_as_plain(program, replays=2)


@pytest.mark.parametrize("kind", [list, dict, collections.OrderedDict])
def test_only_the_entries_that_the_call_changed_are_stored(kind):
    def edit(entries, x):
        if kind is list:
            entries[1:2] = x + 1, x + 2
        else:
            entries["new"] = x + 1
        if kind is dict:
            entries[0] = entries.pop(0)
            del entries[1]

    def program(wrap):
        step = wrap(edit)
        for _ in range(5):
            entries = [floats() for _ in range(3)]
            entries = entries if kind is list else kind(enumerate(entries[: 3 if kind is dict else 1]))
            step(entries, floats())
            yield entries

    same_as_plain(program, replays=3)


def test_a_step_that_updates_its_cache_is_replayed_beside_a_busy_thread(request):
    def spin():
        while not done.wait(0.0001):
            pass

    def decode(cache, x):
        for _ in range(100_000):  # so that the other thread runs meanwhile
            pass
        cache.layers[0]["state"] = cache.layers[0]["state"] + x
        cache.seen += 1

    def program(wrap):
        step, cache = wrap(decode), Box()
        cache.layers, cache.seen = [{"state": floats()}], 0
        for _ in range(5):
            step(cache, floats())
        yield cache.layers, cache.seen

    done, thread = threading.Event(), threading.Thread(target=spin)
    thread.start()
    request.addfinalizer(lambda: (done.set(), thread.join()))
    same_as_plain(program)


@pytest.mark.parametrize("times", [1, 2])
def test_another_threads_addition_to_an_argument_is_not_taken_for_the_calls(times):
    def advance(request):
        request.count += 1
        for _ in range(3_000_000):  # takes longer than the timer
            pass

    def interfere(request):
        request.count += 10

    def program(wrap):
        step = wrap(advance)
        for at in range(5):
            request = Box()
            request.count = 0
            if records := 1 <= at <= times:
                (timer := threading.Timer(0.03, interfere, [request])).start()
            step(request)
            timer.join() if records else None
            yield request.count

    same_as_plain(program)
