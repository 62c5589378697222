"""Keeps messages in order while threads move their arrays."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from gpusched.errors import Error

if TYPE_CHECKING:
    from gpusched_ray.post import Post


class Belt:
    def __init__(self, post: "Post") -> None:
        self._post = post
        self._waiting: deque[tuple[list[Future[None]], Callable[[Error | None], object]]] = deque()

    def add(self, tasks: list[Callable[[], None]], then: Callable[[Error | None], object]) -> None:
        futures = [self._post.threads.submit(task) for task in tasks]
        self._waiting.append((futures, then))
        for future in futures:
            self._post.bridge.errands.add_after(future, self._advance)
        self._advance()

    def _advance(self) -> None:
        while self._waiting and not self._post.is_lost:
            if not all(future.done() for future in self._waiting[0][0]):
                return
            futures, then = self._waiting.popleft()
            errors = [error for future in futures if (error := future.exception())]
            if rays := [error for error in errors if not isinstance(error, Error)]:
                self._post.lose(rays[0])
            else:
                then(next((error for error in errors if isinstance(error, Error)), None))
