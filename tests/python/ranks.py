"""Runs a function on several Gloo ranks over the loopback interface. They are forks, which need import nothing."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

PATIENCE_SECONDS = 600


def _run_rank(function, rank, ranks, store, outcomes):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), ranks, rank)
    try:
        outcomes.send((function(), None))
    except BaseException:
        outcomes.send((None, f"rank {rank}: {traceback.format_exc()}"))
    os._exit(0)


def on_ranks(ranks, function):
    """What `function` returns on each rank, or None where the process ended."""
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                arguments = function, rank, ranks, f"{folder}/store", theirs
                pipes.append(ours)
                processes.append(context.Process(target=_run_rank, args=arguments))
                processes[-1].start()
                theirs.close()
            outcomes = [_outcome(pipe) for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, failures[0]
    return [result for result, _ in outcomes]


def _outcome(pipe):
    assert pipe.poll(PATIENCE_SECONDS), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return None, None


def passes_on_ranks(ranks, function):
    """No rank may fail, or end early."""
    assert on_ranks(ranks, lambda: function() or True) == [True] * ranks
