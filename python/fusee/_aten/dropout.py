"""Under the Python dispatcher, dropping everything draws random numbers. In eager it draws none."""

import torch
import torch.nn.functional as F


def dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> torch.Tensor:
    """As `F.dropout`, and as `torch.dropout`, which says `train`."""
    if training and train and not inplace and p == 1:
        return input * input.new_zeros(())
    return F.dropout(input, p, training and train, inplace)
