import itertools

import numpy as np
import pytest

from dla_toolkit import ClosedError, DeviceError, DeviceTimeoutError, InputError, Pool, RingFullError, virtual
from tests.runtime.models import SMALL, pair, relay, relay_case, relu, same, sample, small_sum, terms
from tests.waiting import until


def items(seeds):
    return map(terms, seeds)


@pytest.fixture
def pool():
    with Pool(small_sum(), device="virtual") as opened:
        yield opened


def test_map_uses_both_cores_and_keeps_the_order(mode):
    with Pool(small_sum(), mode=mode, device="virtual") as pool:
        same(list(pool.map(items(range(40)))), [a + b for a, b in items(range(40))])
        assert "virtual DLA" in repr(pool)
    assert {record.core for record in virtual.task_records()} == {0, 1}


def test_map_takes_arrays_tuples_and_dicts():
    x = pair(shape=SMALL)[0]
    with Pool(relu(SMALL), cores=[1], device="virtual") as pool:
        same(list(pool.map([x, (x,), {"x": x}, x.tolist()])), [x] * 4)
    assert {record.core for record in virtual.task_records()} == {1}


def test_a_split_model_keeps_its_order_too():
    with Pool(relay(), device="virtual") as pool:
        for seed, (found, _) in enumerate(pool.map(relay_case(seed)[0] for seed in range(20))):
            same(found, relay_case(seed)[1][0])


def test_an_endless_stream_is_read_only_a_few_items_ahead(pool):
    seeds = itertools.count()
    assert len(list(itertools.islice(pool.map(items(seeds)), 50))) == 50
    assert next(seeds) <= 50 + 2 * pool.contexts[0].depth


def test_a_bad_item_raises_after_the_results_before_it(pool):
    results = pool.map([*items(range(5)), "wrong", *items([6])])
    same(list(itertools.islice(results, 5)), [a + b for a, b in items(range(5))])
    with pytest.raises(InputError):
        next(results)


def test_the_sources_own_error_comes_after_its_results_and_the_pool_goes_on(pool):
    def camera():
        yield from items(range(3))
        raise EOFError

    results = pool.map(camera())
    same(list(itertools.islice(results, 3)), [a + b for a, b in items(range(3))])
    with pytest.raises(EOFError):
        next(results)
    same(next(pool.map(items([7]))), np.add(*terms(7)))


@pytest.mark.parametrize("one", [3, {"a": 0, "b": 0}], ids=str)
def test_map_refuses_what_is_not_a_stream_of_items(pool, one):
    with pytest.raises(InputError, match="iterable"):
        list(pool.map(one))


def test_work_flows_to_the_core_that_is_free(pool):
    virtual.fail_task("hang", core=0)
    stuck = pool.submit_async(*terms(0))
    for a, b in items(range(20)):
        same(pool.submit(a, b), a + b)
    assert not stuck.done()
    virtual.clear_faults()
    assert isinstance(stuck.exception(), DeviceTimeoutError)


def test_a_full_pool_refuses_when_asked_not_to_wait(pool):
    virtual.configure(paused=True)
    for item in items(range(8)):
        pool.submit_async(*item, block=False)
    with pytest.raises(RingFullError):
        pool.submit_async(*item, block=False)
    virtual.configure(paused=False)
    pool.synchronize()


def test_a_slot_is_free_as_soon_as_its_result_is_there():
    with Pool(small_sum(), device="virtual", depth=1) as pool:
        futures = [pool.submit_async(*item) for item in items(range(2))]
        for item in items(range(50)):
            futures.pop().result()
            futures.append(pool.submit_async(*item, block=False))


def test_newest_frames_fill_both_cores_and_then_replace_one_another(pool):
    virtual.configure(paused=True)
    futures = [pool.submit_newest(*item) for item in items(range(10))]
    assert pool.dropped == 7
    virtual.configure(paused=False)
    same(futures[-1].result(), np.add(*terms(9)))


def test_a_core_that_failed_for_good_gets_no_more_work():
    with Pool(small_sum(), device="virtual", timeout_s=0.2) as pool:
        virtual.fail_task("hang", core=0)
        with pytest.raises(DeviceTimeoutError):
            pool.submit(*terms(0))
        same(list(pool.map(items(range(6)))), [a + b for a, b in items(range(6))])
        virtual.clear_faults()
        until(lambda: any(record.core == 0 for record in virtual.task_records()))


def test_one_core_that_cannot_open_closes_the_other():
    virtual.fail_call("cudlaCreateDevice", 2, after=1)
    with pytest.raises(DeviceError) as raised:
        Pool(sample(), device="virtual")
    assert raised.value.status == 2
    assert virtual.live_objects() == {}


@pytest.mark.parametrize("options", [{"cores": 2}, {"cores": []}, {"cores": [0, 0]}, {"cores": [0, 5]}, {"core": 1}])
def test_wrong_cores_are_refused(options):
    with pytest.raises(InputError, match="core"):
        Pool(sample(), device="virtual", **options)


def test_use_after_close_raises(pool):
    pool.close()
    with pytest.raises(ClosedError):
        list(pool.map(items([0])))
    with pytest.raises(ClosedError):
        pool.synchronize()
