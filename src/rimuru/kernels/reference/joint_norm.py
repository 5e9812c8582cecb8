"""An RMS norm across all query heads and another across all key heads, in two steps so that ranks can add up.

`qk` is [T, columns] with strided rows, and its first `queries` columns are the queries'.
"""

from torch import Tensor

from rimuru.kernels.operands import Norm


def mean_squares(qk: Tensor, queries: int, ranks: int, means: Tensor) -> None:
    """`means`, float32 [T, 2], takes this rank's part of each mean."""
    for kind, values in enumerate(qk.tensor_split([queries], dim=1)):
        means[:, kind] = values.float().square().mean(1) / ranks


def norm_by_means(qk: Tensor, queries: int, means: Tensor, norm: Norm) -> None:
    for kind, columns in enumerate((slice(queries), slice(queries, None))):
        qk[:, columns] = qk[:, columns] * (means[:, kind, None] + norm.eps).rsqrt() * norm.weight[columns]
