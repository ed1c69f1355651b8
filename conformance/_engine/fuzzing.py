"""Hypothesis searches a subject's random cases, towards those that press hardest on a boundary or on the bound."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial

from conformance._core.case import Case
from conformance._core.picking import strategy
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Attempt
from conformance._engine.sources import drawn_case

_EXAMPLES = 100


class _OverError(BaseException):
    """Leaves a search at once. Hypothesis would take an ordinary exception for a failure, and replay it."""


def search(referee: Referee, check: Callable[[Case], Attempt | None], seed: int, until: float) -> None:
    """One round of the search. `check` makes findings of what fails, so Hypothesis is never asked to shrink."""
    import hypothesis
    from hypothesis.configuration import set_hypothesis_home_dir

    errors: list[Exception] = []

    # Every setting is explicit, or the user's profile and Hypothesis's own profile for CI would change the search.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_EXAMPLES,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        backend="hypothesis",
    )
    @hypothesis.given(strategy(partial(drawn_case, referee)))
    def press(case: Case) -> None:
        try:
            attempt = check(case)
        except Exception as error:
            errors.append(error)
            raise _OverError from None
        if time.monotonic() > until:
            raise _OverError
        if attempt and attempt.judgement:
            hypothesis.target(attempt.judgement.pressure())

    # Hypothesis keeps a cache, which would otherwise land in the user's folder.
    with tempfile.TemporaryDirectory() as home, contextlib.suppress(_OverError):
        set_hypothesis_home_dir(home)
        press()
    set_hypothesis_home_dir(None)
    if errors:
        raise errors[0]
