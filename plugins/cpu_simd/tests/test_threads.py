import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
@pytest.mark.parametrize("parent_op", ["kc.ops.rms_norm(x, backend='cpu_simd')", "x * 2"])
def test_a_forked_child_finishes_a_large_op(run_python, parent_op):
    """In the second case the binary is first loaded in the child, after torch has started its threads."""
    script = f"""
        import os, signal, torch, kernel_core as kc
        torch.set_num_threads(2)
        x = torch.full((512, 4096), 3.0)
        {parent_op}
        if os.fork() == 0:
            signal.alarm(60)
            out = kc.ops.rms_norm(x, eps=0, backend="cpu_simd").numpy()
            os._exit(0 if abs(out - 1).max() < 1e-6 else 1)
        print(os.wait()[1])
    """
    assert run_python(script) == "0"


@linux_only
def test_a_forked_child_finishes_what_goes_through_torch(run_python):
    """So do its own child, and the parent afterwards."""
    script = """
        import os, signal, torch, kernel_core as kc
        torch.set_num_threads(2)
        x, weight = torch.ones(2048, 256), torch.ones(256, 256)

        def work():
            signal.alarm(60)
            assert kc.explain("linear", x, weight).chosen.id == "cpu_simd/torch"
            assert (kc.ops.linear(x, weight) == 256).all()
            assert (kc.ops.softmax(x, backend="cpu_ref") == 1 / 256).all()
            assert torch.get_num_threads() == 2

        for generation in range(3):
            work()
            if generation == 2 or os.fork():
                break
        if generation < 2:
            assert os.wait()[1] == 0
        work()
        os._exit(0)  # as multiprocessing's children do: torch's own exit handler would wait for the parent's threads
    """
    run_python(script)


@linux_only
def test_torchs_thread_count_and_openmp_runtime_are_used(run_python):
    script = """
        import os, re, threading, torch, kernel_core as kc
        torch.set_num_threads(1)
        x = torch.ones(512, 4096)

        def count_new_threads():
            before = set(os.listdir("/proc/self/task"))  # a thread that was joined may still be among them
            kc.ops.rms_norm(x, backend="cpu_simd")
            print(len(set(os.listdir("/proc/self/task")) - before))

        for count in (1, 3):
            torch.set_num_threads(count)
            thread = threading.Thread(target=count_new_threads)
            thread.start()
            thread.join()
        print(len(set(re.findall(r"/\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))))
    """
    assert run_python(script).split() == ["0", "2", "1"]


def test_calls_from_several_threads_agree(native):
    fn, inputs = native("rms_norm"), [torch.randn(700, 301).T for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fn, inputs))
    assert all(torch.equal(result, fn(x)) for result, x in zip(results, inputs, strict=True))
