"""Kernels that the server has."""

from typing import Any

from arax_client.connection import current_queue
from arax_client.cuda_kernel import CudaKernel
from arax_client.kernels import checked_name, load
from arax_client.task import Task


class InstalledKernel:
    """Made by `kernel(name)`, and called as `k(*args)`. One from stubgen takes a grid and a block first."""

    def __init__(self, name: str) -> None:
        self.name = checked_name(name)
        self._loaded = loaded = load(current_queue()._link, name)
        self._cuda = None
        if loaded.signature.max_block:
            self._cuda = CudaKernel(name, name, None, loaded.signature.parameters, loaded.is_typed)

    def __call__(self, *args: Any, shared_mem: int = 0) -> Task:
        if self._cuda or shared_mem:
            if self._cuda is None or len(args) < 2:
                raise TypeError(
                    f"{self.name} takes {'a grid and a block first' if self._cuda else 'no shared_mem'}"
                )
            return self._cuda.launch(args[0], args[1], args[2:], shared_mem)
        queue = current_queue()
        loaded = self._loaded
        if loaded.link is not queue._link:
            loaded = self._loaded = load(queue._link, self.name)
        return loaded.launch(queue, args, ())

    def __reduce__(self) -> tuple[Any, ...]:
        return InstalledKernel, (self.name,)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(each.name for each in self._loaded.signature.parameters)})>"


def kernel(name: str) -> InstalledKernel:
    """The installed kernel with this name. `status()["kernels"]` lists them."""
    return InstalledKernel(name)
