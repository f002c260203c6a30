"""The governor on a simulated board whose model checks drafts."""

import json
from dataclasses import replace
from functools import cache

import pytest

from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.export.preview import preview
from dsa_edge.export.recipe import load_recipe
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.simulation import governed, outcome, run, set_up


@cache
def rates_in(mode):
    return preview(SHAPES["smollm2-1.7b"], load_recipe(), tuned=True).rates(mode, 256)


@cache
def simulated(policy, board, mode, tokens_per_step):
    rates = rates_in(mode)
    plan, world, _ = set_up(load_policy(policy), find_board(board), rates)
    world = replace(world, tokens_per_step=tokens_per_step)
    return outcome("", run(world, governed(plan), rates.asked), world)


@pytest.mark.parametrize("tokens_per_step", [2.7, 6])
@pytest.mark.parametrize("mode", ["dense", "adaptive"])
@pytest.mark.parametrize(("board", "watts"), [("orin-nano-8", 15), ("agx-orin-64", 25)])
def test_a_cap_holds_while_drafts_do(board, watts, mode, tokens_per_step):
    plain, drafted = (simulated(f"cap:watts={watts},rate_floor=1", board, mode, n) for n in (1, tokens_per_step))
    assert drafted.worst_watts <= 1.01 * watts and drafted.tokens_per_s > plain.tokens_per_s


def test_activation_lowers_the_clock_when_a_token_reads_little_though_its_rows_are_dense():
    plain, drafted = (simulated("activation", "agx-orin-64", "dense", n) for n in (1, 5))
    assert drafted.mean_mhz < 0.7 * plain.mean_mhz and drafted.activation_rate < 0.3


def test_drafts_that_read_more_than_a_lone_row_are_not_used():
    assert simulated("activation", "orin-nano-8", "adaptive", 1.2) == simulated(
        "activation", "orin-nano-8", "adaptive", 1
    )


def test_the_command_takes_tokens_a_step_only_with_a_model(command, bundle):
    assert "needs --model" in command("power", "simulate", "--tokens-per-step", 2).stderr
    words = "power", "simulate", "--model", bundle.path, "--seconds", 15, "--json", "--tokens-per-step"
    plain, drafted = (json.loads(command(*words, n).stdout)["runs"][0]["tokens_per_s"] for n in (1, 4))
    assert drafted > plain
