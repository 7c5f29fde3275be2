import gc
import random
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgi_recorder._store.pool import Pool


def edited(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((0, 1, 1, 2, 3, 20))):
        at = rng.choice((0, len(data), rng.randint(0, len(data))))
        own = rng.randint(0, len(data))
        new = rng.choice((b"{" + rng.randbytes(rng.choice((1, 40, 3000))), data[own : own + 5000], b"x" * 2000))
        data[at : at + rng.choice((0, 0, 0, 30, 4000))] = new
    return bytes(data[:300_000].ljust(2048))


def churn(pool, seed, steps):
    """Adds edits of held bodies and releases bodies, at random. Returns those that are left, with their bytes."""
    rng, held = random.Random(seed), []
    start = random.Random(0).randbytes(60_000)
    for _ in range(steps):
        data = edited(rng, rng.choice(held[-3:] if rng.random() < 0.8 else held)[1] if held else start)
        body = pool.share(data)
        # A base may go between `share` and `hold`.
        while held and rng.random() < (0.4 if len(held) < 40 else 0.6):
            gone, its_data = held.pop(rng.randrange(len(held)))
            with pool.lock:
                pool.release(gone)
            assert bytes(gone) == its_data
        with pool.lock:
            pool.hold(body)
        held.append((body, data))
    return held


def check_and_release(pool, held):
    rng = random.Random(0)
    for body, data in held:
        start, stop = rng.randrange(len(data)), rng.randrange(2 * len(data))
        assert (bytes(body), len(body), body.slice(start, stop)) == (data, len(data), data[start:stop])
    distinct = {id(part): len(part) for body, _ in held for part in body.leaves()[1]}
    assert sum(distinct.values()) < pool.size < sum(len(data) for _, data in held)
    for body, _ in held:
        pool.release(body)
    assert (pool.size, pool._index) == (0, {})


@pytest.mark.parametrize("seed", range(8))
def test_bodies_read_back_and_are_counted_whatever_is_added_and_released(seed):
    pool = Pool(threading.Lock())
    check_and_release(pool, churn(pool, seed, 250))


def test_threads_share_and_split_the_same_pieces():
    pool, interval = Pool(threading.Lock()), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda seed: churn(pool, seed // 2, 150), range(4)))
    finally:
        sys.setswitchinterval(interval)
    check_and_release(pool, [pair for held in results for pair in held])


def test_the_count_is_close_to_the_real_memory():
    tracemalloc.start()
    try:
        pool = Pool(threading.Lock())
        bodies = [body for body, _ in churn(pool, 0, 150)]
        gc.collect()
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert bodies and 0.9 * pool.size < real < 1.05 * pool.size


def test_a_long_history_is_held_in_few_pieces():
    rng, pool, history = random.Random(0), Pool(threading.Lock()), b""
    for _ in range(500):
        history += b"{" + rng.randbytes(1200)
        pool.hold(body := pool.share(history))
    assert len(body.leaves()[0]) < 60 and pool.size < 4 * len(history)
