"""Judges a recording against llama.cpp's, phase by phase, and prints the table."""

from dataclasses import replace

from benchmarks.accuracy.compare import SPREAD_LIMIT, WORST_LIMIT, Comparison, compare
from benchmarks.accuracy.recording import Recording, reference_path
from benchmarks.pack.spec import PackSpec


def run_name(spec: PackSpec) -> str:
    return spec.pack if spec.zero_experts is None else f"{spec.pack}-control"


def load_reference(spec: PackSpec) -> Recording:
    reference = Recording.load(reference_path(spec.pack))
    if reference.spec != replace(spec, zero_experts=None):
        raise ValueError(f"{reference_path(spec.pack)} was recorded on another pack: {reference.spec}")
    return reference


def judge(ours: Recording) -> bool:
    """Whether every phase matches; or, for a control, whether every phase shows the missing experts."""
    reference, zeroed = load_reference(ours.spec), ours.spec.zero_experts
    print(
        f"\n{run_name(ours.spec)}"
        + ("" if zeroed is None else f": layer {zeroed}'s experts are zero, so it must differ")
    )
    print(f"  {'phase':16}{'positions':>9}{'wrong top-1':>13}{'spread / limit':>17}{'worst / limit':>16}")
    outcomes = []
    for phase, steps in ours.answers.items():
        try:
            result = compare(steps, reference.answers.get(phase, []))
        except ValueError as error:
            good, row = False, f"FAILED: {error}"
        else:
            good, word = _outcome(result, control=zeroed is not None)
            row = (
                f"{result.positions:9}{result.wrong_winners:13}{result.spread:9.4f} / {SPREAD_LIMIT:.3f}"
                f"{result.worst:9.3f} / {WORST_LIMIT:.2f}  {word}"
            )
        print(f"  {phase:16}{row}", flush=True)
        outcomes.append(good)
    return bool(outcomes) and all(outcomes)


def _outcome(result: Comparison, control: bool) -> tuple[bool, str]:
    if not control:
        return result.passed, "matches" if result.passed else "FAILED"
    if result.wrong_winners:  # a control still walks; one that does not says nothing about the check's sharpness
        return False, "FAILED: does not walk"
    seen = result.spread > SPREAD_LIMIT
    return seen, "differs, as it must" if seen else "FAILED: not noticed"
