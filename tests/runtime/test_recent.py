from dsa_edge.runtime.recent import Recent


def test_the_least_recently_used_value_is_dropped():
    recent = Recent(2)
    recent.put("a", 1)
    recent.put("b", 2)
    recent.get("a")
    recent.put("c", 3)
    assert [recent.get(key) for key in "abc"] == [1, None, 3]


def test_a_replaced_value_no_longer_counts_and_the_latest_always_stays():
    recent = Recent(6, len)
    recent.put("a", "xxx")
    recent.put("b", "xx")
    recent.put("b", "yyy")
    assert [recent.get(key) for key in "ab"] == ["xxx", "yyy"]
    recent.put("c", "z" * 7)
    assert [recent.get(key) for key in "abc"] == [None, None, "z" * 7]
