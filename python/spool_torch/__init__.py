"""spool's fused attention kernels as PyTorch ops. The options have their names and meanings from spool_attention.h."""

from .block import DsaBlock
from .functional import DsaResult, GridPlan, attention, grid_memory, select, selector_loss, sparse_attention

__all__ = [
    "DsaBlock",
    "DsaResult",
    "GridPlan",
    "attention",
    "grid_memory",
    "select",
    "selector_loss",
    "sparse_attention",
]
