"""L-BFGS, for coordinates in which the objective's Hessian is close to the identity."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import threadpoolctl

# Progress is measured over this many iterations; over fewer from `_COARSE_TOLERANCE` up.
_WINDOW, _COARSE_WINDOW, _COARSE_TOLERANCE = 5, 2, 1e-4
# Idle BLAS threads spin and block those of SciPy and the backend. They pay off only if a step
# takes at least this many multiplications.
_MIN_PRODUCTS_FOR_THREADS = 2**29
_get_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class ConvergenceError(RuntimeError):
    """The solver stopped before reaching the optimum."""


def limit_blas_threads(product_count: int) -> contextlib.AbstractContextManager[Any]:
    is_small = product_count < _MIN_PRODUCTS_FOR_THREADS
    return _get_thread_pools().limit(limits=1 if is_small else None, user_api="blas")


def minimize_lbfgs(
    objective: Objective, start: np.ndarray, tolerance: float, max_iterations: int
) -> np.ndarray:
    history: list[float] = []
    window = _COARSE_WINDOW if tolerance >= _COARSE_TOLERANCE else _WINDOW

    def check_progress(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        history.append(intermediate_result.fun)
        if len(history) > window and history[-1 - window] < (1 + tolerance) * history[-1]:
            raise StopIteration

    options = {"maxiter": max_iterations, "maxfun": 20 * max_iterations, "ftol": 0, "gtol": 1e-10}
    options |= {"maxcor": 20, "maxls": 8}
    result = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", callback=check_progress, options=options
    )
    # The line search also fails at the optimum, where rounding hides any further decrease.
    is_stalled = result.status == 2 and not result.jac @ result.jac <= tolerance * result.fun
    if result.status == 1 or is_stalled:
        raise ConvergenceError(
            f"The solver did not converge in {result.nit} iterations (objective {result.fun:.6g}). "
            "Increase `l2` or `max_iterations`."
        )
    return result.x
