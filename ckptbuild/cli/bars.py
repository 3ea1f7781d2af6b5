"""Progress bars, for a terminal."""

from collections.abc import Iterable

from rich import progress as rich
from rich.console import Console, RenderableType

from ckptbuild.cli.reply import printable
from ckptbuild.progress import Progress


class Bars(rich.Progress):
    """Reads each job's account when it draws, so the jobs pay nothing for it."""

    def __init__(self) -> None:
        self.jobs: dict[str, tuple[rich.TaskID, Progress]] = {}
        super().__init__(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(),
            rich.DownloadColumn(),
            rich.TransferSpeedColumn(),
            rich.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def follow(self, name: str, job: Progress) -> None:
        self.drop(name)
        self.jobs[name] = self.add_task(printable(name), total=None), job
        self.start()

    def drop(self, name: str) -> None:
        if name in self.jobs:
            with self._lock:
                self.remove_task(self.jobs.pop(name)[0])

    def get_renderables(self) -> Iterable[RenderableType]:
        with self._lock:
            for task, job in list(self.jobs.values()):
                self.update(task, total=job.total or None, completed=job.done)
        return super().get_renderables()
