"""This module stores the trainer's runs."""

from prime.store.database import Database
from prime.store.schema import trainings


class TrainingRunTable:
    """The table stores each training run as JSON."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, key: str, started: float, run: bytes) -> None:
        self._database.put(trainings, [{"id": key, "started": started, "run": run}])

    def latest(self, limit: int) -> list[bytes]:
        query = trainings.select().order_by(trainings.c.started.desc()).limit(limit)
        return [row["run"] for row in self._database.rows(query)]
