"""The common part of `torch.special`."""

from confluir.pi.surface import FUNCTIONS

erf, erfc, erfinv, erfcx = (FUNCTIONS[name] for name in ("erf", "erfc", "erfinv", "special_erfcx"))
exp2, expm1, log1p, logsumexp = (FUNCTIONS[name] for name in ("exp2", "expm1", "log1p", "logsumexp"))
expit, logit, softmax, log_softmax = (FUNCTIONS[name] for name in ("sigmoid", "logit", "softmax", "log_softmax"))
gammaln, digamma, i0, sinc, xlogy = (FUNCTIONS[name] for name in ("lgamma", "digamma", "i0", "sinc", "xlogy"))
