"""CUDA graphs, captured from a stream."""

from collections.abc import Callable

from cuda.bindings import driver

from gpusched_worker.cuda.calls import checked
from gpusched_worker.device import Stream

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaGraph:
    def __init__(self, enqueue: Callable[[], None], stream: Stream) -> None:
        checked(driver.cuStreamBeginCapture(stream, _RELAXED))
        try:
            enqueue()
        finally:
            result, graph = driver.cuStreamEndCapture(stream)
        try:
            self._executable = checked(driver.cuGraphInstantiate(checked((result, graph)), 0))
        finally:
            if not result:
                checked(driver.cuGraphDestroy(graph))
        checked(driver.cuGraphUpload(self._executable, stream))
        self._enqueue = enqueue  # it holds the host memory that the graph's copies read

    def launch(self, stream: Stream) -> None:
        checked(driver.cuGraphLaunch(self._executable, stream))

    def close(self) -> None:
        checked(driver.cuGraphExecDestroy(self._executable))
