import threading

import numpy as np
import pytest
from msgspec.structs import replace

from dla_toolkit import Context, DeviceError, InputError, virtual
from dla_toolkit.runtime.executor import HostRunner
from dla_toolkit.runtime.future import HostTimes, TaskTimes
from tests.runtime.models import SMALL, TIMEOUT_S, relay, relay_case, same, with_manifest
from tests.waiting import until


@pytest.fixture
def split(mode):
    with Context(relay(), mode=mode, device="virtual") as context:
        yield context


def check(results, seed):
    for result, expected in zip(results, relay_case(seed)[1], strict=True):
        assert result.dtype == expected.dtype
        same(result, expected)


def test_the_whole_plan_runs_from_a_folder_with_data_dependent_shapes(tmp_path):
    with Context(relay().save(tmp_path / "split"), device="virtual") as context:
        results = [context.submit(*relay_case(seed)[0]) for seed in range(4)]
        assert (context.outputs[0].shape, context.outputs[0].format) == ((4, None), None)
    assert len({found.shape for found, _ in results}) > 1
    for seed, result in enumerate(results):
        check(result, seed)


def test_host_parts_take_any_array_form_too(split):
    x, late = relay_case(0)[0]
    check(split.submit(np.asfortranarray(x[0], ">f8"), late[0]), 0)


def test_inputs_of_later_parts_are_free_once_submit_async_returns(split):
    virtual.configure(paused=True)
    futures = []
    for seed in range(split.depth):
        x, late = relay_case(seed)[0]
        futures.append(split.submit_async(x, late))
        x[...] = late[...] = -7
    virtual.configure(paused=False)
    for seed, future in enumerate(futures):
        check(future.result(), seed)
    assert [type(times) for times in futures[0].timeline] == [HostTimes, TaskTimes, HostTimes, TaskTimes, HostTimes]


def test_the_dla_runs_later_frames_while_a_host_part_is_busy(monkeypatch):
    run, go_on = HostRunner.run, threading.Event()

    def slow_tail(self, *arguments):
        assert self.output_names != ("found",) or go_on.wait(TIMEOUT_S)
        return run(self, *arguments)

    monkeypatch.setattr(HostRunner, "run", slow_tail)
    with Context(relay(), device="virtual") as context:
        futures = [context.submit_async(*relay_case(seed)[0]) for seed in range(3)]
        until(lambda: len(virtual.task_records()) >= 6)
        assert not any(future.done() for future in futures)
        go_on.set()
    for seed, future in enumerate(futures):
        check(future.result(), seed)


def test_a_trace_has_every_edge_and_later_runs_leave_it_alone(split):
    (x, late), _ = relay_case(1)
    split.submit(*relay_case(0)[0])
    traced = split.trace(x, late)
    split.submit(*relay_case(2)[0])
    assert traced.keys() == {"x", "late", "negated", "positive", "signs", "masked", "found"}
    same(traced["positive"], (-x).clip(0))


def test_out_serves_the_outputs_of_fixed_shape(split):
    masked = np.empty(SMALL[1:], np.float32)
    found, _ = split.submit(*relay_case(0)[0], out={"masked": masked})
    check((found, masked[None]), 0)
    with pytest.raises(InputError, match="depends on the data"):
        split.submit(*relay_case(0)[0], out=(found, masked))
    with pytest.raises(InputError, match="one loadable"):
        split.packed_buffers()


def test_a_fault_in_the_second_part_ends_the_context():
    with Context(relay(), device="virtual") as context:
        virtual.fail_task(after=1)
        with pytest.raises(DeviceError, match="TaskStatusMismatch"):
            context.submit_async(*relay_case(0)[0]).result()
        with pytest.raises(DeviceError, match="runs nothing more"):
            context.submit(*relay_case(1)[0])
        assert len(virtual.task_records()) == 2


def test_a_part_that_cannot_open_frees_those_before_it():
    *parts, tail = relay().manifest.parts
    with pytest.raises(InputError, match="disagree about 'x'") as raised:
        Context(with_manifest(relay(), parts=(*parts, replace(tail, inputs=("masked", "x")))), device="virtual")
    assert raised.traceback
    assert virtual.live_objects() == {}
