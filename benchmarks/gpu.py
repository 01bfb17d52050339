"""Checks einsum on a GPU, and times it against the fastest of torch, torch.compile, CuPy and JAX.

Compiling takes far longer than timing. So several workers each prepare a case at once, and then
take turns on the idle card.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import opt_einsum

import einfuse as ef
from benchmarks import assembly, cases
from einfuse.cli import peers

TARGET_FAMILIES, TARGET_MEAN, TARGET_WORST = ("fem", "equivariant", "small_batched"), 3.0, 0.9
MEGABYTES = 400
"""Of operands and result: several times the largest L2 cache, and work for every multiprocessor."""
INTERMEDIATE_SHARE, FLOPS_PER_BYTE = 2, 500
"""Relative to those bytes, the most that a scaled case may need in the best order."""
TOLERANCE = {4: 1e-4, 8: 1e-10}
"""Of the largest error over the largest value, by the bytes in a real number. TF32 exceeds it."""
MOST_WORKERS, WORKER_BYTES = 8, 10 << 30
STEP_SECONDS = 120
"""A worker that takes longer to prepare or time one case is stopped."""
TRIALS, TRIAL_SECONDS, MOST_CALLS = 5, 0.01, 10


def scaled(case, megabytes):
    """The case with its batch doubled or halved until it just fits in so much memory."""
    result, limit = case.subscripts.split("->")[1], megabytes * 1e6
    long = (label for label in result if case.sizes[label] > cases.STRUCTURAL_EXTENT)
    batch = next(long, max(result or case.sizes, key=case.sizes.get))

    def with_batch(extent):
        return replace(case, sizes=case.sizes | {batch: extent})

    def fits(extent):
        trial, size = with_batch(extent), np.dtype(case.dtype).itemsize
        arrays = placeholders(trial)
        path = peers.best_path(case.subscripts, arrays)
        _, plan = opt_einsum.contract_path(case.subscripts, *arrays, optimize=path)
        held = sum(array.size for array in arrays) + prod(trial.sizes[n] for n in result)
        return (
            held * size <= limit
            and plan.largest_intermediate * size <= INTERMEDIATE_SHARE * limit
            and plan.opt_cost <= FLOPS_PER_BYTE * limit
        )

    extent = case.sizes[batch]
    while fits(2 * extent):
        extent *= 2
    while extent >= 4 and not fits(extent):
        extent //= 2
    return with_batch(extent)


def placeholders(case):
    return [np.broadcast_to(0.0, [case.sizes[n] for n in term]) for term in case.terms]


class Contender(NamedTuple):
    call: Callable
    wait: Callable
    """Given the last call's result, returns once all the work is done."""
    to_torch: Callable


class Race:
    """One case in a worker, with every contender compiled and checked."""

    def __init__(self, case, device, megabytes, compiled):
        import torch

        self.case = case = scaled(case, megabytes)
        self.device, self.notes, self.ours, self.peers = device, [], {}, {}
        self.has_cupy, self.failure = device == "cuda" and find_spec("cupy"), {}
        torch.manual_seed(0)
        self.tensors = [
            torch.randn(array.shape, dtype=getattr(torch, case.dtype), device=device)
            for array in placeholders(case)
        ]
        self.arrays = [tensor.cpu().numpy() for tensor in self.tensors]
        self.path = peers.best_path(case.subscripts, self.arrays)
        self.functions = peers.torch_functions(case, self.arrays, self.path)
        wide = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in self.tensors)
        expected = self.functions.get(", best order", self.functions[""])(*wide)

        einsum = partial(ef.einsum, case.subscripts)
        self.ours["torch"] = self._checked("einfuse", self._torch(einsum), expected)
        self.schedules = assembly.schedules(ef.compile(case.subscripts, *self.tensors))
        makers = {f"torch{order}": partial(self._torch, f) for order, f in self.functions.items()}
        if self.has_cupy:
            makers["cupy"] = partial(self._cupy, self._cupy_einsum)
            # This fails the case, but its other figures are still worth having.
            try:
                self.ours["CuPy"] = self._checked("einfuse", self._cupy(einsum), expected)
            except Exception as error:
                self.failure = {"failed": f"through CuPy: {error!r:.300}"}
        if find_spec("jax"):
            own, _ = opt_einsum.contract_path(case.subscripts, *self.arrays)
            makers["jax"] = partial(self._jax, own)
            if own != self.path:
                makers["jax, best order"] = partial(self._jax, self.path)
        if compiled:
            torch.compiler.reset()
            for order, function in self.functions.items():
                makers[f"torch.compile{order}"] = partial(self._compiled, function)
        else:
            self.notes.append("torch.compile was skipped")

        for name, make in makers.items():
            try:
                self.peers[name] = self._checked(name, make(), expected)
            except Exception as error:
                self.notes.append(f"{name} was left out: {error!r:.200}")
            self._release()

    def _synchronize(self, _=None):
        import torch

        # This waits for the whole device, so for CuPy's work too.
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _release(self):
        """The workers share one card, so none may sit on freed memory."""
        import torch

        if self.device == "cuda":
            torch.cuda.empty_cache()
        if self.has_cupy:
            import cupy

            cupy.get_default_memory_pool().free_all_blocks()

    def _upload(self, array):
        import torch

        return torch.from_numpy(np.array(array)).to(self.device)

    def _torch(self, function):
        return Contender(partial(function, *self.tensors), self._synchronize, lambda x: x)

    def _compiled(self, function):
        import torch

        return self._torch(torch.compile(function, dynamic=False))

    def _cupy(self, function):
        import cupy

        call = partial(function, *map(cupy.asarray, self.arrays))
        return Contender(call, self._synchronize, lambda x: self._upload(cupy.asnumpy(x)))

    def _cupy_einsum(self, *values):
        import cupy

        order = ["einsum_path", *self.path] if len(values) > 2 else False
        result = cupy.einsum(self.case.subscripts, *values, optimize=order)
        # A pure permutation gives a view, which is not yet a result.
        is_view = len(values) == 1 and result.size == values[0].size
        return result.copy(order="C") if is_view else result

    def _jax(self, order):
        import jax

        jax.config.update("jax_enable_x64", True)
        # Asking for the device by kind fails if JAX would quietly use the host.
        device = jax.devices("gpu" if self.device == "cuda" else "cpu")[0]
        einsum = partial(
            jax.numpy.einsum, self.case.subscripts, optimize=order, precision="highest"
        )
        call = partial(jax.jit(einsum), *jax.device_put(self.arrays, device))
        return Contender(call, jax.block_until_ready, self._upload)

    def _checked(self, name, contender, expected):
        contender.wait(result := contender.call())
        result = contender.to_torch(result)
        if result.shape != expected.shape:
            raise ValueError(f"{name} gave shape {tuple(result.shape)}")
        error = float((result - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCE[np.finfo(self.case.dtype).bits // 8]:
            raise ValueError(f"{name} is wrong by {error:.1e} of the largest value")
        return contender

    def run(self):
        theirs = {}
        for name, contender in self.peers.items():
            try:
                theirs[name] = median_seconds(contender)
            except Exception as error:
                self.notes.append(f"{name} was left out: {error!r:.200}")
            self._release()
        mine = {name: median_seconds(contender) for name, contender in self.ours.items()}
        self._release()
        peer = min(theirs, key=theirs.get)
        return self.failure | {
            "sizes": self.case.sizes,
            "schedules": self.schedules,
            "seconds": mine,
            "peer": peer,
            "peer_seconds": theirs,
            "ratios": {name: theirs[peer] / seconds for name, seconds in mine.items()},
            "notes": self.notes,
        }


def median_seconds(contender):
    """For one of several calls queued back to back, so that launching overlaps running."""

    def trial(calls):
        start = time.perf_counter()
        for _ in range(calls - 1):
            contender.call()
        contender.wait(contender.call())
        return (time.perf_counter() - start) / calls

    trial(1)
    calls = min(ceil(TRIAL_SECONDS / trial(1)), MOST_CALLS)
    return statistics.median(trial(calls) for _ in range(TRIALS))


def serve(pipe):
    """A worker's life: prepare a case, say so, and time it when told to."""
    import torch

    torch.set_float32_matmul_precision("highest")
    try:
        while True:
            race = Race(*pipe.recv())
            pipe.send({})
            pipe.recv()
            row = race.run()
            del race
            gc.collect()
            torch.cuda.empty_cache()
            pipe.send(row)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failed": f"{error!r:.300}"})


class Worker:
    """After a case that it could not time it gets a new process, since a fault in a kernel spoils a CUDA context."""

    def __init__(self, deadline):
        self.deadline, self.process = deadline, None

    def send(self, message):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs,))
            self.process.start()
            theirs.close()
        self.limit = min(time.monotonic() + STEP_SECONDS, self.deadline)
        # If the process has died, `receive` says so.
        with suppress(BrokenPipeError):
            self.pipe.send(message)

    def receive(self):
        try:
            is_ready = self.pipe.poll(max(self.limit - time.monotonic(), 0))
            answer = self.pipe.recv() if is_ready else {"skipped": "out of time"}
        except (EOFError, ConnectionError):
            answer = {"failed": "its process died"}
        if answer and "ratios" not in answer:
            self.stop()
        return answer

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def race_all(chosen, options, count, deadline):
    """A row for each case, a round of `count` at a time."""
    workers, round_seconds = [Worker(deadline) for _ in range(count)], 0
    try:
        for first in range(0, len(chosen), count):
            batch, start = chosen[first : first + count], time.monotonic()
            has_time = deadline - start > round_seconds * ceil((len(chosen) - first) / count)
            answers = [{"skipped": "out of time"}] * len(batch)
            if start < deadline:
                for case, worker in zip(batch, workers, strict=False):
                    wanted = options.torch_compile and (has_time or case.family in TARGET_FAMILIES)
                    worker.send((case, options.device, options.megabytes or MEGABYTES, wanted))
                answers = [worker.receive() for worker in workers[: len(batch)]]
            for case, worker, answer in zip(batch, workers, answers, strict=False):
                if not answer:
                    worker.send("time it")
                    answer = worker.receive()
                yield {"name": case.name, "family": case.family} | answer
            # The first round also pays for imports, and one without torch.compile says nothing of it.
            if first and has_time:
                round_seconds = time.monotonic() - start
    finally:
        for worker in workers:
            worker.stop()


def table_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def table_head(*names):
    return f"{table_row(*names)}\n{'|---' * len(names)}|"


def ratios_text(ratios):
    return ", ".join(f"{ratio:.2f}x" for ratio in ratios)


CASES_HEAD = table_head("case", "schedules", "ours, ms", "peer, ms", "fastest peer", "ratios")


def case_text(row):
    if "ratios" not in row:
        return table_row(row["name"], "FAILED" if "failed" in row else "skipped", *[""] * 4)
    times = row["seconds"]["torch"], row["peer_seconds"][row["peer"]]
    return table_row(
        row["name"],
        " ".join(row["schedules"]),
        *(f"{seconds * 1e3:.3f}" for seconds in times),
        row["peer"],
        ratios_text(row["ratios"].values()),
    )


def summary(rows):
    timed = [row for row in rows if "ratios" in row]
    groups = {}
    for row in timed:
        groups.setdefault(row["family"], []).append(row)
    lines, misses = [table_head("family", "cases", "geometric mean", "worst")], []
    for name, group in (groups | {"all": timed} if timed else {}).items():
        ratios = [row["ratios"] for row in group]
        columns = [[r[way] for r in ratios if way in r] for way in max(ratios, key=len)]
        means, worst = list(map(statistics.geometric_mean, columns)), map(min, columns)
        lines.append(table_row(name, len(group), ratios_text(means), ratios_text(worst)))
        if name in TARGET_FAMILIES and min(means) < TARGET_MEAN:
            misses.append(name)
    for row in rows:
        is_slow = any(ratio < TARGET_WORST for ratio in row.get("ratios", {}).values())
        if is_slow or "failed" in row:
            misses.append(row["name"])

    notes = {}
    for row in rows:
        own = [f"{key}: {row[key]}" for key in ("failed", "skipped") if key in row]
        for note in own + row.get("notes", []):
            notes.setdefault(note, []).append(row["name"])
    if misses:
        verdict = f"missed, by {', '.join(misses)}"
    elif len(timed) < len(cases.load()):
        verdict = f"not shown, as only {len(timed)} cases were timed"
    else:
        verdict = "met by all that was raced" if notes else "met"
    target = f"{TARGET_MEAN:g}x on {', '.join(TARGET_FAMILIES)}, and no case below {TARGET_WORST}x"
    lines += ["", f"The target ({target}) is {verdict}.", ""]
    return "\n".join(lines + [f"- {note} ({', '.join(names)})" for note, names in notes.items()])


def write_report(path, title, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps({"title": title, "cases": rows}, indent=1))
    else:
        lines = [title, "", CASES_HEAD, *map(case_text, rows), "", summary(rows), ""]
        path.write_text("\n".join(lines))


def describe_device(device):
    """Its name, and how many workers it has room for."""
    import torch

    cores = max(len(os.sched_getaffinity(0)) // 2, 1)
    if device == "cpu":
        return "the host, as a rehearsal", min(cores, MOST_WORKERS)
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. Without one, use --assemble or --device cpu")
    card = torch.cuda.get_device_properties(0)
    return card.name, max(min(cores, MOST_WORKERS, card.total_memory // WORKER_BYTES), 1)


def race(chosen, options):
    deadline = time.monotonic() + options.seconds
    name, count = describe_device(options.device)
    count = options.workers or count
    os.environ.update(
        NVIDIA_TF32_OVERRIDE="0",
        CUPY_TF32="0",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        # JAX never gives memory back, so each worker's is capped.
        XLA_PYTHON_CLIENT_MEM_FRACTION=f"{0.5 / count:.3f}",
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    title = (
        f"einfuse {ef.__version__} on {name}, with batches scaled to "
        f"{options.megabytes or MEGABYTES:g} MB and TF32 off. Ratios are the fastest peer's time "
        "over ours through torch tensors, and then through CuPy arrays if it is installed."
    )
    print(f"{title}\n\n{CASES_HEAD}", flush=True)
    rows = []
    chosen = sorted(chosen, key=lambda case: case.family not in TARGET_FAMILIES)
    for row in race_all(chosen, options, count, deadline):
        rows.append(row)
        print(case_text(row), flush=True)
        # Each time, so that a run that is cut short still leaves a report.
        if options.report:
            write_report(options.report, title, rows)
    print(f"\n{summary(rows)}")
    if any("failed" in row for row in rows) or not any("ratios" in row for row in rows):
        raise SystemExit(1)


def print_assembly(chosen, target):
    if assembly.find_ptxas() is None:
        raise SystemExit("there is no ptxas: pip install nvidia-cuda-nvcc-cu12")
    print(f"For {target}: the most that any of a case's own kernels uses.\n")
    print(f"{'case':33}{'kernels':>8}{'registers':>10}{'spill, B':>10}{'shared, B':>10}  schedules")
    for case in chosen:
        kernel = assembly.compile_case(case, target)
        usages = assembly.assemble(kernel.source("ptx"), target)
        most = "".join(f"{max(column):10}" for column in zip((0, 0, 0), *usages, strict=True))
        print(f"{case.name:33}{len(usages):8}{most} ", *assembly.schedules(kernel), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="families, or parts of case names (default: all)")
    add("--assemble", action="store_true", help="only report what ptxas says; needs no GPU")
    add("--target", default="sm_90", help="for --assemble (default: sm_90)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the benchmark")
    add("--megabytes", type=float, help=f"scale batches to this (default: {MEGABYTES} in a race)")
    add("--seconds", type=float, default=280, help="skip what does not fit (default: 280)")
    add("--workers", type=int, help="cases to prepare at once (default: by cores and memory)")
    add("--torch-compile", action=argparse.BooleanOptionalAction, default=True)
    add("--report", type=Path, help="write the results here, as Markdown or .json")
    options = parser.parse_args()
    chosen = cases.load(options.names)
    if not options.assemble:
        race(chosen, options)
    elif options.megabytes:
        print_assembly([scaled(case, options.megabytes) for case in chosen], options.target)
    else:
        print_assembly(chosen, options.target)


if __name__ == "__main__":
    main()
