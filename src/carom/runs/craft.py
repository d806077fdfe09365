"""Filling run folders with images, one fixed unit at a time, while threads read and write around the attack."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from carom.distributed import THREADS, Worker, ahead
from carom.runs.job import ImagePair, Job
from carom.store.folder import RunFolder
from carom.store.schema import ImageRecord

# For each `Job.clean_kind`, a folder that holds the data's clean images. Other folders link to its files.
CleanFolders = dict[Hashable, RunFolder]


def craft(jobs: Sequence[Job], worker: Worker, description: str, clean_folders: CleanFolders | None = None) -> None:
    """Do what is left of `jobs`, which share their data. The caller holds their folders."""
    clean_folders = {} if clean_folders is None else clean_folders
    worker.on_leader_for_each(Job.begin, jobs)
    for job in jobs:
        job.adopt()
        clean_folders.setdefault(job.clean_kind, job.folder)
    unfinished = [job for job in jobs if not job.folder.results_file.exists()]
    units = worker.share((job, number, unit) for job in unfinished for number, unit in enumerate(job.units()))
    left = [(job, number, unit) for job, number, unit in units if not job.is_done(number, unit)]
    advance = worker.stage(description, sum(len(unit) * job.work_per_image for job, _, unit in left))

    with ThreadPoolExecutor(jobs[0].task.inputs.readers) as readers, ThreadPoolExecutor(THREADS) as writers:
        reads = ((job, number, unit, readers.map(job.read, unit)) for job, number, unit in left)
        writing: Future[None] | None = None
        for job, number, unit, images in ahead(reads):
            records, pairs = job.make(unit, images, advance)
            if writing:
                writing.result()
            clean_folder = clean_folders[job.clean_kind]
            saves = writers.map(partial(job.save, clean_folder=clean_folder), pairs)
            writing = writers.submit(_commit, job, number, records, pairs, saves)
        if writing:
            writing.result()
    worker.on_leader_for_each(Job.finish, jobs)


def _commit(job: Job, number: int, records: list[ImageRecord], pairs: list[ImagePair], saves: Iterable[None]) -> None:
    list(saves)
    job.commit(number, records, pairs)
