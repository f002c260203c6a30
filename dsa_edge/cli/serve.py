"""`serve`, and `policy`, which is a dry run of its request policy."""

from pathlib import Path
from typing import Any

import click

from dsa_edge.bundle.manifest import MODES
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import budget_words, notes_in_background, print_json, print_table
from dsa_edge.cli.options import (
    PATH,
    FiniteRange,
    adapter_option,
    as_json,
    context_option,
    embedder_option,
    model_options,
    overflow_option,
    power_options,
    speculate_option,
    together,
    with_names,
)
from dsa_edge.deploy.service import check_gpu
from dsa_edge.errors import require
from dsa_edge.files import REQUEST_POLICIES, shipped_names
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.options import SamplingOptions, without_nulls
from dsa_edge.runtime.prompts import Prompts

_SAMPLING = {
    "temperature": FiniteRange(min=0),
    "top_k": click.IntRange(min=-1),
    "top_p": FiniteRange(0, 1),
    "min_p": FiniteRange(0, 1),
    "seed": click.INT,
    "repetition_penalty": FiniteRange(0.1, 10),
    "presence_penalty": FiniteRange(-2, 2),
    "frequency_penalty": FiniteRange(-2, 2),
}
_sampling_defaults = together(
    *(
        click.option(f"--{name.replace('_', '-')}", type=kind, help="For a request that gives none.")
        for name, kind in _SAMPLING.items()
    )
)


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--host", default="127.0.0.1", help="Any but loopback needs --api-key or --no-api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", envvar="DSA_EDGE_API_KEY", show_envvar=True, help="That clients must send.")
@click.option("--no-api-key", is_flag=True, help="Serve the network without a key.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Another name that clients without a key may use.")
@click.option("--name", help="The model's name in the API.  [default: the checkpoint's]")
@click.option("--queue", type=click.IntRange(0, 1024), default=16, help="Requests that may wait.")
@click.option(
    "--conversations", type=int, help="Prompts that stay cached.  [default: 2 if they fit; at least --parallel]"
)
@click.option("--parallel", type=int, default=1, help="Answers that are written at once, up to 8. It changes rounding.")
@click.option("--drain", "drain_s", type=FiniteRange(0, 3600), default=20.0, help="Seconds to finish in, on SIGTERM.")
@click.option(
    "--prepare-timeout",
    "prepare_s",
    type=FiniteRange(0.1, 20),
    help="Seconds for a request's template, tokens and schema.  [default: 2; more for a context past 32,768]",
)
@context_option
@overflow_option
@embedder_option
@click.option(
    "--policy",
    metavar="NAME|FILE",
    help=with_names("Rules that set each request's sparsity. SIGHUP reloads them.", shipped_names(REQUEST_POLICIES)),
)
@click.option(
    "--image-detail",
    type=click.Choice(["auto", "low"]),
    default="auto",
    help="For images whose client gives no detail, or auto. low sees an image in one piece, which is far faster.",
)
@click.option(
    "--on-drift",
    type=click.Choice(["warn", "step"]),
    default="warn",
    help="step runs later requests a rung higher, so one client's text can change another's answer.",
)
@_sampling_defaults
@model_options
@adapter_option
@click.option("--adapter-pool", type=int, help="Adapters that stay loaded.  [default: 2; at least --parallel]")
@speculate_option
@power_options
def serve(
    bundle: Path, power: str | None, power_log: Path | None, allow_mode_switch: bool, cache: str | None, **options: Any
) -> None:
    """Serve BUNDLE with OpenAI's API, until SIGTERM or Ctrl-C.

    A request's sampling settings come before those given here, and these before the bundle's. With none, it is greedy.
    """
    require("serve", "serve", "fastapi", "uvicorn", "prometheus_client", "re2", "wordllama", "wsproto")
    from dsa_edge.serve.daemon import Daemon, ServerSettings

    check_gpu(options["backend"])
    sampling = without_nulls({name: options.pop(name) for name in _SAMPLING})
    settings = ServerSettings(**options, sampling=sampling, power=PowerSettings.of(power, power_log, allow_mode_switch))
    daemon = Daemon(open_bundle(bundle, cache), settings)
    daemon.take_signals()
    with notes_in_background():
        daemon.run()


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
    rule = verdict.rule and verdict.rule.name
    floor = 1.0 if sparsity.rate == 1 else min([sparsity.rate, *(rung.rate for rung in selection.rungs or ())])
    profile = sparsity.profile and sparsity.profile.name
    adapter = selection.adapter.name if selection.adapter else None
    priority = verdict.priority_for(None)
    if as_json:
        settings = {"rate": sparsity.rate, "lowest_rate": floor, "attention_budget": sparsity.attention_budget}
        settings["priority"] = priority
        chosen = {**settings, "profile": profile, "adapter": adapter}
        checks = [check._asdict() for check in verdict.checks]
        print_json({"rule": rule, "turns_ago": verdict.turns_ago, **chosen, "checks": checks})
        return
    print_table(
        [(name, "met" if met else "not met", why) for name, met, why in verdict.checks], ("Rule", "", "Because")
    )
    held = f", held by the cooldown from {verdict.turns_ago} turns ago" if verdict.turns_ago else ""
    decider = f"The rule {rule}" if rule else "No rule"
    click.echo(f"\n{decider} decides{held}. The priority is {priority}.")
    limit = f"a governor may not go under {floor:g}"
    usual = opened.manifest.modes["aggressive"].rate
    if floor < usual:
        limit = f"a governor may lower it to its own rate_floor, which is `aggressive` ({usual:g}) by default"
    keys = budget_words(sparsity) + (f", and the profile is {profile}" if profile else "")
    keys += f". The adapter is {adapter}" if adapter else ""
    click.echo(f"The rate is {sparsity.rate:g}, and {limit}. Attention reads {keys}.")
