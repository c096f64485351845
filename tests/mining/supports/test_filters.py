import pytest

from compvqa.mining.supports.filters import FilterSettings, first_fault

ORIGINAL = "What color is the dog on the left?"


@pytest.mark.parametrize(
    ("candidate", "fault"),
    [
        ("Which colour does the left dog have?", None),
        ("What's the dog's color, on the left?", None),
        (ORIGINAL, None),
        ("What dog?", "length"),
        ("", "length"),
        ("What color do you think that the small dog over on the left has?", "length"),
        ("What color is the the dog on the left?", "repetition"),
        ("What color is the dog the dog on the left?", "repetition"),
        ("What color is the dog or is the dog left?", "repetition"),
        ("What color is the doooog on the left?", "repetition"),
        ("what color is the dog on the left?", "syntax"),
        ("The color of the dog on the left.", "syntax"),
        ("What color is it? The dog on the left?", "syntax"),
        ("What color is the dog on the left ??", "syntax"),
        ("What color is the (dog on the left?", "syntax"),
        ("What color is the Hündin on the left?", "syntax"),
    ],
)
def test_the_papers_filters(candidate, fault):
    assert first_fault(ORIGINAL, candidate, FilterSettings(meaning=False)) == fault


def test_a_trait_of_the_original_is_no_fault():
    assert first_fault("is the café very very old", "is this café very very old", FilterSettings()) is None


def test_a_request_needs_no_question_mark_where_its_meaning_is_checked():
    request = "Tell me the color of the dog on the left."
    assert first_fault(ORIGINAL, request, FilterSettings()) is None
    assert first_fault(ORIGINAL, request, FilterSettings(meaning=False)) == "syntax"
    assert first_fault(ORIGINAL, request.replace("color", "size"), FilterSettings()) == "meaning"
    assert first_fault(ORIGINAL, "What color is the dog on the left.", FilterSettings()) == "syntax"
