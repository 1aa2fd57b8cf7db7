from tests.rewrites import rank_cases  # noqa: F401  It adds to cases.CASES.
