"""The worker's side of each request: load a target, call a subject, run a chunk of a sweep."""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import platform
import resource
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance._core.case import NO_POISON, Argument, Call, DType, Operand, Poison
from conformance._core.errors import InputError
from conformance._core.variants import Tuning, Variant
from conformance._stages.formula.evaluation import Evaluation, Request, evaluate
from conformance._subject import Registration
from conformance._worker import launches
from conformance._worker.allocations import GuardedAllocations, poisoned_allocator
from conformance._worker.arrays import Adapted
from conformance._worker.copies import TooLargeError, in_copies
from conformance._worker.interpreter import Interpretation, InterpreterLimitError, is_interpreting
from conformance._worker.loading import load_target
from conformance._worker.messages import Listed, Listing, Reply, Sweep
from conformance._worker.operands import BareOperand, GuardedOperand, KeptResult, NoRoomError
from conformance._worker.refusals import is_refusal
from conformance._worker.targets import Target
from conformance._worker.tensors import to_outputs
from conformance._worker.tuning import Pin

_PACKAGES = ("torch", "triton", "numpy", "ml_dtypes", "hypothesis")
# Beyond what the target takes to load.
_HOST_BYTES_A_WORKER, _GPU_BYTES_A_WORKER = 2**31, 2**32


class Session:
    def __init__(self, gpu: int = 0, threads: int | None = None) -> None:
        self._gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        self._gpu = gpu % max(self._gpus, 1)
        if not self._gpus:
            os.environ.setdefault("TRITON_INTERPRET", "1")
        elif self._gpu:
            torch.cuda.set_device(self._gpu)
        # JAX would take most of a GPU that other workers share.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if threads:
            torch.set_num_threads(threads)
        self._subjects: dict[str, tuple[Callable[..., Any], str]] = {}
        self._adapted: dict[str, Adapted] = {}
        self._variants: dict[str, Mapping[str, Mapping[str, Any]]] = {}
        self._loaded: dict[str, list[Registration]] = {}
        self._definitions: dict[str, Any] = {}
        self._unguarded: set[str] = set()
        self._last: dict[str, KeptResult] = {}
        self._checks_triton = False

    def load(self, target: Target) -> Listing:
        settings, imported = _triton_settings(), set(sys.modules)
        self._subjects.clear()
        self._adapted.clear()
        self._checks_triton = target.is_triton
        seen: Counter[str] = Counter()
        listed = []
        # Only a debugged run loads several targets in one process, and a module's code runs only once.
        if target.location not in self._loaded:
            self._loaded[target.location] = load_target(target)
        for entry in self._loaded[target.location]:
            declared = name = entry.subject.name
            occurrence = seen[declared]
            seen[declared] += 1
            while name in self._subjects:
                name = f"{declared}#{occurrence + 1}" if name == declared else f"{name}#"
            device, function = self._device(entry.subject.device), entry.instrumented
            if entry.subject.arrays != "torch":
                device = None
                if adapted := _adapt(entry):
                    self._adapted[name], device, function = adapted, "cpu", adapted.function
            self._subjects[name], self._variants[name] = (function, device or "cpu"), entry.variants
            self._definitions[name] = entry.subject.definition
            version = _version(entry.subject.library) if entry.subject.library else None
            listed.append(Listed(replace(entry.subject, name=name), declared, occurrence, device, version))
        packages = (*_PACKAGES, *(each.subject.arrays for each in listed))
        environment = {
            "python": platform.python_version(),
            "platform": platform.platform(),
            "packages": {name: version for name in packages if (version := _version(name))},
            "devices": [torch.cuda.get_device_name(index) for index in range(self._gpus)],
        }
        # A target that configures Triton before importing it must go on doing both itself.
        preload = self._preloadable(target, imported) if settings == _triton_settings() else ()
        return Listing(tuple(listed), environment, preload, self._room())

    def _room(self) -> int:
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (own + _HOST_BYTES_A_WORKER)
        if self._gpus:
            room = min(room, torch.cuda.get_device_properties(self._gpu).total_memory // _GPU_BYTES_A_WORKER)
        return int(room)

    def _preloadable(self, target: Target, imported: set[str]) -> tuple[str, ...]:
        """The slow imports that a fork may follow. With a GPU, only what is known not to touch it."""
        names = [name for name in ("triton", *(() if self._gpus else ("torch._dynamo",))) if name in sys.modules]
        # An adapter checks its library as it is, while a user's file may patch one before it imports another.
        if not self._gpus and target.location.startswith("conformance.adapters."):
            files = {name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in sys.modules.items()}
            installed = (name for name, file in files.items() if "-packages" in file and name not in imported)
            names += [name for name in installed if not name.startswith("conformance")]
        return tuple(names)

    def _device(self, wanted: str | None) -> str | None:
        if wanted == "cpu" or (wanted is None and not self._gpus):
            return "cpu"
        index = int(wanted.partition(":")[2] or self._gpu) if wanted else self._gpu
        return f"cuda:{index}" if index < self._gpus else None

    def call(self, name: str, call: Call, views: Mapping[str, str], poison: Poison) -> Reply:
        had = is_interpreting(), "triton" in sys.modules
        reply = self._attempt(
            name, lambda function, device: self._call(name, function, device, call, views, poison), call.variant
        )
        if had != (is_interpreting(), "triton" in sys.modules):
            # The call itself imported Triton, so it met the interpreter and the tuner as they are.
            return self.call(name, call, views, poison)
        holds_much = "far" in views.values() or call.launch or call.growth
        if holds_much and self._subjects[name][1] != "cpu" and reply.kind != "crash" and not reply.spoilt:
            torch.cuda.empty_cache()
        return reply

    def prepare(self, name: str) -> None:
        """Make the GPU's context, and set Triton up if the target uses it."""
        if (device := self._subjects[name][1]) != "cpu":
            torch.full((1,), 0, dtype=torch.uint8, device=device).cpu()
            if triton := sys.modules.get("triton"):
                triton.runtime.driver.active.get_current_target()
                triton.runtime.cache.triton_key()

    def unguard(self, name: str) -> None:
        self._unguarded.add(name)

    def evaluate(self, name: str, request: Request) -> Evaluation:
        return evaluate(self._definitions[name].reference, request)

    def sweep(self, name: str, sweep: Sweep, chunk: int, variant: Variant) -> Reply:
        module, _, attribute = sweep.function.partition(":")
        run = getattr(importlib.import_module(module), attribute)

        def action(function: Callable[..., Any], device: str) -> Reply:
            compared, suspects = run(function, device, sweep.params, chunk)
            return Reply("returned", compared=int(compared), suspects=tuple(suspects))

        return self._attempt(name, action, variant)

    def _attempt(self, name: str, action: Callable[[Callable[..., Any], str], Reply], variant: Variant) -> Reply:
        """A keyword for which the variant has no value takes its first."""
        (function, device), values, labels = self._subjects[name], self._variants[name], dict(variant.keywords)
        if any(label not in values.get(keyword, ()) for keyword, label in labels.items()):
            return Reply("unsupported", message=f"it has no variant {variant}")
        chosen = {keyword: each[labels.get(keyword, next(iter(each)))] for keyword, each in values.items()}
        pin = Pin(variant.kernel, variant.config)
        with pin.held():
            reply = self._perform(name, action, functools.partial(function, **chosen) if chosen else function, device)
        if not pin.was_used and reply.kind in ("returned", "exception"):
            return Reply("unsupported", message=pin.excuse)
        return replace(reply, tunings=tuple(Tuning(*launch) for launch in dict.fromkeys(pin.launches)))

    def _perform(
        self, name: str, action: Callable[[Callable[..., Any], str], Reply], function: Callable[..., Any], device: str
    ) -> Reply:
        interpretation = Interpretation()
        try:
            on_device = contextlib.nullcontext() if device == "cpu" else torch.cuda.device(device)
            with on_device, interpretation.running(as_it_is=self._checks_triton):
                reply = action(function, device)
        except InterpreterLimitError as error:
            return Reply("unsupported", message=_first_line(error))
        except launches.CaptureError as error:
            return Reply("unsupported", message=_first_line(error), spoilt=error.graph is not None)
        except (NoRoomError, TooLargeError) as error:
            return Reply("skipped", message=str(error))
        except (Exception, SystemExit) as error:
            if is_refusal(error):
                return Reply("unsupported", message=_first_line(error) or "it raised NotImplementedError")
            message = f"{type(error).__name__}: {_first_line(error)}".removesuffix(": ")
            log = _traceback(error)
            if not _usable(device):
                return Reply("crash", message=f"left the GPU unusable ({message})", log=log)
            reply = Reply("exception", message=message, log=log)
        ran_on, notes = self._ran_on(device, interpretation.launched), tuple(interpretation.notes)
        if adapted := self._adapted.get(name):
            ran_on, notes = {"kind": "gpu", "name": adapted.gpu} if adapted.gpu else ran_on, (*notes, adapted.note)
        return replace(reply, ran_on=ran_on, notes=notes)

    def _call(
        self, name: str, function: Callable[..., Any], device: str, call: Call, views: Mapping[str, str], poison: Poison
    ) -> Reply:
        placed: dict[str, GuardedOperand | BareOperand] = {}
        for operand in call.operands:
            view = views.get(operand.name) if operand.viewable else None
            if view == "far" or poison == NO_POISON:
                placed[operand.name] = BareOperand(operand, view, device)
            else:
                placed[operand.name] = GuardedOperand(operand, view, device, poison.guard)

        def realise(argument: Argument) -> object:
            if isinstance(argument, Operand):
                return placed[argument.name].tensor
            return getattr(torch, argument.name) if isinstance(argument, DType) else argument

        args = [realise(argument) for argument in call.args]
        kwargs = {keyword: realise(argument) for keyword, argument in call.kwargs.items()}
        if call.growth:
            if device == "cpu":
                raise TooLargeError("it needs a GPU")
            function = in_copies(function, call.growth)
        allocations = GuardedAllocations(device, poison)
        with contextlib.ExitStack() as stack:
            is_poisoned, is_far = poison != NO_POISON and not (call.launch or call.growth), "far" in views.values()
            # A copy of a far view with the same strides would be gigabytes to poison.
            if is_poisoned and not is_far:
                stack.enter_context(poisoned_allocator(device, poison.fill))
            if is_poisoned and name not in self._unguarded:
                stack.enter_context(allocations)
            if call.launch:
                tensors = [operand.tensor for operand in placed.values()]
                result = getattr(launches, call.launch)(lambda: function(*args, **kwargs), tensors)
            else:
                result = function(*args, **kwargs)
        if device != "cpu":
            torch.cuda.synchronize(device)
        try:
            outputs = to_outputs(result)
        except TypeError as error:
            return Reply("wrong-return", message=str(error))
        damage = {operand.name: operand.damage() for operand in placed.values()}
        changed = tuple(each.name for each in call.operands if damage[each.name][0] and not each.writable)
        overrun = (*(operand for operand, (_, outside) in damage.items() if outside), *allocations.overrun())
        overwrote = name in self._last and self._last[name].has_changed() and not overrun
        self._last = {} if is_far or call.launch else {name: KeptResult(result, outputs)}
        return Reply("returned", outputs, changed=changed, overrun=overrun, overwrote=overwrote)

    def _ran_on(self, device: str, interpreted: bool) -> dict[str, str]:
        if interpreted:
            return {"kind": "interpreter", "name": "Triton's interpreter"}
        if device == "cpu":
            return {"kind": "cpu", "name": f"CPU ({platform.machine()})"}
        return {"kind": "gpu", "name": torch.cuda.get_device_name(device)}


def _adapt(entry: Registration) -> Adapted | None:
    try:
        library = importlib.import_module(f"conformance._worker.arrays.{entry.subject.arrays}")
    except ImportError as error:
        raise InputError(f"{entry.subject.name} takes {entry.subject.arrays}'s arrays: {error}") from error
    adapted: Adapted | None = library.adapt(entry.instrumented, entry.subject.device)
    return adapted


def _usable(device: str) -> bool:
    """False after a CUDA fault, which lasts as long as the process."""
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def _traceback(error: BaseException) -> str:
    """From the subject's own frame on."""
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None and frame.tb_frame.f_code.co_filename == __file__:
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame))


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")[:300]


def _triton_settings() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(("TRITON_", "TORCH")))
    # Importing torch._dynamo sets a cache folder by itself.
    return {name: os.environ[name] for name in names if name != "TORCHINDUCTOR_CACHE_DIR"}


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return getattr(sys.modules.get(distribution.replace("-", "_")), "__version__", None)
