import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

from benchmarks import gsm8k


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("10/2 = <<10/2=5>>5 geese.\n#### 15", "15"),
        ("She pays $1,250.00.", "1250"),
        ("The answer is \\boxed{-10}.", "-10"),
        ("That leaves 20-5", "5"),
        ("They are 3,4", "4"),
        ("It takes 2.5 hours.", "2.5"),
    ],
)
def test_the_last_number_is_read_as_it_is_written(text, number):
    assert gsm8k.last_number(text) == Decimal(number)


@pytest.mark.parametrize(("won", "lost", "p"), [(0, 0, 1), (3, 3, 1), (0, 5, 0.0625), (8, 1, 20 / 512)])
def test_mcnemar_gives_the_binomial_tails(won, lost, p):
    assert gsm8k.mcnemar(won, lost) == pytest.approx(p)


def test_runs_are_compared_on_the_questions_that_both_answered():
    run = {"a": True, "b": True, "c": False, "d": True, "e": True}
    source = {"a": True, "b": False, "c": False, "d": False, "f": True}
    assert gsm8k.comparison(run, source) == ["4", "75.0 ± 21.7", "+50.0 ± 25.0", "2", "0", "0.500"]


def test_a_second_run_answers_only_what_is_missing(tmp_path):
    problems = tmp_path / "problems.jsonl"
    lines = [json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) for n in range(3)]
    problems.write_text("\n".join(lines))
    output = tmp_path / "answers.jsonl"
    gsm8k.record(output, "source", gsm8k.unanswered(problems, output, "source")[:2], ["It is 1.", "No idea."])
    assert gsm8k.read_results(output) == {"source": {"What is 0 + 1?": True, "What is 1 + 1?": False}}
    assert [problem.question for problem in gsm8k.unanswered(problems, output, "source")] == ["What is 2 + 1?"]
    assert len(gsm8k.unanswered(problems, output, "another run")) == 3
    assert "50.0 ± 35.4" in CliRunner().invoke(gsm8k.main, ["table", str(output)]).output
