"""Real processes on loopback, started once, that run one test function after another."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

_PATIENCE = 240  # Seconds. On a GPU, a rank's first call compiles kernels.
_groups = {}


def group_of(size):
    """In a rank: the group of the last `size` ranks, so that its numbers are not the world's."""
    return _groups[size]


def _serve(rank, size, backend, store, timeout, pipe, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    _groups[size] = dist.group.WORLD
    for count in range(1, size):
        _groups[count] = dist.new_group(list(range(size - count, size)), timeout)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(*arguments), None))
        except BaseException:  # pytest's failures are not Exceptions.
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class World:
    def __init__(self, folder, size, backend="gloo", timeout=_PATIENCE / 2):
        self.size, self._settings = size, (folder, backend, timeout)
        self._processes, self._pipes, self._starts = [], [], 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        # Every rank would spend seconds importing Dynamo, but a fork must not inherit CUDA from it.
        context.set_forkserver_preload(["torch" if torch.cuda.is_available() else "torch._dynamo"])
        folder, backend, timeout = self._settings
        self._starts += 1
        store = folder / f"store{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, backend, store, timeout, theirs, dict(os.environ))
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, size, function, *arguments):
        """The results of `function(size, *arguments)` on the ranks of `group_of(size)`.

        That of a rank which has died is None.
        """
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        pipes, results = self._pipes[-size:], {}
        try:
            for pipe in pipes:
                pipe.send((function, (size, *arguments)))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                if not ready:
                    pytest.fail(f"{len(waiting)} of {size} ranks hang")
                results |= {pipe: self._receive(pipe) for pipe in ready}
        except BaseException:
            self.__exit__()  # The other ranks may be waiting for a message: the next test restarts.
            raise
        return [results[pipe] for pipe in pipes]

    def _receive(self, pipe):
        try:
            result, failure = pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes[self._pipes.index(pipe)]
            process.join()
            result, failure = None, process.exitcode and f"a rank died with {process.exitcode}"
        if failure:
            pytest.fail(failure, pytrace=False)
        return result
