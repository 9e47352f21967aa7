"""Several tasks trained on together."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Sequence

from t5x_te.errors import UserError, require_number
from t5x_te.tasks.task import Task, require_task_name


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Each example comes from a task drawn at random, so rows and batches hold a mix.

    Attributes:
      weights: In proportion to how often each task is drawn; None draws all alike.
    """

    tasks: Sequence["Task | Mixture"]
    weights: Sequence[float] | None = None
    name: str = "mixture"

    def __post_init__(self) -> None:
        require_task_name(self.name)
        tasks = self.tasks if isinstance(self.tasks, list | tuple) else []
        if not tasks or not all(isinstance(task, Task | Mixture) for task in tasks):
            raise UserError(f"Mixture.tasks is {self.tasks!r}; give a list of tasks, such as [@Mnli(), @Squad()].")
        if self.weights is not None:
            if not isinstance(self.weights, list | tuple) or len(self.weights) != len(tasks):
                raise UserError(f"Mixture.weights is {self.weights!r}; give a number for each of {len(tasks)} tasks.")
            for weight in self.weights:
                require_number("An entry of Mixture.weights", weight)
            if not any(self.weights):
                raise UserError("Mixture.weights are all 0. Give at least one task a positive weight.")
        name, count = collections.Counter(task.name for task, _ in self.shares()).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} tasks of the mixture are called {name!r}. Give each a name of its own.")

    @property
    def default_eval_split(self) -> str:
        return "validation"

    def shares(self) -> list[tuple[Task, float]]:
        """Every task, those of inner mixtures too, with its share of the examples."""
        weights = self.weights or [1.0] * len(self.tasks)
        return [
            (task, share * weight / sum(weights))
            for entry, weight in zip(self.tasks, weights, strict=True)
            for task, share in shares_of(entry)
        ]


def map_tasks(change: Callable[[Task], Task], task: Task | Mixture) -> Task | Mixture:
    """With every task changed. Where none is, it is the same object."""
    if not isinstance(task, Mixture):
        return change(task)
    tasks = [map_tasks(change, entry) for entry in task.tasks]
    return task if all(map(operator.is_, tasks, task.tasks)) else dataclasses.replace(task, tasks=tasks)


def shares_of(task: Task | Mixture) -> list[tuple[Task, float]]:
    return task.shares() if isinstance(task, Mixture) else [(task, 1.0)]
