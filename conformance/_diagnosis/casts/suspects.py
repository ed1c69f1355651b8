"""The bugs that may explain a cast's wrong values: those of its stages, and the dialects that it does not have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from conformance._core.bug import Bug
from conformance._core.causes import cause
from conformance._core.numbers import quietly
from conformance._core.operation import Operation
from conformance._diagnosis.casts.inference import Inference, choice_text
from conformance._stages.cast.stage import Cast
from conformance._stages.cast.trial import ANY, Choices, Comparison, Trial

_FREEDOMS = (
    ("signed_zero", None, "A zero result does not have the sign that the subject declares."),
    ("zero_block_scale", None, "An all-zero block's scale is not byte {}, as declared."),
    ("exact", False, "The result is lawful, but it is not the reference's, as exact=True demands."),
)


def family(slug: str) -> str:
    """A bug that zeroes values is called a dropped tail where it is confined to one."""
    return "zeroed" if slug == "tail-dropped" else slug


@dataclass(frozen=True)
class Suspects:
    """For a subject with these choices. `slugs`, if given, are the only causes wanted."""

    operation: Operation
    stage: Cast
    inference: Inference
    choices: Choices
    slugs: Sequence[str] | None = None

    def model(self, trial: Trial, bugs: Sequence[Bug]) -> Comparison:
        return self.stage.model(trial, self.choices, bugs)

    def named(self, slugs: Sequence[str]) -> "Suspects":
        return replace(self, slugs=[family(slug) for slug in slugs])

    @quietly
    def __call__(self, trial: Trial, comparison: Comparison) -> list[Bug]:
        bugs = [
            *self._other_dialects(trial),
            *(bug for stage in self.operation.stages for bug in stage.bugs()),
            *self.stage.observed_bugs(trial, comparison, self.choices, self.inference.declared),
        ]
        wanted = (bug for bug in bugs if self.slugs is None or family(bug.cause.slug) in self.slugs)
        return [bug for bug in wanted if bug.local or not trial.is_sample]

    def strict(self, trial: Trial, comparison: Comparison) -> list[Bug]:
        """Without those that would take almost any result."""
        return [bug for bug in self(trial, comparison) if bug.domain or not bug.loose]

    def scrambling(self, trial: Trial, comparison: Comparison) -> list[Bug]:
        """Those that take values in any places."""
        return [bug for bug in self(trial, comparison) if bug.loose and not (bug.local or bug.domain)]

    def _other_dialects(self, trial: Trial) -> Iterator[Bug]:
        choices, scaling = self.choices, self.stage.scaling
        answers = [
            answer for name, group in self.inference.questions.items() if name != "threshold" for answer in group
        ]
        for answer in (*answers, {"rounding": "nearest_even"}):
            ((name, value),) = answer.items()
            if value != (usual := getattr(choices, name)):
                source = "it declares" if name in self.inference.declared else "its other results have"
                summary = f"These results have {name}={choice_text(value)}, and {source} {name}={choice_text(usual)}."
                yield Bug(cause("dialect-differs", summary), choices=answer, answer=answer, fitted=True)
        is_ordered = trial.narrows and choices.element_step != ANY
        for order, preset in scaling.presets(False).items() if is_ordered else ():
            usual = ", ".join(scaling.described(choices, narrows=True).values())
            found = cause("dialect-differs", f"These results follow the {order} order, not {usual}.")
            yield Bug(found, choices={**preset, "zero_block_scale": None}, answer=preset)
        if steps := {
            name: ANY for name in ("scale_step", "element_step", "product_step") if getattr(choices, name) != ANY
        }:
            summary = "The results are lawful, but their float32 steps are not in the order that it declares."
            yield Bug(cause("dialect-differs", summary), choices=steps, fitted=True)
        for name, freedom, summary in _FREEDOMS:
            if (usual := getattr(choices, name)) is not freedom:
                yield Bug(cause("dialect-differs", summary.format(usual)), choices={name: freedom})
