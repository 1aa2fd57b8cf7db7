"""Things that need a process of their own: `python -m tests.runtime.scenarios NAME LOADABLE MODE`."""

import os
import signal
import sys
import threading
import time
import traceback

import numpy as np

from dla_toolkit import ClosedError, Context, DeviceTimeoutError, pack, unpack, virtual
from dla_toolkit.runtime import faults

ONES = np.ones((1, 32, 32, 32), np.float16)


def adds(context):
    return bool((context.submit(ONES, ONES) == 2).all())


def raises(kind, use):
    try:
        use()
    except kind:
        return True
    return False


def press_ctrl_c_soon():
    """Once the main thread is inside the library, however long it takes to get there."""

    def is_inside():
        frame = sys._current_frames()[threading.main_thread().ident]
        return any(each.f_globals["__name__"].startswith("dla_toolkit.") for each, _ in traceback.walk_stack(frame))

    def press():
        while not is_inside():
            time.sleep(0.01)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()


def light_imports(context):
    assert adds(context)
    print(*sorted({"onnx", "onnx_ir", "onnxruntime", "tensorrt", "PIL", "asyncio"}.intersection(sys.modules)))


def exit_with_tasks_in_flight(context):
    virtual.configure(task_time_s=0.05)
    for _ in range(3):
        context.submit_async(ONES, ONES).add_done_callback(lambda future: print(future.result().max()))


def exit_with_daemon_threads_submitting(context):
    def keep_submitting():
        while True:
            raises(ClosedError, lambda: context.submit(ONES, ONES))

    for _ in range(4):
        threading.Thread(target=keep_submitting, daemon=True).start()
    time.sleep(0.05)
    print(adds(context))


def exit_with_daemon_threads_packing(context):
    def keep_packing():
        while True:
            unpack(pack(ONES, "chw16"), "chw16", ONES.shape)

    for _ in range(4):
        threading.Thread(target=keep_packing, daemon=True).start()
    time.sleep(0.05)
    print(adds(context))


def exit_while_a_daemon_thread_words_an_error(context):
    """Python ends that thread when it next asks for the GIL, which is inside the extension's handler."""

    def for_ever(*fault):
        wording.set()
        while True:
            time.sleep(0.001)

    class SlowToGo:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    wording, faults.error_for, sys.modules["slow_to_go"] = threading.Event(), for_ever, SlowToGo()
    context.close()
    threading.Thread(target=context.submit, args=(ONES, ONES), daemon=True).start()
    print(wording.wait())


def close_with_a_task_that_never_ends(context):
    with Context(context.loadable, mode=context.mode, device="virtual", timeout_s=0.01) as stuck:
        virtual.fail_task("hang")
        print(raises(DeviceTimeoutError, lambda: stuck.submit(ONES, ONES)))
    context.close()
    kept = virtual.live_objects()
    virtual.clear_faults()  # The task now ends, and writes to buffers that must still be there.
    print(bool(kept), virtual.violations())


def ctrl_c_in_each_wait(context):
    virtual.configure(paused=True)
    press_ctrl_c_soon()
    print(raises(KeyboardInterrupt, lambda: context.submit(ONES, ONES)))
    futures = [context.submit_async(ONES, ONES) for _ in range(context.depth - 1)]
    for wait in (lambda: context.submit_async(ONES, ONES), futures[0].result, context.synchronize):
        press_ctrl_c_soon()
        print(raises(KeyboardInterrupt, wait))
    virtual.configure(paused=False)
    context.synchronize()
    virtual.configure(paused=True)
    futures = [context.submit_async(ONES, ONES, block=False) for _ in range(context.depth)]  # No slot was lost.
    virtual.configure(paused=False)
    context.close()
    print(all(future.result().max() == 2 for future in futures), virtual.live_objects())


def ctrl_c_ends_a_program_whose_dla_hangs(context):
    virtual.fail_task("hang")
    with Context(context.loadable, mode=context.mode, device="virtual", timeout_s=3000) as stuck:
        future = stuck.submit_async(ONES, ONES)
        press_ctrl_c_soon()
        future.result()


def close_in_a_signal_handler(context):
    signal.signal(signal.SIGINT, lambda *_: (virtual.configure(paused=False), context.close()))
    virtual.configure(paused=True)
    press_ctrl_c_soon()
    print(adds(context), virtual.live_objects())


def fork_with_a_task_in_flight(context):
    virtual.configure(paused=True)
    future = context.submit_async(ONES, ONES)
    if os.fork() == 0:
        uses = [lambda: context.submit(ONES, ONES), lambda: context.submit_async(ONES, ONES), context.synchronize]
        print(all(raises(ClosedError, use) for use in [*uses, future.result]))
        context.close()
        print("cudlaDestroyDevice" in virtual.calls())
        sys.exit()
    print(os.wait()[1])
    virtual.configure(paused=False)
    print(future.result().max(), adds(context))


if __name__ == "__main__":
    name, loadable, mode = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in background jobs.
    opened = Context(loadable, mode=mode, device="virtual")
    globals()[name](opened)
