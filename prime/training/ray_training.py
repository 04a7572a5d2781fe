"""A round of training can run on a Ray cluster's GPUs. Its files go there, and come back."""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from prime.core.adapters import GGUF
from prime.core.errors import PrimeError
from prime.core.files import replace_file
from prime.training.subprocesses import EventHandler, run_trainer
from prime_trainer.episodes import DIRECTIONS, JOB, STATE, ProgressPoint, TrainingJob

Files = dict[str, bytes]
_LOG = "trainer.log"


async def fit_on(
    ray: Any,
    folder: Path,
    log: Path,
    model: tuple[str, str],
    on_event: EventHandler,
    processes: int,
) -> None:
    """Run the trainer on a worker of the cluster, as `run_trainer` does on this machine.

    `model` is a name that the worker can find, and its revision.
    """
    job = msgspec.msgpack.decode((folder / JOB).read_bytes(), type=TrainingJob)
    sent = {"run": _read(folder), "start": _read(Path(job.start)) if job.start else {}}
    worker = ray.remote(num_gpus=processes)(_Worker).remote()
    try:
        on_event("The trainer runs on the cluster, as soon as a GPU is free there.")
        await worker.begin.remote(model, sent, processes)
        try:
            while news := await worker.next.remote():
                on_event(news)
        finally:
            files, problem = await worker.end.remote()
            with log.open("ab") as file:
                file.write(files["run"].get(_LOG, b""))
            if job.logs:
                _write(Path(job.logs), files["logs"])
            _write(Path(job.target), files["target"])
            _write(folder, {x: files["run"][x] for x in (STATE, DIRECTIONS) if x in files["run"]})
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise PrimeError(f"The trainer's worker failed: {error}") from error
    finally:
        with contextlib.suppress(ConnectionError):
            ray.kill(worker)
    if problem:
        raise PrimeError(problem.replace(_LOG, str(log)))


class _Worker:
    """This Ray actor runs the trainer in a temporary folder."""

    async def begin(self, model: tuple[str, str], sent: dict[str, Files], processes: int) -> None:
        self._model = model
        self._processes = processes
        self._scratch = tempfile.TemporaryDirectory(prefix="prime-trainer-")
        self._root = Path(self._scratch.name)
        for name, files in sent.items():
            _write(self._root / name, files)
        self._events: asyncio.Queue[ProgressPoint | str | None] = asyncio.Queue()
        self._work = asyncio.create_task(self._fit())
        self._work.add_done_callback(lambda _: self._events.put_nowait(None))

    async def next(self) -> ProgressPoint | str | None:
        """Wait for the trainer's next step or notice. Return None once it has ended."""
        return await self._events.get()

    async def end(self) -> tuple[dict[str, Files], str | None]:
        """Stop the trainer, and return what it has saved, with any reason why it failed."""
        problem = None
        with self._scratch:
            self._work.cancel()
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await self._work
            except PrimeError as error:
                problem = str(error).replace(f"{self._root}/run/", "")
            return {name: _read(self._root / name) for name in ("run", "target", "logs")}, problem

    async def _fit(self) -> None:
        root = self._root
        checkpoint = await self._checkpoint()
        job = msgspec.msgpack.decode((root / "run" / JOB).read_bytes(), type=TrainingJob)
        local_paths = {
            name: getattr(job, name) and str(root / name) for name in ("start", "target", "logs")
        }
        job = replace(job, checkpoint=str(checkpoint), **local_paths)
        (root / "run" / JOB).write_bytes(msgspec.msgpack.encode(job))
        on_event = self._events.put_nowait
        processes = self._processes
        await run_trainer(
            root / "run" / _LOG, "fit", root / "run", on_event=on_event, processes=processes
        )

    async def _checkpoint(self) -> Path:
        from prime.engine import weights

        name, revision = self._model
        remedy = "Update it on both machines, or copy its folder there with `rsync -a`."
        try:
            folder = await asyncio.to_thread(weights.fetch, name, lambda _: None)
        except weights.UNREACHABLE as error:
            raise PrimeError(f"The worker could not get {name}. {remedy} ({error})") from error
        if weights.revision(folder) != revision:
            raise PrimeError(f"The worker has another revision of {name}. {remedy}")
        return folder


def _read(folder: Path) -> Files:
    return {file.name: file.read_bytes() for file in folder.glob("*") if file.name != GGUF}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, content)
