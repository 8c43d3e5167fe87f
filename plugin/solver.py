"""`lyapcert-solver`: the command line that VNN-LIB 2.0 prescribes for solvers."""

from contextlib import suppress
from importlib.metadata import version

import click

from lyapcert.console import CommandGroup, diverted_stdout
from lyapcert.core.errors import InputError, OutOfTime

_CAPABILITIES = {
    # The analysis is over the reals, so by the standard it may claim no floating-point type.
    "--onnx-element-types": ["real"],
    "--vnnlib-versions": ["1.0", "2.0"],
    "--hidden-node-theories": ["NH"],
    "--multiple-input-output-theories": ["SIO", "MIO"],
    "--multiple-network-theories": ["SNET"],
    "--multiple-node-comparison-theories": ["SNC", "MNC"],
    "--arithmetic-complexity-theories": ["BND", "OUTC", "LIN"],
    "--optimised-disjunctive-reasoning": ["false"],
    "--serialise-assignments": ["false"],
}
_OF_THE_IMPORTER = ("--onnx-opset-versions", "--onnx-operators")


@click.group(
    "lyapcert-solver", cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(version("lyapcert"), "--version", message="%(version)s")
@click.version_option("lyapcert", "--name", message="%(version)s", help="Show the name and exit.")
def main() -> None:
    """Answer VNN-LIB queries. The exit status is 0 for any answer, and 2 for an error."""


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("capability", type=click.Choice([*_OF_THE_IMPORTER, *_CAPABILITIES]))
def supports(capability: str) -> None:
    """Print what the solver supports of one CAPABILITY."""
    answers = dict(_CAPABILITIES)
    if capability in _OF_THE_IMPORTER:
        from onnx.defs import onnx_opset_version

        from lyapcert.adapters.onnx.operators import OPERATORS
        from lyapcert.adapters.onnx.reader import OLDEST_OPSET

        answers["--onnx-opset-versions"] = [str(OLDEST_OPSET), str(onnx_opset_version())]
        answers["--onnx-operators"] = sorted(OPERATORS)
    click.echo("\n".join(answers[capability]))


@main.command()
@click.argument("query")
@click.option("--network", "networks", multiple=True, metavar="NAME=FILE", help="The ONNX model.")
@click.option("--timeout", type=float, metavar="SECONDS")
def verify(query: str, networks: tuple[str, ...], timeout: float | None) -> None:
    """Print unsat, sat with an assignment, timed-out or unknown."""
    from lyapcert.adapters.networks import load_for_property
    from lyapcert.adapters.vnnlib import assignment_text, read_property
    from lyapcert.analyses.satisfiability import solve
    from lyapcert.session import session

    found = None
    with diverted_stdout(), session(timeout) as budget, suppress(OutOfTime):
        asked = read_property(query)
        name, _, path = networks[0].partition("=") if len(networks) == 1 else ("", "", "")
        if not path or asked.network not in (name, None):
            raise InputError(f"Give exactly one model, as --network {asked.network or 'N'}=FILE.")
        for variable in (*asked.inputs, *asked.outputs):
            if variable.element_type != "real":
                raise InputError(
                    f"{query}: {variable.name} is {variable.element_type}, and the analysis is "
                    "over the reals. Declare it as real, or use `lyapcert vnnlib`."
                )
        found = solve(load_for_property(path, asked), asked, budget)
    if found is None:
        click.echo("timed-out")
        return
    click.echo("timed-out" if found.answer == "timeout" else found.answer)
    if found.reason:
        click.echo(found.summary, err=True)
    if witness := found.counterexample:
        click.echo(assignment_text(asked, witness.x, witness.y), nl=False)
