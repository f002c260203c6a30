import itertools
import json
import re

import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.logs.reader import MAX_LOG_BYTES, read_log

AGX = "VDD_GPU_SOC 6000mW/1mW VDD_CPU_CV 1000mW/1mW VIN_SYS_5V0 3000mW/1mW VDDQ_VDD2_1V8AO 700mW/1mW NC 0mW/0mW"
THOR = "VDD_GPU 3000mW/1mW VDD_CPU_SOC_MSS 2000mW/1mW VIN_SYS_5V0 1000mW/1mW VIN 10000mW/5000mW"
NANO = "VDD_IN 10000mW/9000mW VDD_CPU_GPU_CV 4000mW/1mW VDD_SOC 2000mW/1mW"
JTOP = "time,uptime,CPU1,Temp cv0,Temp gpu,Power VDD_GPU_SOC,Power VDD_CPU_CV,Power VIN_SYS_5V0,Power VDDQ_VDD2_1V8AO"


@pytest.fixture
def read(tmp_path):
    def reading(text, **options):
        (tmp_path / "log").write_bytes(text.encode())
        return read_log(tmp_path / "log", **options)

    return reading


def tegrastats(fields, seconds=(0, 1, 2)):
    return "".join(f"01-31-2026 10:00:{s:02d} RAM 900/7607MB (lfb 9x4MB) CPU [3%@729,off] {fields}\n" for s in seconds)


@pytest.mark.parametrize(
    ("fields", "mhz", "celsius"),
    [
        # github.com/DataDog/datadog-agent/issues/17678
        (f"GR3D_FREQ 5%@611 GR3D2_FREQ 0%@0 CV0@-256C GPU@45.5C {NANO}", 611, 45.5),
        # github.com/DataDog/datadog-agent/pull/34840 and github.com/rbonghi/jetson_stats/pull/894
        (f"GR3D_FREQ 0%@[1300,0] APE 174 gpu@40.25C {AGX}", 1300, 40.25),
        (f"GR3D_FREQ @[1574,1574,1574] gpu@41C {THOR}", 1574, 41),
        # github.com/DataDog/datadog-agent/issues/52046 and github.com/wendylabsinc/WendyOS/pull/1316
        (f"GR3D_FREQ @[0,0,0] gpu@53.5C/60.5C {THOR}", None, 53.5),
        (THOR, None, None),
        ("GR3D_FREQ 7% VDD_IN 10000mW/1mW/12000mW", None, None),
        ("VDD_IN 10000mW", None, None),
        ("GR3D_FREQ 0%@76 PMIC@100C GPU@30C POM_5V_IN 10000/1 POM_5V_GPU 2000/1", 76, 30),
    ],
)
def test_tegrastats_of_every_jetpack(read, fields, mhz, celsius):
    series = read(tegrastats(fields))
    assert {(point.watts, point.mhz, point.temperature_c) for point in series.points} == {(10, mhz, celsius)}
    assert (series.summary().joules, series.warnings) == (20, [])


def test_lines_within_one_second_are_spread_over_it(read):
    assert read(tegrastats(NANO, [0] * 2 + [1] * 5 + [2] * 5 + [3])).summary().seconds == pytest.approx(2.4)


@pytest.mark.parametrize("interval", [0.05, 0.1, 0.111, 0.25, 0.5, 0.7, 1.3, 2])
def test_a_short_log_s_length_is_right_or_its_doubt_is_stated(read, interval):
    for length, offset in itertools.product((0.5, 1.3, 2.5, 6, 30), (0.005, 0.31, 0.62, 0.93)):
        steps = max(round(length / interval), 1)
        text = tegrastats("VDD_IN 10000mW", [int(offset + interval * step) for step in range(steps + 1)])
        found = read(text).summary()
        doubts = [float(doubt) for doubt in re.findall(r"off by up to ([\d.]+) s", " ".join(found.warnings))]
        like_the_default = interval > 0.5 and found.seconds == steps  # a line in every second
        allowed = max([0.1 * found.seconds, float(like_the_default), *(doubt + 0.05 for doubt in doubts)])
        assert found.seconds == pytest.approx(steps * interval, abs=allowed), (length, offset)
        assert length < 30 or not doubts
        told = read(text, interval_s=interval).summary()
        assert told.joules == pytest.approx(10 * steps * interval, rel=0.05) and not told.warnings


def test_a_log_within_two_stamps_has_no_interval_to_infer(read):
    text = tegrastats(NANO, [0] * 7 + [1] * 7)
    assert "--interval" in read(text).warnings[0]
    assert read(text, interval_s=0.1).summary().joules == pytest.approx(13)
    assert read(tegrastats(NANO, [0] * 2 + [1] * 10 + [2] * 2)).summary().joules == pytest.approx(13)


@pytest.mark.parametrize("seconds", [(0, 1, 2, 30, 31), (10, 11, 12, 3, 4)])
def test_nothing_is_integrated_across_a_gap(read, seconds):
    found = read(tegrastats(NANO, seconds)).summary()
    assert (found.gaps, found.seconds, found.joules) == (1, 3, 30)


def test_lines_without_times_take_the_interval(read):
    text = f"RAM 1/2MB {NANO}\n" * 3
    assert "--interval" in read(text).warnings[0]
    assert read(text, interval_s=0.25).summary().joules == 5


def test_a_last_line_without_an_end_is_skipped(read):
    series = read(tegrastats("VDD_IN 10000mW")[:-5])
    assert [point.watts for point in series.points] == [10, 10] and "counts as cut" in series.warnings[0]


@pytest.mark.parametrize("text", [tegrastats(NANO), "time_s,total_w,reason\n0,10,\n1,20,\n"])
def test_a_last_line_that_is_whole_needs_no_end(read, text):
    assert read(text[:-1]) == read(text)


def test_a_line_cut_anywhere_gives_no_wrong_reading(read):
    for text in (tegrastats(AGX, [0, 1]), "time_s,total_w,VDD_IN_w,reason\n0,10.0,10,\n1,10.0,10,\n"):
        for end in range(text.rindex("\n", 0, -1) + 1, len(text)):
            assert {point.watts for point in read(text[:end]).points} == {10}


def test_a_terminal_s_colours_are_no_part_of_a_log(read):
    assert read(tegrastats(NANO).replace("VDD_IN", "\x1b[01;31m\x1b[KVDD_IN\x1b[m\x1b[K")) == read(tegrastats(NANO))


def test_a_line_that_a_power_cut_ended_is_skipped(read):
    series = read(tegrastats("VDD_IN 10000mW", [0])[:-5] + "\0" * 9 + tegrastats(NANO, [20, 21]))
    assert [point.watts for point in series.points] == [10, 10] and "NUL bytes" in series.warnings[0]


def test_a_log_from_windows_reads_the_same(read):
    assert read("\ufeff" + tegrastats(AGX).replace("\n", "\r\n")).summary() == read(tegrastats(AGX)).summary()


def test_jtop_s_own_total_is_not_trusted_on_agx_orin(read):
    rows = [f'2026-01-31 10:00:0{s}.5,"1 day, 0:01:00",OFF,-256,41.5,6000,1000,3000,700,10700\n' for s in range(3)]
    series = read(f"{JTOP},Power TOT\n" + "".join(rows))
    assert (series.summary().joules, series.points[0].temperature_c) == (20, 41.5)


@pytest.mark.parametrize("header", ["Power VDD_SOC,Power TOT", "power avg,power cur"])
def test_jtop_s_total_is_the_input_rail_elsewhere(read, header):
    rows = [f"2026-01-31 10:00:0{s},0:01:00,2000,10000\n" for s in range(3)]
    assert read(f"time,uptime,{header}\n" + "".join(rows)).summary().joules == 20


def test_report_prints_joules_per_token_and_plots(command, tmp_path):
    rows = "time_s,VDD_IN_w,VDD_SOC_w,total_w,tokens\n0,10,1,10,0\n1,20,1,20,6\n2,10,1,10,4\n"
    (tmp_path / "$a$.csv").write_text(rows)
    found = json.loads(command("power", "report", tmp_path / "$a$.csv", "--json").stdout)
    expected = {"samples": 3, "mean_watts": 15, "peak_watts": 20, "joules": 30, "joules_per_token": 3}
    assert expected.items() <= found.items()
    assert "3.000 J" in command("power", "report", tmp_path / "$a$.csv", "--plot", tmp_path / "p.svg").stdout
    assert "VDD_SOC" in (tmp_path / "p.svg").read_text()
    assert "1.00 W: VDD_SOC" in command("power", "report", tmp_path / "$a$.csv", "--rails", "VDD_SOC").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no power readings"),
        ("seconds,total_w\n1,5\n", "no header with time_s and total_w"),
        ("time_s,total_w\n", "no row has both"),
        ("time,uptime,CPU1\n2026-01-31 10:00:00,1,5\n", "no row has a value in the Power columns"),
        ("time_s,total_w,TOTAL_W\n", "two columns named total_w"),
        ("Time_s,Total_W\n1,ten\n", "'ten' for Total_W"),
        (tegrastats("GR3D_FREQ 0%"), "no power readings"),
        (tegrastats("VDD_A 5mW/5mW VDD_B 5mW/5mW"), "--rails"),
        ("time_s,total_w\n1,ten\n", "line 2 has 'ten' for total_w"),
        ("time,uptime,Power TOT\n1/31/2026 10:00,1,5000\n", "line 2 has .* for time"),
    ],
)
def test_a_file_that_gives_no_power_is_refused(read, text, cause):
    with pytest.raises(DsaEdgeError, match=cause):
        read(text)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "log").open("w") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(DsaEdgeError, match="limit of 64 MiB"):
        read_log(tmp_path / "log")


OURS = "time_s,VDD_IN_w,VDD_SOC_w,total_w,tokens,decision\n0,10,1,10,0,\n1,10,1,10,6,\n3,20,4,20,4,\n"


@pytest.mark.parametrize("case", [str.upper, str.lower, str.title, lambda text: text.replace("_", " ").title()])
@pytest.mark.parametrize(
    "text",
    [
        OURS,
        f"{JTOP},Power TOT\n" + "".join(f"2026-01-31 10:00:0{s},1,OFF,OFF,41,6000,1000,3000,700,10700\n" for s in "01"),
        "time,uptime,Temp GPU,power avg,power cur\n2026-01-31 10:00:00,1,41,2000,10000\n",
    ],
)
def test_the_case_of_a_header_does_not_matter(read, text, case):
    header, rows = text.split("\n", 1)
    assert read(f"{case(header)}\n{rows}") == read(text)


def test_the_case_of_an_asked_rail_does_not_matter(read):
    assert read(OURS, rails=["vdd_soc"]).summary().joules == 6
    assert read(tegrastats(NANO), rails=["vdd_soc"]).summary().joules == 4


def test_a_rail_has_one_mean_which_is_over_time(read):
    found = read(OURS + "4,,,,,start\n50,90,9,90,0,\n").summary()
    assert found.mean_watts == found.rail_watts["VDD_IN"] == pytest.approx(40 / 3)
    assert found.rail_watts["VDD_SOC"] == 2


def test_the_hottest_zone_is_the_soc_s(read):
    assert read(tegrastats(f"iwlwifi@80C soc012@41.5C Tboard@60C {NANO}")).points[0].temperature_c == 41.5
    rows = "time,uptime,Temp iwlwifi_1,Temp tj,Power TOT\n2026-01-31 10:00:00,1,80,41.5,5000\n"
    assert read(rows).points[0].temperature_c == 41.5


HEADER = "time_s,VDD_IN_w,VDD_SOC_w,total_w,decision,reason\n"


def samples(times, watts):
    return "".join(f"{time},{watts},2,{watts},,\n" for time in times)


def test_each_run_is_judged_by_its_own_cap_on_its_own_rails(read):
    text = HEADER + "0,,,,start,\n0,,,,cap,15 W on VDD_IN\n" + samples(range(40), 10) + samples(range(40, 52), 19)
    text += "60,,,,start,\n" + samples(range(60, 70), 30)
    text += "80,,,,start,\n80,,,,cap,2.5 W on VDD_SOC\n" + samples(range(80, 90), 30)
    for found in (read(text).summary(), read(text, rails=["VDD_SOC"]).summary()):
        figures = [(cap.watts, cap.rails, cap.seconds, cap.worst_watts, cap.passed) for cap in found.caps]
        assert figures == [(15, ["VDD_IN"], 51, 19, True), (2.5, ["VDD_SOC"], 9, 2, False)]
        assert found.cap_watts == 2.5 and len(found.warnings) == 1


def test_a_peak_does_not_pass_a_cap(read):
    text = (
        HEADER + "0,,,,cap,15 W on VDD_IN\n" + samples(range(20), 14) + samples([20], 23) + samples(range(21, 40), 14)
    )
    [cap] = read(text).summary().caps
    assert cap.worst_watts == pytest.approx(14.9) and not cap.passed


def test_a_logged_warning_is_given_once_with_its_count(read):
    text = HEADER + samples(range(3), 10) + "3,,,,warning,It is \x07hot.\n" * 3
    assert read(text).summary().warnings == ["It is hot. (3 times)"]


@pytest.mark.parametrize("newer", ["", HEADER])
def test_a_log_that_has_just_turned_is_its_older_part(read, tmp_path, newer):
    (tmp_path / "log.1").write_text(HEADER + samples(range(3), 10))
    assert read(newer).summary().joules == 20


@pytest.mark.parametrize(
    ("older", "cause"),
    [
        (HEADER + samples(range(4), 10), "a copy"),
        (tegrastats(NANO), "not a power log of the same board"),
        ("time_s,VIN_w,total_w\n0,5,5\n", "not a power log of the same board"),
        (HEADER + "1,1,1,ten,,\n", "'ten' for total_w"),
    ],
)
def test_an_older_part_that_is_no_such_thing_is_left_out_and_named(read, tmp_path, older, cause):
    (tmp_path / "log.1").write_text(older)
    found = read(HEADER + samples(range(5), 10)).summary()
    assert found.joules == 40 and "log.1 was left out" in found.warnings[0] and cause in found.warnings[0]
