"""Makes a plan: records a call with symbols for its sizes, checks that against the witness, and compiles it."""

import time

import torch

from fusee import _native
from fusee._core.internals import symbolic_config
from fusee._core.options import Options
from fusee._direct.argument_symbols import ArgumentSymbols
from fusee._direct.arguments import Arguments, Ones
from fusee._direct.effects import Abandon
from fusee._direct.formula import FROM_DATA
from fusee._direct.model_recording import ModelCall, ModelRecording, is_computed, summary_of
from fusee._direct.plan import Plan
from fusee._direct.witness import Witness
from fusee._native import first_mismatch


def make_plan(
    witness: Witness, arguments: Arguments, options: Options, ones: Ones
) -> tuple[Plan, dict[str, torch.Tensor]]:
    """Also gives the weights that the snapshot does not lead to, under new names. Raises Abandon if it cannot."""
    symbols, paths, start = ArgumentSymbols(arguments.leaves, ones), witness.snapshot.paths, time.perf_counter()
    values = [*symbols.values, *(leaf.value for leaf in arguments.leaves if isinstance(leaf.value, torch.Tensor))]
    leaves, count = symbols.leaves(), len(values)
    model = ModelCall(witness.followed, arguments.tree, leaves, count, count, symbols.flat(), witness.snapshot)
    try:
        with symbolic_config.patch(backed_size_oblivious=ones is not Ones.APART):
            recording = ModelRecording(model, values, symbols.mode, options=options)  # type: ignore[arg-type]
        _native.log(f"recorded in {1000 * (time.perf_counter() - start):.1f} ms")
        outcome = recording.outcome
        listing = recording.transcript.finish(outcome, paths, symbols.formula)
        if mismatch := first_mismatch(listing, witness.listing, symbols.values):
            raise Abandon(f"its trace does not do what eager does: {mismatch}", is_about_sizes=True)
        build = recording.build(symbols.batch)
    except _native.NeedsExample:
        raise Abandon("it writes to an argument whose elements share addresses") from None
    except _native.Unsupported as reason:
        raise Abandon(str(reason), is_about_sizes=True) from reason
    except RuntimeError as error:
        if not symbols.sizes:
            raise
        raise Abandon(f"it cannot be compiled for sizes that vary: {summary_of(error)}", True) from error

    weights = {paths.get(id(x), f"tensor {i} of unknown origin"): x for i, x in enumerate(recording.arguments[count:])}
    outputs = [FROM_DATA if is_computed(x) else symbols.formula(x) for x in outcome.leaves]
    plan = Plan(
        arguments=arguments.tree,
        leaves=leaves,
        places=symbols.places,
        expected=symbols.expected,
        margins=symbols.margins(),
        takes_held=witness.takes_held,
        read_attributes=witness.read_attributes,
        batch_dims=symbols.batch_dims(),
        weights=list(weights),
        may_catch=witness.may_catch,
        listing=listing,
        varying=arguments.varying,
        build=build,
        problem=f"cannot compile {'; '.join(recording.missing.values())}" if recording.missing else None,
        results=outcome.tree,
        changed=outcome.changed,
        outputs=None if all(map(is_computed, outcome.leaves)) else outputs,
    )
    return plan, {path: weight for path, weight in weights.items() if id(weight) not in paths}
