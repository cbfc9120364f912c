"""Generating calls, and comparing what two implementations make of them."""

import random
import warnings


def drawn(seed, valid, invalid, share=0.25):
    """Keyword arguments from two tables of choices by name: some valid ones, and in every other call one that is not.

    The invalid choices are taken in turn, so that a run of seeds covers them all.
    """
    generator = random.Random(seed)
    call = {name: generator.choice(choices) for name, choices in valid.items() if generator.random() < share}
    faults = [{name: choice} for name, choices in invalid.items() for choice in choices]
    return call | (faults[seed // 2 % len(faults)] if seed % 2 else {})


def seeds_for(invalid, rounds=1):
    return range(2 * rounds * sum(map(len, invalid.values())))


def outcome(call):
    """What it returned or raised, and the FutureWarnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = error
    return result, {str(each.message) for each in caught if each.category is FutureWarning}


def compare(ours, theirs, assert_same):
    """Both calls give the same result or the same type of error. Returns whether they gave a result."""
    (expected, expected_warnings), (found, found_warnings) = outcome(theirs), outcome(ours)
    if isinstance(expected, Exception):
        assert type(found) is type(expected), f"{found!r} against {expected!r}"
        return False
    if isinstance(found, Exception):
        raise found
    assert_same(found, expected)
    assert found_warnings == expected_warnings
    return True
