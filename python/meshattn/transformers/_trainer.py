"""transformers' Trainer, with each batch's tokens split over a group of processes."""

from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

from meshattn._ir import _arguments
from meshattn.torch import unshard
from meshattn.transformers._share import inputs_of
from meshattn.transformers._split import order_of, shard_batch


class Trainer(transformers.Trainer):
    """Each `context_parallel` neighbouring processes share a batch, and count as one device.

    Packed and padded batches get a balanced layout where that is faster.
    """

    def __init__(self, *arguments: Any, context_parallel: int = 1, **keywords: Any) -> None:
        self.context_parallel = _arguments.integer("context_parallel", context_parallel)
        self._last_share: dict[str, Any] | None = None
        super().__init__(*arguments, **keywords)
        if context_parallel == 1:
            return
        processes = self.args.world_size
        if context_parallel < 1 or processes % context_parallel:
            raise ValueError(
                f"context_parallel={context_parallel} must divide the number of processes, which is"
                f" {processes}; start them with torchrun, and on CPUs set use_cpu=True"
            )
        for name, is_given in {
            "compute_loss_func": self.compute_loss_func is not None,
            "label_smoothing_factor": self.label_smoother is not None,
            "parallelism_config": self.accelerator.parallelism_config is not None,
            "deepspeed": self.is_deepspeed_enabled,
            "eval_use_gather_object": self.args.eval_use_gather_object,
            "dispatch_batches": self.accelerator.dispatch_batches,
        }.items():
            if is_given:
                raise ValueError(f"context_parallel cannot be used with {name}")

        shape = processes // context_parallel, context_parallel
        mesh = init_device_mesh(self.args.device.type, shape, mesh_dim_names=("dp_replicate", "cp"))
        self._group = mesh["cp"]
        # By these names accelerate deals batches to groups. Its own mesh would also bring in
        # PyTorch's context parallelism.
        self.accelerator._prepare_device_mesh = lambda: mesh
        self.accelerator.dataloader_config.dispatch_batches = False
        gather = self.accelerator.gather

        def once_a_group(x: Tensor) -> Tensor:
            return x.reshape(*shape, len(x) // processes, *x.shape[1:])[:, 0].flatten(0, 1)

        # Whatever Trainer gathers, such as counts of tokens and predictions, a group has in common.
        self.accelerator.gather = lambda data: tree_map_only(Tensor, once_a_group, gather(data))

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return int(super().get_total_train_batch_size(args)) // self.context_parallel

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(super().floating_point_ops(inputs)) // self.context_parallel

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        if self.context_parallel > 1:
            inputs = self._share(model, inputs)
            # A count over all devices comes with a loss times their number.
            if num_items_in_batch is not None and not self.args.average_tokens_across_devices:
                num_items_in_batch = num_items_in_batch / self.context_parallel  # type: ignore[assignment]
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        self._last_share = None
        given = inputs
        # Without labels, the model is not called through `compute_loss`.
        if self.context_parallel > 1 and inputs.get("labels") is None:
            given = self._share(model, self._prepare_inputs(inputs))
        loss, outputs, labels = super().prediction_step(
            model, given, prediction_loss_only, ignore_keys
        )
        if (share := self._last_share) is None:
            return loss, outputs, labels
        if loss is not None:
            dist.all_reduce(loss, group=self._group.get_group())
            loss /= self.context_parallel

        def whole(x: Tensor) -> Tensor:
            if x.shape[:2] != inputs_of(share).shape[:2]:
                raise ValueError(
                    f"an output of shape {tuple(x.shape)} is not [batch, tokens, ...], so its"
                    " shares cannot be joined; name it in ignore_keys"
                )
            return unshard(x, self._group, order=order_of(share))[:, : inputs_of(inputs).shape[1]]

        return loss, tree_map_only(Tensor, whole, outputs), labels

    def _share(self, model: torch.nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
        inner = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        if hasattr(inner, "config") and inner.config._attn_implementation != "meshattn":
            inner.set_attn_implementation("meshattn")
        self._last_share = shard_batch(inputs, self._group, model=model, order="auto")
        return self._last_share
