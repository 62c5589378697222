"""The commands that check a machine and its cards."""

import sys
from typing import Annotated

from typer import Option, Typer

from gpusched_cli.options import NO, Address, Json, connected_or_private
from gpusched_cli.terminal import say, say_json

commands = Typer()


@commands.command()
def doctor(address: Address = None, json: Json = False) -> None:
    """Check the driver, the compilers, the daemon and each card. Exits with 3 if one fails."""
    from gpusched_cli.doctor import examine

    findings = []
    for finding in examine(address):
        findings.append(finding)
        if not json:
            say(str(finding))
    if json:
        say_json(findings)
    sys.exit(NO if any(finding.grade == "FAIL" for finding in findings) else 0)


@commands.command()
def burn(
    seconds: Annotated[float, Option(help="For how long, about.", min=0)] = 60,
    device: Annotated[list[int] | None, Option(help="Only this one.", min=0)] = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Test each card's memory and arithmetic under load. Exits with 3 unless all pass."""
    from gpusched_cli.burning import burn_all

    with connected_or_private(address) as client:
        outcomes = burn_all(client, device, seconds)
    say_json(outcomes) if json else say("\n".join(map(str, outcomes)))
    sys.exit(0 if all(outcome.grade == "passed" for outcome in outcomes) else NO)
