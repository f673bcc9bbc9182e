"""What graphs need of a GPU: capture, memory, random numbers and the order of streams."""

import functools
import gc
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from anyattn._graphs.refusal import Refusal
from anyattn._torch import private

MOST_POOLS = 6
RESERVE = 8 << 30  # bytes that pools leave to the program at least, or else half of the card

_broken: list[object] = []  # torch's allocators keep the address of a graph whose capture was invalidated


class Pool:
    """Memory that the graphs of all models share, for one call at a time. It lasts as long as they do."""

    def __init__(self, device: "Device") -> None:
        self.handle, self.size = device.new_pool(), 0
        self.holder: Callable[[], object] = lambda: None  # gives the call whose backward is still to come


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # each has `give_up`
        self.ran_out = self.is_capturing = False
        self._start()

    def _start(self) -> None:
        self._names = private.cuda_graphs()
        self.generator = torch.cuda.default_generators[self.device.index]
        self._stream, self._last_stream = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)
        private.before_out_of_memory(self._run_out)

    def _run_out(self, index: int, *_: int) -> None:
        """Torch raises its error all the same. But cuDNN, and programs that catch it, then find the memory free."""
        # Destroying a graph would invalidate a capture.
        if index == self.device.index and self.pools and not self.is_capturing:
            self.ran_out = True
            self.give_up()

    def give_up(self) -> None:
        """A pool goes with its last graph, once no backward waits for it."""
        for user in list(self.users):
            user.give_up()
        self.pools.clear()

    def free_pool(self) -> Pool:
        for number in range(MOST_POOLS):
            pool = self.pools.get(number) or self.pools.setdefault(number, Pool(self))
            if pool.holder() is None:
                return pool
        raise Refusal(f"{MOST_POOLS} forwards already wait for their backwards")

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def has_room(self, more: int = 0) -> bool:
        """Whether pools that were so much larger would leave the program all that it is likely to want."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        capacity = min(free + statistics["reserved_bytes"]["all"]["current"], allowed)
        used, pools = statistics["allocated_bytes"]["all"], more + sum(pool.size for pool in self.pools.values())
        wanted = max(used["peak"] - used["current"], pools, min(RESERVE, allowed // 2))
        return bool(capacity - used["current"] - pools >= wanted)

    def reserved(self, trim: bool = False) -> int:
        if trim:
            torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def clock(self) -> float:
        """The time, once the device has caught up."""
        torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter()

    def is_busy_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Graphs share their pools and the generator's seed, so replays follow each other whatever their streams."""
        with self.lock:
            stream = torch.cuda.current_stream(self.device)
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Moves to the stream for trials and captures. The collector waits, as it could destroy a graph."""
        collects = gc.isenabled()
        with self.in_turn(), torch.cuda.stream(self._stream):
            self._stream.wait_stream(self._last_stream)
            gc.disable()
            self.is_capturing = True
            try:
                yield
            finally:
                self.is_capturing = False
                if collects:
                    gc.enable()
                self._names.free_blas_workspaces()
                self._stream.synchronize()

    def forget_workspaces(self) -> None:
        """cuBLAS then takes its workspace from the pool, where nobody can free it under a graph."""
        self._names.free_blas_workspaces()

    @contextmanager
    def capture(self, pool: Pool) -> Iterator[Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it makes the tensors of the generator's seed, which every replay writes
            graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
            except RuntimeError:
                self._recover(graph, pool)
                raise

    def _recover(self, graph: object, pool: Pool) -> None:
        """After an invalidated capture, torch leaves its allocator and its generator in their capturing states."""
        _broken.append(graph)
        with suppress(RuntimeError):
            self._names.stop_using_pool(self.device.index, pool.handle)
            self._names.release_pool(self.device.index, pool.handle)
        with suppress(RuntimeError):  # CUDA reports its last error once more
            torch.zeros(1, device=self.device)
        with self.capture(Pool(self)):
            pass

    def borrow(self, tensor: Tensor) -> Tensor:
        """A view that does not keep its memory from the pool's other graphs."""
        storage = tensor.untyped_storage()
        borrowed = private.graphs().storage_at(storage.data_ptr(), self.device, storage.nbytes())
        view = tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
        return view.conj() if tensor.is_conj() else view

    def blank(self, like: Tensor) -> Tensor:
        """`empty_like`, which deterministic mode would fill in each replay."""
        strides = torch.empty_like(like, device="meta").stride()
        storage = torch.UntypedStorage(like.numel() * like.itemsize, device=self.device)
        return torch.empty(0, dtype=like.dtype, device=self.device).set_(storage, 0, like.shape, strides)

    @contextmanager
    def drawing_from(self, state: Tensor | None = None) -> Iterator[None]:
        """Afterwards the generator is as it was."""
        before = self.generator.get_state()
        try:
            if state is not None:
                self.generator.set_state(state)
            yield
        finally:
            self.generator.set_state(before)


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        raise Refusal("its arguments are not all on one NVIDIA GPU")
    if torch.cuda.get_allocator_backend() != "native":
        raise Refusal("torch's own allocator is not in use")
    try:
        return Device(device)
    except AttributeError as error:
        raise Refusal(f"torch {torch.__version__} lacks a function ({error})") from None
