"""One step of gradient descent: eager, shared among ranks, or replayed from a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map

from twistflow.training.config import TrainingConfig
from twistflow.training.optimizers import FlatOptimizer, MuonAdamW
from twistflow.training.ranks import Ranks
from twistflow.training.soap import SOAP

OPTIMIZERS: dict[str, Callable[[nn.Module, TrainingConfig], FlatOptimizer]] = {
    "adamw": MuonAdamW,
    "muon": MuonAdamW,
    "soap": SOAP,
}
STEPS_BEFORE_CAPTURE = 3

type LossFunction[Module, Batch] = Callable[[Module, Batch], Tensor | tuple[Tensor, Tensor]]


class _LossModule(nn.Module):
    """DistributedDataParallel needs the loss to be computed within one module's `forward`."""

    def __init__(self, module: nn.Module, compute_loss: LossFunction[Any, Any]) -> None:
        super().__init__()
        self.module, self.compute_loss = module, compute_loss

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        loss = self.compute_loss(self.module, batch)
        return (loss, loss) if isinstance(loss, Tensor) else loss


class Stepper:
    """`loss_sum` accumulates on the device, so that a step never waits for the host."""

    def __init__(
        self,
        module: nn.Module,
        compute_loss: LossFunction[Any, Any],
        config: TrainingConfig,
        ranks: Ranks,
    ) -> None:
        self.module, self.ranks = module.train(), ranks
        self.optimizer = OPTIMIZERS[config.optimizer](module, config)
        device = self.optimizer.weights.device
        self.loss_sum = torch.zeros((), device=device)
        self._compute_loss: Callable[[Any], tuple[Tensor, Tensor]]
        self._compute_loss = _LossModule(module, compute_loss)
        if ranks.count > 1:
            self._compute_loss = DistributedDataParallel(
                self._compute_loss,
                process_group=ranks.group,
                find_unused_parameters=config.has_unused_parameters,
            )
        if config.compile:
            self._compute_loss = torch.compile(self._compute_loss, dynamic=False)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream(device) if config.cuda_graphs else None
        self._static_batch: Any = None
        self._warm_up_count = 0

    def step(self, batch: Any, learning_rate: float) -> None:
        """Update the weights on `batch`. Each rank takes an equal share of its tensors' rows."""
        self.optimizer.learning_rate.fill_(learning_rate)
        if self.ranks.count > 1:
            batch = tree_map(lambda rows: rows[self.ranks.index :: self.ranks.count], batch)
        if self._stream is None:
            self._run_step(batch)
        elif self._graph is None:
            self._capture_step(batch, self._stream)
        else:
            torch._foreach_copy_(tree_leaves(self._static_batch), tree_leaves(batch))
            self._graph.replay()

    def _run_step(self, batch: Any) -> None:
        loss, reported_loss = self._compute_loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_sum += reported_loss.detach()

    def _capture_step(self, batch: Any, stream: torch.cuda.Stream) -> None:
        """Take a step on a side stream and, after a few such warm-up steps, record the graph."""
        self._warm_up_count += 1
        self._static_batch = tree_map(torch.clone, batch)
        main_stream = torch.cuda.current_stream(stream.device)
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            if self._warm_up_count <= STEPS_BEFORE_CAPTURE:
                self._run_step(self._static_batch)
            else:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self._graph, stream=stream, capture_error_mode="thread_local"
                ):
                    self._run_step(self._static_batch)
                self._graph.replay()
        main_stream.wait_stream(stream)
