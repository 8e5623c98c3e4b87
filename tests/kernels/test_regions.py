import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vibegemm.kernels.candidate.regions import apply_diff, find_regions, make_diff, merge
from vibegemm.kernels.errors import InputError

TEXTS = st.lists(st.sampled_from(["a", "b", "}", "", "--x;", "++y;", "  z"]), max_size=12).map("\n".join)


def test_regions_may_nest_and_repeat():
    source = "a\n// region epilogue\nb\n  // region helpers\n  // endregion\n// endregion\n"
    source += "//region epilogue\nc\n//endregion"
    found = [(each.name, each.first_line, each.last_line) for each in find_regions(source)]
    assert found == [("epilogue", 3, 5), ("helpers", 5, 4), ("epilogue", 8, 8)]
    assert find_regions(source)[-1].text == "c"


@pytest.mark.parametrize(
    ("source", "message"),
    [("a\n// endregion", "Line 2 ends"), ("\n\n// region epilogue", "line 3 never ends")],
)
def test_an_unmatched_marker_is_located(source, message):
    with pytest.raises(InputError, match=message):
        find_regions(source)


@settings(derandomize=True, max_examples=300)
@given(TEXTS, TEXTS)
def test_a_diff_leads_from_one_text_to_the_other(old, new):
    if old != new:
        assert apply_diff(old, make_diff(old, new)) == new


def test_a_hunk_is_placed_by_its_text_whatever_its_numbers_and_line_ends():
    assert apply_diff("a\nb\nc\n", "@@ -40,9 +40,9 @@\r\n b\r\n-c\r\n+d\r\n") == "a\nb\nd\n"


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        ("b", "no hunk"),
        ("@@\n-x\n+y", "no line 'x'"),
        ("@@\n-a\n+y", "fits at lines 1, 3"),
        ("@@\nb", "must start with"),
    ],
)
def test_a_diff_that_does_not_fit_says_why(diff, message):
    with pytest.raises(InputError, match=message):
        apply_diff("a\nb\na", diff)


@pytest.mark.parametrize(
    ("head", "merged"),
    [
        ("A b c d", "A b C d"),
        ("a b mine c d", "a b mine C d"),
        ("a b c mine d", "a b C mine d"),
        ("a b mine d", None),
    ],
)
def test_a_merge_keeps_the_heads_edits_unless_they_change_the_same_line(head, merged):
    result = merge(*(text.replace(" ", "\n") for text in ("a b c d", "a b C d", head)))
    assert result == (merged and merged.replace(" ", "\n"))
