"""The dispatcher. Its choice depends on the request and the tuning cache, never on earlier calls."""

from functools import lru_cache

from vibegemm.kernels.cost.model import estimate
from vibegemm.kernels.cost.search import shortlist
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.feasibility import obstacle
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.registry import tuned
from vibegemm.kernels.registry.buckets import bucket, fine_bucket, power_above, with_rows
from vibegemm.kernels.registry.kernel import Kernel, NoKernelError, Request

_WORTH_A_BINARY = 1.02
"""How much faster a bucket's own kernel must promise to be than one that it can share."""
_WORTH_A_FINER_BINARY = 1.07
_FEW_ROWS = 64
"""Below this, a taller tile loses far more than the cost model expects."""


def dispatch(request: Request) -> Kernel:
    return tuned.find(request) or modelled(request)


def modelled(request: Request) -> Kernel:
    """The cost model's choice, which takes no measurement."""
    problem = request.problem
    nearby = with_rows(problem, fine_bucket(problem.m))
    config = _shared_choice(nearby)
    if config is None or obstacle(config, problem):
        config = _best(problem)
    if config is None:
        reason = obstacle(Config(), problem)
        raise NoKernelError(f"No kernel serves {request.spec.variant_id} on {request.gpu.name}: {reason}.")
    return Kernel.of_family(config, request.spec, request.architecture, "model")


@lru_cache(maxsize=4096)
def _shared_choice(problem: Problem) -> Config | None:
    """The kernel of a coarser bucket or a neighbouring power of two, unless its own is clearly better."""
    own = _best(problem)
    if own is None or problem.m < _FEW_ROWS:
        return own
    above = power_above(problem.m)
    if (coarse := bucket(problem.m)) == problem.m:
        neighbours = [_best(with_rows(problem, m)) for m in (above, above // 2) if problem.m != above]
        worth = _WORTH_A_BINARY
    else:
        neighbours, worth = [_shared_choice(with_rows(problem, coarse))], _WORTH_A_FINER_BINARY
    costs = {each: estimate(each, problem) for each in neighbours if each and not obstacle(each, problem)}
    costs.setdefault(own, estimate(own, problem) * worth)
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=4096)
def _best(problem: Problem) -> Config | None:
    return next(iter(shortlist(problem, 1)), None)
