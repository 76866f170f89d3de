"""Latent attention, whose values are the first features of its keys."""

from torch import Tensor

VIEWS = {
    f"{x}Backward0"
    for x in ("Alias", "Slice", "Split", "SplitWithSizes", "Select", "Transpose", "Permute", "View", "Unsqueeze")
}


def is_plain_view(x: Tensor, base: Tensor) -> bool:
    """Whether the gradient of x only moves on its way to `base`, and nothing watches it."""
    node = x.grad_fn
    while node is not None and node is not base.grad_fn and node.name() in VIEWS:
        node = node.next_functions[0][0]
    arrives = node is not None and (node is base.grad_fn or getattr(node, "variable", None) is base)
    return x is base or (arrives and not x.retains_grad and not x._backward_hooks)


def is_first_features(v: Tensor | None, k: Tensor) -> bool:
    """Whether v is k[..., :n], or the same view of the tensor behind k, so that one gradient can serve both."""
    base = k if k._base is None else k._base
    if v is None or (v._base is not base and v is not k):
        return False
    if (v.requires_grad or k.requires_grad) and not (is_plain_view(v, base) and is_plain_view(k, base)):
        return False
    same_rows = v.shape[:-1] == k.shape[:-1] and v.stride() == k.stride() and v.storage_offset() == k.storage_offset()
    return bool(same_rows and v.dtype == k.dtype and v.shape[-1] <= k.shape[-1])
