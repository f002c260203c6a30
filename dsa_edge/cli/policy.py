"""`policy`: a dry run of a request policy."""

from pathlib import Path

import click

from dsa_edge.bundle.manifest import MODES
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import budget_words, print_json, print_table
from dsa_edge.cli.options import PATH, FiniteRange, as_json
from dsa_edge.errors import require
from dsa_edge.files import REQUEST_POLICIES, shipped_names
from dsa_edge.runtime.options import SamplingOptions
from dsa_edge.runtime.prompts import Prompts


@click.command(epilog=f"POLICY is a YAML file, or one of: {', '.join(shipped_names(REQUEST_POLICIES))}.")
@click.argument("bundle", type=PATH)
@click.argument("policy")
@click.argument("prompts", nargs=-1, required=True)
@click.option("--temperature", type=FiniteRange(min=0), help="The request's.  [default: the bundle's, or else 0]")
@click.option("--mode", type=click.Choice(MODES), help="The server's.  [default: the bundle's]")
@as_json
def policy(
    bundle: Path, policy: str, prompts: tuple[str, ...], temperature: float | None, mode: str | None, as_json: bool
) -> None:
    """Show which rule of POLICY a prompt would meet, and why. Several PROMPTS are a conversation's turns."""
    require("serve", "policy", "fastapi", "re2", "wordllama")
    from dsa_edge.serve.protocol.requests import SparsityParams
    from dsa_edge.serve.request_policy.policy import RequestFeatures
    from dsa_edge.serve.request_policy.selection import SparsitySelector

    opened = open_bundle(bundle)
    reader = Prompts(opened, opened.manifest.architecture.max_context)
    turns = [{"role": role, "content": text} for one in prompts for role, text in (("user", one), ("assistant", ""))]
    tokens = reader.encode(turns[:-1]) if reader.tokenizer.has_template else reader.encode("\n".join(prompts), True)
    selector = SparsitySelector(opened, reader.tokenizer, SparsityParams(mode=mode), policy)
    sampling = SamplingOptions.model_validate({"temperature": temperature}).with_defaults(opened.manifest.sampling)
    asked = RequestFeatures([[one] for one in prompts], len(tokens), sampling.temperature)
    selection, verdict = selector.select(SparsityParams(), asked)
    sparsity = selection.sparsity
    rule, floor = verdict.rule and verdict.rule.name, min(sparsity.rate, *(rung.rate for rung in selection.rungs or ()))
    floor = 1.0 if sparsity.rate == 1 else floor
    profile = sparsity.profile and sparsity.profile.name
    priority = verdict.priority_for(None)
    if as_json:
        settings = {"rate": sparsity.rate, "lowest_rate": floor, "attention_budget": sparsity.attention_budget}
        settings["priority"] = priority
        checks = [check._asdict() for check in verdict.checks]
        print_json({"rule": rule, "turns_ago": verdict.turns_ago, **settings, "profile": profile, "checks": checks})
        return
    print_table(
        [(name, "met" if met else "not met", why) for name, met, why in verdict.checks], ("Rule", "", "Because")
    )
    held = f", held by the cooldown from {verdict.turns_ago} turns ago" if verdict.turns_ago else ""
    click.echo(f"\n{f'The rule {rule} decides' if rule else 'No rule decides'}{held}. The priority is {priority}.")
    limit = f"a governor may not go under {floor:g}"
    if floor < (usual := opened.manifest.modes["aggressive"].rate):
        limit = f"a governor may lower it to its own rate_floor, which is `aggressive` ({usual:g}) by default"
    click.echo(
        f"The rate is {sparsity.rate:g}, and {limit}. Attention reads "
        f"{budget_words(sparsity)}{f', and the profile is {profile}' if profile else ''}."
    )
