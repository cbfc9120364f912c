"""Gloo ranks on the loopback address, which run whatever function they are sent."""

import datetime
import multiprocessing
import os
import traceback
import warnings

import cloudpickle


class Ranks:
    def __init__(self, folder, size=2, patience=120):
        self._patience = patience
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, size, folder, theirs), daemon=True))
            self._processes[-1].start()
            theirs.close()

    def run(self, function, *args):
        """Each rank's `function(rank, group, *args)`, or its exception, or None if it died."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args)))
        return [_answer(pipe, self._patience) for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _answer(pipe, patience):
    assert pipe.poll(patience), "a rank hangs"
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _serve(rank, size, folder, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo" if os.path.exists("/proc") else "lo0", "OMP_NUM_THREADS": "1"}
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    patience = datetime.timedelta(seconds=100)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", patience, world_size=size, rank=rank)
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        torch.manual_seed(rank)
        try:
            result = function(rank, torch.distributed.group.WORLD, *args)
        except BaseException as error:
            traceback.print_exc()
            result = error
        pipe.send_bytes(cloudpickle.dumps(result))
