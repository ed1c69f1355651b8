"""Holds `@triton.autotune` to one configuration, and times none. A finding's script has a copy of this file."""

import contextlib
import copy
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

# Triton's own tuner passes over a configuration that raises one of these.
_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
_DEFAULTS = {"num_ctas": 1}


class Pin:
    """`kernel` runs with `config` wherever it can. Otherwise a kernel takes the first that is kept and fits."""

    def __init__(self, kernel: str = "", config: str = "") -> None:
        self._wanted = kernel, config
        self.was_used = not kernel
        self.excuse = "pruned"
        # For each launch: the kernel, its configurations, those that were kept, and the one that ran.
        self.launches: list[tuple[str, tuple[str, ...], tuple[str, ...], str]] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        module = sys.modules.get("triton.runtime.autotuner")
        if module is None:
            yield
            return
        run = module.Autotuner.run
        # A subclass with a search of its own still times through `_bench`.
        with mock.patch.multiple(
            module.Autotuner, run=lambda *args, **kwargs: self._run(run, args, kwargs), _bench=lambda *_, **__: [0] * 3
        ):
            yield

    def _run(self, run: Any, arguments: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner, *args = arguments
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        kernel, tuner.nargs = tuner.base_fn.__name__, dict(zip(tuner.arg_names, args, strict=False))
        kept = _by_label(tuner.prune_configs(kwargs))
        order = sorted(kept, key=lambda label: (kernel, label) != self._wanted)
        for label in order:
            alone, is_wanted = copy.copy(tuner), (kernel, label) == self._wanted
            alone.configs, tuner.best_config, fits = [kept[label]], kept[label], True
            try:
                return run(alone, *args, **kwargs)
            except Exception as error:
                fits = not _is_unfit(error)
                if is_wanted and not fits:
                    self.excuse = "unfit"
                if fits or label == order[-1]:
                    raise
            finally:
                if fits:
                    self.was_used |= is_wanted
                    self.launches.append((kernel, tuple(_by_label(tuner.configs)), tuple(kept), label))
        raise ValueError(f"every configuration of {kernel} was pruned")


def _by_label(configs: list[Any]) -> dict[str, Any]:
    by_label: dict[str, Any] = {}
    for config in configs:
        settings = [(name, value) for name, value in config.all_kwargs().items() if _DEFAULTS.get(name, ()) != value]
        label = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in settings)
        while by_label.setdefault(label, config) != config:
            # They differ only in their hooks.
            label += "'"
    return by_label


def _is_unfit(error: Exception) -> bool:
    if type(error).__name__ == "InterpreterError":
        return "_static_assert\n" in "".join(traceback.format_exception(error))
    return type(error).__name__ in _UNFIT
