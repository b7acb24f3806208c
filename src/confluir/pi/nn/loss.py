"""Losses and distances."""

from typing import Any

from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn.layer import Configured


class _Loss(Configured):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._apply_function(input, target)


class _ReducedLoss(_Loss):
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class _WeightedLoss(_Loss):
    weight: Tensor | None = None
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class _PairLoss(Configured):
    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return self._apply_function(input1, input2, target)


class _Distance(Configured):
    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self._apply_function(x1, x2)


class L1Loss(_ReducedLoss, function=F.l1_loss):
    pass


class MSELoss(_ReducedLoss, function=F.mse_loss):
    pass


class SmoothL1Loss(_ReducedLoss, function=F.smooth_l1_loss):
    beta: float = 1.0


class HuberLoss(_Loss, function=F.huber_loss):
    reduction: str = "mean"
    delta: float = 1.0


class NLLLoss(_Loss, function=F.nll_loss):
    weight: Tensor | None = None
    size_average: Any = None
    ignore_index: int = -100
    reduce: Any = None
    reduction: str = "mean"


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    weight: Tensor | None = None
    size_average: Any = None
    ignore_index: int = -100
    reduce: Any = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy):
    pass


class BCEWithLogitsLoss(_WeightedLoss, function=F.binary_cross_entropy_with_logits):
    pos_weight: Tensor | None = None


class KLDivLoss(_ReducedLoss, function=F.kl_div):
    log_target: bool = False


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    log_input: bool = True
    full: bool = False
    size_average: Any = None
    eps: float = 1e-8
    reduce: Any = None
    reduction: str = "mean"


class SoftMarginLoss(_ReducedLoss, function=F.soft_margin_loss):
    pass


class MultiLabelSoftMarginLoss(_WeightedLoss, function=F.multilabel_soft_margin_loss):
    pass


class MultiMarginLoss(_Loss, function=F.multi_margin_loss):
    p: int = 1
    margin: float = 1.0
    weight: Tensor | None = None
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    margin: float = 1.0
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class MarginRankingLoss(_PairLoss, function=F.margin_ranking_loss):
    margin: float = 0.0
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class CosineEmbeddingLoss(_PairLoss, function=F.cosine_embedding_loss):
    margin: float = 0.0
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"


class CosineSimilarity(_Distance, function=F.cosine_similarity):
    dim: int = 1
    eps: float = 1e-8


class PairwiseDistance(_Distance, function=F.pairwise_distance):
    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False


class GaussianNLLLoss(Configured, function=F.gaussian_nll_loss):
    full: bool = False
    eps: float = 1e-6
    reduction: str = "mean"

    def forward(self, input: Tensor, target: Tensor, var: Tensor) -> Tensor:
        return self._apply_function(input, target, var)


class TripletMarginLoss(Configured, function=F.triplet_margin_loss):
    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False
    size_average: Any = None
    reduce: Any = None
    reduction: str = "mean"

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return self._apply_function(anchor, positive, negative)
