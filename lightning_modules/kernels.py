"""torch's process-wide switches, as training and the benchmarks both set them."""

import torch


def choose_kernels(device_type: str, set_determinism: bool = True, tf32: bool | None = None) -> None:
    # cuDNN's attention builds a plan for each new shape, and the number of distinct supports changes with every
    # batch. torch's other fused kernels build none.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if tf32 is not None and device_type == "cuda":
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    if set_determinism:
        # On several CPU threads, the gradient of indexing is otherwise summed in an order that varies.
        torch.use_deterministic_algorithms(device_type == "cpu", warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
